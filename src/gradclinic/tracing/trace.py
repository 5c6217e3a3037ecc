"""The object that `trace()` returns. It wires the tracer's parts, and hands out plain records."""

import contextlib
import sys
import warnings
from collections.abc import Callable
from typing import Any, Self

from torch import Tensor

from .._torch import autograd
from .._torch.patching import installed
from ..places import USER, ipython_shell, origins, stack
from ..records import Conflict, Graph, Keeping, Log
from .errors import Errors
from .findings import LOG_LIMIT, Findings
from .guard import Guard
from .ledger import Region, Slot
from .mode import TracingMode
from .names import Namer
from .passes import Passes
from .reads import Reads
from .saves import Saves
from .sites import Locator
from .snapshot import snapshot
from .watchers.foreign import ForeignWatch, any_reachable_from_outside
from .watchers.gradients import GradientWatch
from .watchers.hooks import HookWatch
from .writes import Writes


class Trace:
    """Watches every torch call in a `with` block. It can be entered again, and keeps adding."""

    def __init__(
        self,
        strict: bool = False,
        *,
        on_silent: Callable[[str], object] | None = None,
        on_backward: Callable[[Any], None] = lambda outputs: None,
        log_limit: int = LOG_LIMIT,
    ) -> None:
        """`on_silent` is told each silent conflict's report, in place of a warning."""
        autograd.require_supported_torch()
        self._on_silent = on_silent or (lambda report: _warn(f"\n{report}\n"))
        self._blocks: list[contextlib.ExitStack] = []
        self._guard, self._locator, self._findings = Guard(), Locator(), Findings(log_limit)
        guard, locator, findings = self._guard, self._locator, self._findings
        reads = self._reads = Reads(guard, findings)
        saves = self._saves = Saves(guard, self._saved, reads.node_starts)
        writes = Writes(saves, findings, Namer(locator), strict, self._changed)
        errors = self._errors = Errors(guard, saves, reads, findings, locator)
        foreign = self._foreign = ForeignWatch(guard, writes.foreign_write)
        hooks, self._gradients = (
            HookWatch(guard, saves, reads, locator),
            GradientWatch(guard, saves),
        )
        passes = self._passes = Passes(
            guard, saves, reads, errors, self._gradients, locator, on_backward, self._announce
        )
        self._mode = TracingMode(
            guard, locator, findings, saves, writes, reads, errors, passes, hooks, foreign
        )

    @property
    def conflicts(self) -> list[Conflict]:
        """Those that made autograd raise, then the silent ones, each in the order found."""
        return list(self._findings.conflicts)

    @property
    def log(self) -> Log:
        return Log(list(self._findings.log), self._findings.logging)

    @property
    def fault(self) -> str | None:
        """The tracer's own, which stopped the recording."""
        return self._guard.fault

    @property
    def backward_passes(self) -> int:
        return self._passes.count

    def has_spoiled_tensors(self) -> bool:
        with self._guard:
            return any(s.bumped_by or s.changed_by for s in self._saves.ledger().live_slots())
        return False

    def graph_of(self, output: Tensor) -> Graph:
        with self._guard:
            if self._blocks:
                self._saves.ledger([autograd.node_of(output)])
        return snapshot(output, self._saves, self._locator)

    def explain(self, error: BaseException | None) -> None:
        """Add a note to an error that no torch call was seen to raise."""
        if isinstance(error, RuntimeError):
            self._errors.of_call(error, "", [])
            if self._errors.has_explained(error):
                _print_notes_in_old_ipython(error)

    def __repr__(self) -> str:
        return "\n\n".join(map(repr, self.conflicts)) or "No conflict in this trace."

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as block:
            if not self._blocks:
                self._saves.begin()
                self._reads.listening = True
                block.enter_context(autograd.on_new_node(self._mode.on_new_node))
                block.callback(self._pause)
                self._foreign.resume()
            block.enter_context(installed(self._mode))
            self._blocks.append(block.pop_all())
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self._blocks.pop().close()
        self.explain(error)
        self._announce()
        if self.fault:
            _warn(
                "gradclinic's tracer met a fault of its own and stopped recording. Your program "
                f"ran unchanged, but the trace is incomplete.\n{self.fault}"
            )

    def _pause(self) -> None:
        self._reads.listening = False
        with self._guard:
            self._saves.end()
        self._foreign.pause()

    def _saved(self, slot: Slot, tensor: Tensor) -> None:
        if slot.save.keeping not in (Keeping.POSSIBLE, Keeping.GRADIENT):
            self._findings.saved(slot, tensor)
            if slot.region and any_reachable_from_outside([tensor]):
                self._foreign.watch(slot.region)

    def _changed(self, regions: list[Region]) -> list[Slot]:
        waiting = list(self._gradients.waiting_on(regions))
        for slot in waiting:
            self._reads.wrong_read(slot)
        return waiting

    def _announce(self) -> None:
        while self._findings.unannounced:
            self._on_silent(str(self._findings.unannounced.pop(0)))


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
