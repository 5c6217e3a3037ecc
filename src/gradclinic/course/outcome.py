"""Runs one state of a switch panel, and keeps what happened as plain data."""

import contextlib
import io
import re
import traceback
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from ..render.report import error_text
from ..tracing import lines
from ..tracing.graph import Graph, snapshot
from ..tracing.records import Conflict
from ..tracing.trace import Trace
from .gradients import as_tensors

IN_PLACE = "modified by an inplace operation"
Line = tuple[str, int]


class Observer(Trace):
    """A trace that also keeps a picture's worth of the graph, taken just before backward."""

    def __init__(self, *, strict: bool = False, every_graph: bool = False) -> None:
        super().__init__(strict)
        self.graph: Graph | None = None
        self.backward_passes = 0
        self._every_graph = every_graph
        self._recorder.backward.on_start = self._look

    def _look(self, outputs: Any) -> None:
        self.backward_passes += 1
        slots = self._recorder.ledger.live_slots()
        wanted = self._every_graph or any(slot.bumped_by or slot.changed_by for slot in slots)
        output = outputs[0] if outputs else None
        if wanted and not self.conflicts and isinstance(output, Tensor) and output.grad_fn:
            self.graph = snapshot(output, self._recorder)

    def _on_silent(self, report: str) -> None:
        """Whoever made this trace shows its conflicts."""


@dataclass
class Outcome:
    error: str | None = None
    gradients: list[Tensor | None] | None = None
    conflicts: list[Conflict] = field(default_factory=list)
    graph: Graph | None = None
    reached_backward: bool = False
    printed: str = ""
    ran: dict[Line, int] = field(default_factory=dict)  # each line, and where its function starts
    stopped: dict[Line, int] = field(default_factory=dict)  # each function left by the error, where


@contextlib.contextmanager
def repeatable(seed: int = 0) -> Iterator[io.StringIO]:
    """The same random numbers each time, the caller's own afterwards. Yields what is printed."""
    printed = io.StringIO()
    with (
        torch.random.fork_rng(devices=range(torch.cuda.device_count())),
        contextlib.redirect_stdout(printed),
        contextlib.redirect_stderr(printed),
        warnings.catch_warnings(record=True) as warned,
    ):
        torch.manual_seed(seed)
        yield printed
    printed.writelines(dict.fromkeys(f"Warning: {each.message}\n" for each in warned))


def run_state(function: Callable[..., Any], state: dict[str, Any], expect: list[str]) -> Outcome:
    __tracebackhide__ = True
    outcome, observer = Outcome(), Observer(every_graph=True)

    def on_line(frame: FrameType, event: str) -> None:
        if event == "line" and frame not in callers:
            outcome.ran[frame.f_code.co_filename, frame.f_lineno] = frame.f_code.co_firstlineno

    callers = {frame for frame, _ in traceback.walk_stack(None)}
    try:
        with repeatable() as printed, observer, lines.listening(on_line):
            result = function(**state)
            if isinstance(result, Tensor) and result.grad_fn and not observer.backward_passes:
                result.backward()  # a loss
            elif result is not None:
                outcome.gradients = as_tensors(result)
    except Exception as error:
        if not any(re.search(pattern, str(error)) for pattern in expect):
            raise
        outcome.error = error_text(error)
        for frame, line in traceback.walk_tb(error.__traceback__):
            outcome.stopped[frame.f_code.co_filename, frame.f_code.co_firstlineno] = line
        in_replica = re.findall(r'File "(.+)", line (\d+)', str(error))
        for file, line in ((file, int(line)) for file, line in in_replica):
            outcome.stopped[file, outcome.ran.get((file, line), 0)] = line
        traceback.clear_frames(error.__traceback__)
    finally:
        callers.clear()
    outcome.conflicts, outcome.graph = observer.conflicts, observer.graph
    outcome.printed, outcome.reached_backward = printed.getvalue(), observer.backward_passes > 0
    return outcome
