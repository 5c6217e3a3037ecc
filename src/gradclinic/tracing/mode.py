"""The function mode: sorts each torch call, and hands it to the saving or the writing side."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch import Tensor, is_grad_enabled
from torch._C import _is_tracing as is_jit_tracing
from torch.compiler import is_dynamo_compiling

from .._torch import autograd
from .._torch.autograd import Node, next_sequence_number, node_of, saved_tensor_hooks
from .._torch.collectives import BUFFER_SYNC, is_collective
from .._torch.patching import BACKWARD_CALLS, BackwardCall, Mode, is_compiling
from .._torch.tensors import (
    base_of,
    is_unshared,
    quiet,
    storage_of,
    tensors_in,
    version_of,
    versions_of,
)
from ..places import GENERATED, LIBRARY, USER, is_ours, origins, stack
from ..records import FOREIGN_WRITE, Route, Site
from . import lines
from .errors import Errors
from .findings import Findings
from .guard import Guard
from .ledger import Slot
from .parallel import ParallelWatch
from .passes import Passes
from .reads import Reads
from .saves import Call, Saves, is_torchs_own
from .sites import Locator, this_thread
from .targets import may_write, targets_of
from .watchers.foreign import ForeignWatch, holds_an_array, reachable_from_outside
from .watchers.gradients import GradientWatch
from .watchers.hooks import HookWatch
from .writes import PendingWrite, Writes

_IGNORED = frozenset(
    """dim size numel stride is_floating_point is_complex is_contiguous element_size __len__
    __hash__ __repr__ __format__ __dir__ _set_grad_enabled requires_grad_ detach_ retain_grad
    share_memory_ get_device device _parse_to storage_offset""".split()  # noqa: SIM905
)
_ATTRIBUTES = frozenset(("__get__", "__set__"))
_EXPORTS = frozenset(("numpy", "__array__", "__dlpack__"))
_POINTERS = frozenset(("data_ptr", "untyped_storage"))
_SPECIAL = _ATTRIBUTES | _EXPORTS | _POINTERS | {"backward", "grad", "register_hook"}
_DATA = Tensor.data


@dataclass(eq=False, repr=False)
class TracingMode(Mode):
    """Decides whom each call concerns. It owns only the knowledge that TorchScript has run."""

    guard: Guard
    locator: Locator
    findings: Findings
    saves: Saves
    writes: Writes
    reads: Reads
    errors: Errors
    passes: Passes
    hooks: HookWatch
    foreign: ForeignWatch
    gradients: GradientWatch
    parallel: ParallelWatch
    ran_torchscript: bool = False
    only_watches = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        if is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "call")
        if name in _SPECIAL:
            if name in _ATTRIBUTES and func.__self__ is not _DATA:
                return func(*args)
            return self._special(name, func, args, kwargs or {})
        if not self.active:
            self.leave_this_thread()
        if name in _IGNORED or self._stands_aside():
            return func(*args, **(kwargs or {}))
        in_checkpoint, harmless = self.hooks.thread.reentrant, None
        at_stake = is_grad_enabled() or in_checkpoint or self.gradients.passes
        if at_stake or self.saves.may_hold_any():  # in most optimizer steps, neither holds
            if is_compiling():
                return func(*args, **(kwargs or {}))
            watched = in_checkpoint or self.reads.awaiting_use or saved_tensor_hooks()
            if watched:
                return self._call(name, func, args, kwargs or {})
            if may_write(name, func, kwargs):
                line = None if kwargs or not args else _line_of(sys._getframe(1))
                if line and self.writes.streak.covers(args[0], line):
                    harmless = []
                else:
                    harmless = self._harmless_targets(name, func, args, kwargs or {})
                if harmless is None:
                    return self._call(name, func, args, kwargs or {}, line)

        # The hot path: a call that writes nothing that matters.
        start = next_sequence_number()
        try:
            result = func(*args, **kwargs) if kwargs else func(*args)
        except RuntimeError as error:
            self.errors.of_call(error, name, tensors_in(args))
            raise
        end = next_sequence_number()
        if end != start:
            try:
                with quiet():
                    site = self.locator.locate(name, sys._getframe(1))
                    inputs = tensors_in((*args, *kwargs.values()) if kwargs else args)
                    outputs = [result] if type(result) is Tensor else tensors_in((result,))
                    self.saves.meet(inputs, start)
                    self._note((start, end, site), args, inputs, outputs)
                    if harmless and name == "batch_norm":
                        self.saves.trained_with(harmless)
            except Exception as error:
                self.guard.fail(error)
        return result

    def _harmless_targets(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        """What a call writes, if nothing can be at stake. That takes no look at the graph."""
        if name == "__setitem__" or self.findings.logging:
            return None
        with self.guard:
            targets, _ = targets_of(name, func, args, kwargs)
            if name == "batch_norm":
                if self.saves.only_training_has(targets):
                    return targets
            elif len(targets) != 1 or not args or targets[0] is not args[0]:
                return None
            elif any(each is args[0] for each in tensors_in((*args[1:], *kwargs.values()))):
                return None  # the call may save what it writes
            if all(map(is_unshared, targets)) and not self.saves.has_entered(targets):
                return targets
        return None

    def _stands_aside(self) -> bool:
        """While `torch.jit.trace` runs, it would record our own calls too."""
        return bool(not self.active or self.guard.fault or is_jit_tracing())

    def _special(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        __tracebackhide__ = True
        if self._stands_aside() or is_compiling():
            return func(*args, **kwargs)
        if name == "__set__":
            pending = None
            with self.guard:
                pending = self.writes.before_swap(*args)
            func(*args)
            if pending:
                with self.guard:
                    self.writes.after(pending, self.locator.locate(".data ="), [])
            return None
        if func in BACKWARD_CALLS:
            return self.start_backward(func, args, kwargs)
        result = func(*args, **kwargs)
        if name == "__get__":
            self.saves.note_data_alias(result)
        elif name == "register_hook":
            self.saves.runs_user_code = True
        elif name in _EXPORTS:
            with self.guard:
                self.reads.note_use(args[:1])
                self._hand_out(args[0], name, Route.FOREIGN)
        elif name in _POINTERS and _called_from_outside_torch():
            with self.guard:
                self._hand_out(args[0], name, Route.POINTER)
        return result

    def _call(
        self, name: str, func: Any, args: Any, kwargs: dict[str, Any], line: Any = None
    ) -> Any:
        """Run a call that may write, or that involves hooks, a checkpoint or a custom Function."""
        __tracebackhide__ = True
        targets: list[Tensor] = []
        pending: list[PendingWrite] = []
        checkpoint = spy = None
        with self.guard:
            inputs = tensors_in((*args, *kwargs.values()) if kwargs else args)
            versions = versions_of(inputs)
            targets, route = targets_of(name, func, args, kwargs)
            self.saves.meet(inputs, next_sequence_number())
            if targets and self.gradients.passes:
                self.gradients.before_write(targets)
            if name != BUFFER_SYNC and is_collective(name, func):  # it may write after it returns
                for tensor in targets:
                    self._hand_out(tensor, name, Route.CALL)
            if targets:
                index = args[1] if name == "__setitem__" else ...
                pending = self.writes.before(name, targets, route, index, inputs)
            if self.reads.awaiting_use and not name.endswith("_like"):
                self.reads.note_use(inputs[name.startswith("new_") :])
            hooks = saved_tensor_hooks()
            if hooks or self.hooks.thread.reentrant:
                checkpoint = self.hooks.checkpoint(hooks)
                unused = targets if "_norm" in name else []
                spy = hooks and self.hooks.spy(hooks, name, unused, checkpoint)
        if self.guard.fault:
            return func(*args, **kwargs)

        start = next_sequence_number()
        try:
            if spy:
                with spy:
                    result = func(*args, **kwargs)
            else:
                result = func(*args, **kwargs)
        except RuntimeError as error:
            self.errors.of_call(error, name, targets or inputs)
            raise
        end = next_sequence_number()

        with self.guard:
            outputs = [result] if type(result) is Tensor else tensors_in((result,))
            if checkpoint:
                self.hooks.note_call(checkpoint, name, inputs, targets, outputs)
            if versions_of(inputs) != versions:
                bumped = [(t, v) for t, v in zip(inputs, versions) if version_of(t) != v]
                # Asking a written view for its grad_fn could rebuild it, so ask its base.
                bases = {id(base_of(t)): base_of(t) for t, _ in bumped}
                outputs = [*bases.values(), *(t for t in outputs if id(base_of(t)) not in bases)]
                if not targets:
                    pending = self.writes.unannounced(bumped)
            if pending:
                if end != start or not self.writes.did_nothing(pending):
                    call = start, end, self.locator.locate(name)
                    self.writes.after_call(call, pending, list(zip(inputs, versions)), outputs)
                if line and not self.gradients.passes:
                    self.writes.count(pending, line, lambda: self.locator.locate(name))
            elif end != start:
                self._note((start, end, self.locator.locate(name)), args, inputs, outputs)
            if name == "batch_norm" and not pending:
                self.saves.trained_with(targets)
        return result

    def _note(self, call: Call, args: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """For a call that made nodes and spoiled nothing.

        What can change without a torch call is entered at once. So is what a scan would not find.
        """
        op = call[2].op
        urgent = self.findings.logging
        if op.endswith(".apply") and not urgent:
            nodes = filter(autograd.custom_function, map(node_of, outputs))
            urgent = "checkpoint" in op.lower() or any(map(autograd.context_tensors, nodes))
        self.saves.note(call, outputs, urgent)
        indexes = op in ("__getitem__", "__setitem__")
        if any(map(reachable_from_outside, inputs)) or (indexes and holds_an_array(args[1])):
            with self.guard:
                self.saves.enter_early(reachable_from_outside)

    def _hand_out(self, tensor: Tensor, op: str, route: Route) -> None:
        """From now on, the memory of `tensor` can be written without a torch call."""
        self.writes.streak.settle()
        storage = storage_of(tensor)
        memory = self.saves.ledger_for([storage]).memory_of(storage)
        if regions := [r for r in (memory.intact_regions() if memory else ()) if not r.exposed]:
            site = self.locator.locate(op)
            foreign = route is Route.FOREIGN
            writer = FOREIGN_WRITE if foreign else self.writes.unseen_by(tensor, site, route)
            for region in regions:
                self.foreign.watch(region, writer, None if route is Route.CALL else site)

    def around_parallel(self, step: str, run: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        __tracebackhide__ = True
        return run(*args) if self._stands_aside() else self.parallel.around(step, run, args)

    def on_error_above(self, error: Exception) -> None:
        if not self._stands_aside():
            self.errors.of_devices(error)

    def on_script_call(self) -> None:
        self.ran_torchscript = True

    def around_apply(self, run: Callable[[], Any], function: type, args: tuple[Any, ...]) -> Any:
        __tracebackhide__ = True
        if self._stands_aside():
            return run()
        name = f"{function.__name__}.apply"
        self.saves.runs_user_code |= not is_torchs_own(function)
        if "checkpoint" not in name.lower() or not is_grad_enabled():
            return self._call(name, lambda *_: run(), args, {})

        def recording(*_: Any) -> Any:
            with self.hooks.reentrant() as checkpoint:
                slots.append(checkpoint.slots)
                return run()

        slots: list[dict[Any, Slot]] = []
        result = self._call(name, recording, args, {})
        with self.guard:
            for node in {node_of(output) for output in tensors_in((result,))} - {None}:
                if autograd.custom_function(node) is function:
                    self.saves.attach(node, list(slots[0].values()))
        return result

    def on_new_node(self, node: Node) -> None:
        with self.guard:
            autograd.inputs_of(node)  # Python has now touched it
            if origins[sys._getframe(1).f_code.co_filename] == GENERATED:
                self.locator.locate("")  # notes compiled code, which torch 2.16 runs without modes
        if (function := autograd.custom_function(node)) and not self._stands_aside():
            with self.guard:
                self.saves.runs_user_code |= not is_torchs_own(function)
                number = autograd.sequence_number(node)
                call = number, number + 1, self.locator.locate(f"{function.__name__}.apply")
                self.saves.made_by(call, [node])

    def around_backward(self, run: Callable[[], Any], call: BackwardCall) -> Any:
        __tracebackhide__ = True
        return run() if self._stands_aside() else self.passes.run(run, call)

    def for_thread(self) -> contextlib.AbstractContextManager[None]:
        return self._in_thread(self.locator.locate("thread"), lines.listeners())

    @contextlib.contextmanager
    def _in_thread(self, start: Site, listeners: tuple[lines.Listener, ...]) -> Iterator[None]:
        before, this_thread.started_at = this_thread.started_at, start
        try:
            with autograd.on_new_node(self.on_new_node), lines.listening(*listeners):
                yield
        finally:
            this_thread.started_at = before


def _line_of(caller: FrameType) -> Any:
    """Stands for one call in the source. None if the caller is torch, or another mode."""
    code = caller.f_code
    return (code, caller.f_lasti) if origins[code.co_filename] in (USER, LIBRARY) else None


def _called_from_outside_torch() -> bool:
    frame = next(each for each in stack() if not is_ours(each))
    return origins[frame.f_code.co_filename] in (USER, LIBRARY)
