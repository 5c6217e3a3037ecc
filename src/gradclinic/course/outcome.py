"""Runs a learner's code under a trace, the same way each time."""

import contextlib
import io
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._torch import autograd
from ..records import Graph
from ..tracing.findings import LOG_LIMIT
from ..tracing.trace import Trace

IN_PLACE = "modified by an inplace operation"
LONG_LOG = 300  # events: enough for a lesson's model, whose every save a timeline may want


class Observer:
    """A trace that warns of nothing, and the graph as it was just before backward."""

    def __init__(self, *, strict: bool = False, every_graph: bool = False) -> None:
        limit = LONG_LOG if every_graph else LOG_LIMIT
        self.trace = Trace(
            strict, on_silent=lambda _: None, on_backward=self._look, log_limit=limit
        )
        self.graph: Graph | None = None
        self.leaves: list[tuple[Tensor, str]] = []  # of that graph, with their names
        self._every_graph = every_graph

    def _look(self, outputs: Any) -> None:
        output = outputs[0] if outputs else None
        if self.trace.conflicts or not isinstance(output, Tensor) or not output.grad_fn:
            return
        if self._every_graph or self.trace.has_spoiled_tensors():
            self.graph = self.trace.graph_of(output)
        if self._every_graph and self.graph:
            nodes = zip(autograd.walk([output.grad_fn]), self.graph.ops)
            self.leaves += [(n.variable, op.name) for n, op in nodes if op.leaf_shape is not None]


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
