"""The function mode: sorts each torch call, and hands it to the saving or the writing side."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from .._torch import autograd
from .._torch.autograd import Node, next_sequence_number, node_of, saved_tensor_hooks
from .._torch.patching import BACKWARD_CALLS, Mode, is_compiling
from .._torch.tensors import base_of, quiet, storage_of, tensors_in, version_of, versions_of
from ..records import Site
from . import lines
from .errors import Errors
from .findings import Findings
from .guard import Guard
from .ledger import Slot
from .passes import Passes
from .reads import Reads
from .saves import Call, Saves
from .sites import Locator, this_thread
from .targets import may_write, targets_of
from .watchers.foreign import ForeignWatch, any_reachable_from_outside
from .watchers.hooks import HookWatch
from .writes import PendingWrite, Writes

_IGNORED = frozenset(
    """dim size numel stride is_floating_point is_complex is_contiguous element_size __len__
    __hash__ __repr__ __format__ __dir__ _set_grad_enabled requires_grad_ detach_ retain_grad
    share_memory_ untyped_storage get_device device _parse_to storage_offset""".split()  # noqa: SIM905
)
_ATTRIBUTES = frozenset(("__get__", "__set__"))
_EXPORTS = frozenset(("numpy", "__array__", "__dlpack__"))
_SPECIAL = _ATTRIBUTES | _EXPORTS | {"backward", "grad", "register_hook"}
_DATA = Tensor.data


@dataclass(eq=False, repr=False)
class TracingMode(Mode):
    """Owns nothing: it decides whom each call concerns."""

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
        if name in _IGNORED or not self.active or self.guard.fault:
            return func(*args, **(kwargs or {}))
        in_checkpoint = self.hooks.thread.reentrant
        if is_grad_enabled() or in_checkpoint or self.saves.may_hold_any():  # not in most steps
            if is_compiling():
                return func(*args, **(kwargs or {}))
            watched = in_checkpoint or self.reads.awaiting_use or saved_tensor_hooks()
            if watched or may_write(name, func, kwargs):
                return self._call(name, func, args, kwargs or {})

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
                    self._note((start, end, site), inputs, outputs)
            except Exception as error:
                self.guard.fail(error)
        return result

    def _special(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        __tracebackhide__ = True
        if not self.active or self.guard.fault or is_compiling():
            return func(*args, **kwargs)
        if name == "__set__":
            pending = None
            with self.guard:
                pending = self.writes.before_swap(*args)
            func(*args)
            if pending:
                with self.guard:
                    self.writes.after(pending, self.locator.locate(".data ="))
            return None
        if func in BACKWARD_CALLS:
            return self.start_backward(func, args, kwargs)
        result = func(*args, **kwargs)
        if name == "__get__":
            self.saves.note_data_alias(result)
        elif name == "register_hook":
            self.saves.runs_user_code = True
        elif name in _EXPORTS:
            self._exported(args[0])
        return result

    def _call(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run a call that may write, or that involves hooks, a checkpoint or a custom Function."""
        __tracebackhide__ = True
        targets: list[Tensor] = []
        pending: list[PendingWrite] = []
        checkpoint = spy = None
        with self.guard:
            inputs = tensors_in((*args, *kwargs.values()) if kwargs else args)
            versions = versions_of(inputs)
            targets, route = targets_of(name, func, args, kwargs)
            if targets:
                index = args[1] if name == "__setitem__" else ...
                pending = self.writes.before(targets, route, index, inputs)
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
                outputs = [base_of(t) for t, _ in bumped] + [t for t in outputs if t._base is None]
                if not targets:
                    pending = self.writes.unannounced(bumped)
            if pending:
                call = start, end, self.locator.locate(name)
                self.writes.after_call(call, pending, list(zip(inputs, versions)), outputs)
            elif end != start:
                self._note((start, end, self.locator.locate(name)), inputs, outputs)
        return result

    def _note(self, call: Call, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """For a call that made nodes and spoiled nothing."""
        self.saves.note(call, outputs, self.findings.logging or any_reachable_from_outside(inputs))

    def _exported(self, tensor: Tensor) -> None:
        with self.guard:
            self.reads.note_use([tensor])
            memory = self.saves.ledger().memory_of(storage_of(tensor))
            for region in memory.intact_regions() if memory else ():
                self.foreign.watch(region)

    def around_apply(self, run: Callable[[], Any], function: type, args: tuple[Any, ...]) -> Any:
        __tracebackhide__ = True
        if self.guard.fault:
            return run()
        name = f"{function.__name__}.apply"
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
        if (function := autograd.custom_function(node)) and self.active and not self.guard.fault:
            with self.guard:
                number = autograd.sequence_number(node)
                call = number, number + 1, self.locator.locate(f"{function.__name__}.apply")
                self.saves.made_by(call, [node])

    def around_backward(self, run: Callable[[], Any], roots: Any, create_graph: bool) -> Any:
        __tracebackhide__ = True
        return run() if self.guard.fault else self.passes.run(run, roots, create_graph)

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
