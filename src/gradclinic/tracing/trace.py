"""The object that `trace()` returns."""

import contextlib
import sys
import threading
import warnings
from typing import Any, Self

from .._torch import autograd
from .._torch.patching import installed
from .names import stack
from .recorder import Recorder
from .records import Conflict
from .sites import USER, ipython_shell, origins


class Trace:
    """Watches every torch call in a `with` block. It can be entered again, and keeps adding."""

    def __init__(self, strict: bool) -> None:
        autograd.require_supported_torch()
        self._recorder = Recorder(strict)
        self._recorder.after_backward = self._announce
        self._blocks: list[contextlib.ExitStack] = []

    @property
    def conflicts(self) -> list[Conflict]:
        """Those that made autograd raise, then the silent ones, each in the order found."""
        return list(self._recorder.findings.conflicts)

    def __repr__(self) -> str:
        return "\n\n".join(map(repr, self.conflicts)) or "No conflict in this trace."

    def __enter__(self) -> Self:
        recorder = self._recorder
        with contextlib.ExitStack() as block:
            if not self._blocks:
                recorder.nodes.thread = threading.get_ident()
                block.enter_context(autograd.on_new_node(recorder.on_new_node))
                block.callback(self._catch_up)
                recorder.foreign.resume()
            block.enter_context(installed(recorder))
            self._blocks.append(block.pop_all())
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        recorder = self._recorder
        self._blocks.pop().close()
        if isinstance(error, RuntimeError):
            recorder.explain(error, "", [])
            if recorder.has_explained(error):
                _print_notes_in_old_ipython(error)
        self._announce()
        if recorder.fault:
            _warn(
                "gradclinic's tracer met a fault of its own and stopped recording. Your program "
                f"ran unchanged, but the trace is incomplete.\n{recorder.fault}"
            )

    def _catch_up(self) -> None:
        recorder = self._recorder
        with recorder.bookkeeping():
            recorder.nodes.settle()
            recorder.nodes.calls.clear()
        recorder.foreign.pause()

    def _announce(self) -> None:
        fresh = self._recorder.findings.unannounced
        while fresh:
            report = "A saved tensor changed before backward read it; see the trace's conflicts."
            with self._recorder.bookkeeping():
                report = str(fresh.pop(0))
            self._on_silent(report)

    def _on_silent(self, report: str) -> None:
        _warn(f"\n{report}\n")


def trace(*, strict: bool = False) -> Trace:
    """Find the line that saved a tensor for backward, and the line that overwrote it.

    Use it around the forward pass, the backward pass and all between. Results and errors stay as
    they are; torch's in-place error gains a note, and a write that autograd misses a warning.

    With `strict`, a write to a saved tensor raises at once, so that a debugger stops there. That
    includes writes to graphs that would never have been run backward.
    """
    return Trace(strict)


def require_trace(value: object, caller: str) -> Trace:
    if not isinstance(value, Trace):
        raise TypeError(
            f"{caller} needs the object from `with gradclinic.trace() as t:`, "
            f"but got {type(value).__name__}."
        )
    return value


def _warn(text: str) -> None:
    frames = enumerate(stack(), start=1)
    level = next((n - 1 for n, frame in frames if origins[frame.f_code.co_filename] == USER), 1)
    warnings.warn(text, RuntimeWarning, stacklevel=level)


def _print_notes_in_old_ipython(error: BaseException) -> None:
    """IPython 7, which Colab has, leaves an exception's notes out of its traceback."""
    if ipython_shell() and sys.modules["IPython"].version_info < (8, 15):
        print(*getattr(error, "__notes__", ()), sep="\n\n", file=sys.stderr)
        vars(error)["_gradclinic_printed"] = True
