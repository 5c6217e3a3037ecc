"""What has to be done as a backward pass starts and ends."""

from collections.abc import Callable
from typing import Any

from .._torch import autograd
from .._torch.autograd import node_of
from .._torch.patching import BackwardCall
from .._torch.tensors import tensors_in
from ..records import Site
from .errors import Errors
from .findings import Findings
from .guard import Guard
from .reads import Reads
from .saves import Saves
from .sites import Locator
from .watchers.gradients import GradientWatch


class Passes:
    """Owns how deep the backward passes are nested, and where the last one ended."""

    def __init__(
        self,
        guard: Guard,
        saves: Saves,
        reads: Reads,
        errors: Errors,
        findings: Findings,
        gradients: GradientWatch,
        locator: Locator,
        on_start: Callable[[Any], None],
        on_end: Callable[[], None],
    ) -> None:
        self._findings = findings
        self._guard, self._saves, self._reads, self._errors = guard, saves, reads, errors
        self._gradients, self._locator = gradients, locator
        self._on_start, self._on_end = on_start, on_end
        self._depth = 0  # a checkpoint runs a backward pass inside a backward pass
        self._previous: tuple[Site, int] | None = None

    def run(self, engine: Callable[[], Any], call: BackwardCall) -> Any:
        __tracebackhide__ = True
        followed, outputs, create_graph = None, call.roots, call.create_graph
        try:
            with self._guard:
                self._depth += 1
                roots = list(map(node_of, outputs))
                if self._depth == 1:
                    self._findings.backward_passes += 1
                    self._reads.site = self._locator.locate("backward")
                self._saves.meet(tensors_in(outputs), autograd.next_sequence_number())
                if create_graph:
                    self._saves.ledger(roots)
                if self._saves.runs_user_code:
                    followed = self._gradients.follow(roots)
                if self._depth == 1:
                    self._on_start(outputs)
            gradients = engine()
        except RuntimeError as error:
            with self._guard:
                self._errors.of_backward(error, call, self._previous)
            raise
        finally:
            with self._guard:
                self._depth -= 1
                if followed:
                    self._gradients.close(followed)
                if self._depth == 0:
                    self._reads.pass_ends()
                    self._previous = self._reads.site, autograd.next_sequence_number()
        with self._guard:
            if create_graph:
                self._enter_the_engines_nodes(outputs, gradients)
            if self._depth == 0:
                self._saves.forget_old_notes()
        if self._depth == 0:
            self._on_end()
        return gradients

    def _enter_the_engines_nodes(self, outputs: Any, gradients: Any) -> None:
        """It made them itself, perhaps on another thread."""
        leaves = filter(autograd.is_leaf_node, autograd.walk(map(node_of, outputs)))
        made = gradients or [leaf.variable.grad for leaf in leaves]
        self._saves.end()
        self._saves.made_by((0, 2**64, self._reads.site), map(node_of, made))
