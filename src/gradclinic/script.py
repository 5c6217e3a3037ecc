"""`gradclinic run`: a script, unedited, under a trace."""

import os
import sys
import threading
from pathlib import Path
from types import ModuleType, TracebackType

from .explain.report import incomplete, paragraph
from .places import HIDDEN, origins
from .tracing.trace import Trace

SILENT_CONFLICT = 3  # the exit status, where the script's own is 0
TRACER_FAULT = 4  # likewise


def _say(report: str) -> None:
    rank = f" (rank {os.environ['RANK']})" if "RANK" in os.environ else ""
    sys.stderr.write(f"\ngradclinic{rank}:\n{report}\n")


def run_script(argv: list[str], strict: bool) -> int:
    script = os.path.abspath(argv[0])
    sys.argv = list(argv)
    if not sys.flags.safe_path:
        sys.path[0] = str(Path(script).resolve().parent)
    trace, status, shown = Trace(strict, on_silent=_say), 0, ""
    with trace:
        try:
            _execute_as_main(script)
        except SystemExit as leaving:
            status = _status(leaving.code)
        except BaseException as error:
            trace.explain(error)
            error.with_traceback(_from_the_script(error.__traceback__))
            sys.excepthook(type(error), error, error.__traceback__)
            status = 130 if isinstance(error, KeyboardInterrupt) else 1
            shown = "\n".join([str(error), *getattr(error, "__notes__", ())])
        _finish_threads()
    for conflict in trace.conflicts:
        if not conflict.silent and str(conflict) not in shown:  # the script caught that error
            _say(str(conflict))
    if trace.gaps:
        _say(paragraph(incomplete(trace.gaps)))
    silent = any(conflict.silent for conflict in trace.conflicts)
    return status or (SILENT_CONFLICT if silent else TRACER_FAULT if trace.fault else 0)


def _execute_as_main(script: str) -> None:
    """Unlike `runpy`, this leaves `sys.argv[0]` as typed, and `__main__` in place for atexit."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__ = script
    exec(compile(Path(script).read_bytes(), script, "exec"), vars(main))


def _status(code: object) -> int:
    if code is None or isinstance(code, int):
        return int(code or 0)
    print(code, file=sys.stderr)
    return 1


def _from_the_script(traceback: TracebackType | None) -> TracebackType | None:
    while traceback and origins[traceback.tb_frame.f_code.co_filename] == HIDDEN:
        traceback = traceback.tb_next
    return traceback


def _finish_threads() -> None:
    """Python waits for the script's threads, and so must the trace. Pools end at exit."""
    for thread in threading.enumerate():
        target = getattr(thread, "_target", None)
        modules = type(thread).__module__, getattr(target, "__module__", None) or ""
        pooled = any(module.startswith("concurrent.") for module in modules)
        if thread is not threading.current_thread() and not thread.daemon and not pooled:
            thread.join()
