"""Runs a learner's code under a trace, the same way each time."""

import contextlib
import io
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._torch import autograd
from ..tracing.graph import Graph, snapshot
from ..tracing.nodes import node_of
from ..tracing.records import Event
from ..tracing.trace import Trace

IN_PLACE = "modified by an inplace operation"
LOG_LIMIT = 300  # events: enough for a lesson's model, whose every save a timeline may want


class Observer(Trace):
    """A trace that also keeps a picture's worth of the graph, taken just before backward."""

    def __init__(self, *, strict: bool = False, every_graph: bool = False) -> None:
        super().__init__(strict)
        self.graph: Graph | None = None
        self.leaves: list[tuple[Tensor, str]] = []  # of that graph, with their names
        self.backward_passes = 0
        self._every_graph = every_graph
        self._recorder.backward.on_start = self._look
        if every_graph:
            self._recorder.findings.log_limit = LOG_LIMIT

    @property
    def log(self) -> list[Event]:
        return self._recorder.findings.log

    @property
    def incomplete(self) -> bool:
        return self._recorder.fault is not None

    def _look(self, outputs: Any) -> None:
        self.backward_passes += 1
        slots = self._recorder.ledger.live_slots()
        wanted = self._every_graph or any(slot.bumped_by or slot.changed_by for slot in slots)
        output = outputs[0] if outputs else None
        if wanted and not self.conflicts and isinstance(output, Tensor) and output.grad_fn:
            self.graph = snapshot(output, self._recorder)
            nodes = zip(
                autograd.walk([node_of(output)]), self.graph.ops if self._every_graph else ()
            )
            self.leaves += [
                (node.variable, op.name) for node, op in nodes if op.leaf_shape is not None
            ]

    def _on_silent(self, report: str) -> None:
        """Whoever made this trace shows its conflicts."""


@contextlib.contextmanager
def repeatable(seed: int = 0) -> Iterator[io.StringIO]:
    """The same random numbers each time, the caller's own afterwards. Yields what is printed."""
    printed = io.StringIO()
    with (
        torch.random.fork_rng(devices=range(torch.cuda.device_count() * torch.cuda.is_available())),
        contextlib.redirect_stdout(printed),
        contextlib.redirect_stderr(printed),
        warnings.catch_warnings(record=True) as warned,
    ):
        torch.manual_seed(seed)
        try:
            yield printed
        finally:
            printed.writelines(dict.fromkeys(f"Warning: {each.message}\n" for each in warned))
