"""The function mode: looks at each torch call for what it saves and what it writes."""

import contextlib
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from threading import get_ident
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from .._torch import autograd
from .._torch.autograd import Node, next_sequence_number, saved_tensor_hooks
from .._torch.patching import BACKWARD_CALLS, Mode, is_compiling
from .._torch.tensors import base_of, quiet, storage_of, tensors_in, version_of, versions_of
from . import lines, refusals, writes
from .backward import Backward
from .damage import Damage, PendingWrite, StrictStop
from .findings import Findings
from .foreign import ForeignWatch, any_reachable_from_outside
from .hooks import HookWatch
from .memory import Ledger, Slot
from .nodes import Call, Nodes, node_of
from .records import Keeping, Save
from .sites import Locator, Site, this_thread
from .writes import may_write

_IGNORED = frozenset(
    """dim size numel stride is_floating_point is_complex is_contiguous element_size __len__
    __hash__ __repr__ __format__ __dir__ _set_grad_enabled requires_grad_ detach_ retain_grad
    share_memory_ untyped_storage get_device device _parse_to storage_offset""".split()  # noqa: SIM905
)
_ATTRIBUTES = frozenset(("__get__", "__set__"))
_EXPORTS = frozenset(("numpy", "__array__", "__dlpack__"))
_SPECIAL = _ATTRIBUTES | _EXPORTS | {"backward", "grad", "register_hook"}
_DATA = Tensor.data
NOTES_AFTER_BACKWARD, NOTES_AT_MOST = 1_000, 100_000  # calls


class Recorder(Mode):
    only_watches = True

    def __init__(self, strict: bool) -> None:
        super().__init__()
        self.locator, self.ledger, self.findings = Locator(), Ledger(), Findings()
        self.backward, self.hooks = Backward(self), HookWatch(self)
        self.damage = Damage(self, strict)
        self.nodes = Nodes(self.track, self.backward.node_starts)
        self.foreign = ForeignWatch(self.damage.foreign_write)
        self.fault: str | None = None
        self.after_backward: Callable[[], None] = lambda: None
        self.lock = threading.RLock()

    def bookkeeping(self) -> "_Bookkeeping":
        return _Bookkeeping(self)

    def track(self, tensor: Tensor, save: Save) -> Slot:
        slot = self.ledger.add(tensor, save)
        if save.keeping is not Keeping.POSSIBLE:
            self.findings.saved(slot, tensor)
            if slot.region and any_reachable_from_outside([tensor]):
                self.foreign.watch(slot.region)
        return slot

    def add_note(self, error: BaseException, note: str) -> None:
        if note not in getattr(error, "__notes__", ()):
            error.add_note(note)
        vars(error).setdefault("_gradclinic_traces", set()).add(id(self))

    def has_explained(self, error: BaseException) -> bool:
        return isinstance(error, StrictStop) or id(self) in getattr(error, "_gradclinic_traces", ())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        if is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "call")
        if name in _SPECIAL:
            if name in _ATTRIBUTES and func.__self__ is not _DATA:
                return func(*args)
            return self._special(name, func, args, kwargs or {})
        if name in _IGNORED or not self.active or self.fault:
            return func(*args, **(kwargs or {}))
        nodes, in_checkpoint = self.nodes, self.hooks.thread.reentrant
        at_stake = nodes.outputs or nodes.surveyed_storages or self.ledger.slots or in_checkpoint
        if at_stake or is_grad_enabled():  # in most optimizer steps, neither holds
            if is_compiling():
                return func(*args, **(kwargs or {}))
            watched = in_checkpoint or self.backward.suspects or saved_tensor_hooks()
            if watched or may_write(name, func, kwargs):
                return self._call(name, func, args, kwargs or {})

        # The hot path: a call that writes nothing that matters.
        start = next_sequence_number()
        try:
            result = func(*args, **kwargs) if kwargs else func(*args)
        except RuntimeError as error:
            self.explain(error, name, tensors_in(args))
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
                self.fail(error)
        return result

    def _special(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        __tracebackhide__ = True
        if not self.active or self.fault or is_compiling():
            return func(*args, **kwargs)
        if name == "__set__":
            pending = None
            with self.bookkeeping():
                pending = self.damage.before_swap(*args)
            func(*args)
            if pending:
                with self.bookkeeping():
                    self.damage.after(pending, self.locator.locate(".data ="))
            return None
        if func in BACKWARD_CALLS:
            return self.start_backward(func, args, kwargs)
        result = func(*args, **kwargs)
        if name == "__get__":
            self.ledger.note_data_alias(result)
        elif name == "register_hook":
            self.nodes.runs_user_code = True
        elif name in _EXPORTS:
            self._exported(args[0])
        return result

    def _call(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run a call that may write, or that involves hooks, a checkpoint or a custom Function."""
        __tracebackhide__ = True
        targets: list[Tensor] = []
        pending: list[PendingWrite] = []
        checkpoint = spy = None
        try:
            with quiet():
                inputs = tensors_in((*args, *kwargs.values()) if kwargs else args)
                versions = versions_of(inputs)
                targets, route = writes.targets(name, func, args, kwargs)
                if targets:
                    index = args[1] if name == "__setitem__" else ...
                    pending = self.damage.before(targets, route, index, inputs)
                if self.backward.suspects and not name.endswith("_like"):
                    self.backward.note_use(inputs[name.startswith("new_") :])
                hooks = saved_tensor_hooks()
                if hooks or self.hooks.thread.reentrant:
                    checkpoint = self.hooks.checkpoint(hooks)
                    unused = targets if "_norm" in name else []
                    spy = hooks and self.hooks.spy(hooks, name, unused, checkpoint)
        except Exception as error:
            self.fail(error)
            return func(*args, **kwargs)

        start = next_sequence_number()
        try:
            if spy:
                with spy:
                    result = func(*args, **kwargs)
            else:
                result = func(*args, **kwargs)
        except RuntimeError as error:
            self.explain(error, name, targets or inputs)
            raise
        end = next_sequence_number()

        try:
            with quiet():
                outputs = [result] if type(result) is Tensor else tensors_in((result,))
                if checkpoint:
                    self.hooks.note_call(checkpoint, name, inputs, targets, outputs)
                if versions_of(inputs) != versions:
                    bumped = [(t, v) for t, v in zip(inputs, versions) if version_of(t) != v]
                    # Asking a written view for its grad_fn could rebuild it, so ask its base.
                    outputs = [base_of(t) for t, _ in bumped] + [
                        t for t in outputs if t._base is None
                    ]
                    if not targets:
                        with self.lock:
                            pending = self.damage.unannounced(bumped)
                if pending:
                    with self.lock:
                        call = start, end, self.locator.locate(name)
                        self.damage.after_call(call, pending, list(zip(inputs, versions)), outputs)
                elif end != start:
                    self._note((start, end, self.locator.locate(name)), inputs, outputs)
        except StrictStop:
            raise
        except Exception as error:
            self.fail(error)
        return result

    def _note(self, call: Call, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """Leave a note of a call that made nodes and spoiled nothing."""
        nodes = self.nodes
        if get_ident() != nodes.thread or call[2].op.endswith(".apply"):
            with self.lock:  # sequence numbers are per thread, and a ctx is not surveyed
                nodes.settle(map(node_of, outputs), call)
            return
        nodes.calls.append(call)
        nodes.outputs += map(weakref.ref, outputs)
        if self.findings.logging or any_reachable_from_outside(inputs):
            with self.lock:
                nodes.settle()
        if len(nodes.calls) > NOTES_AT_MOST:
            with self.lock:
                nodes.trim(NOTES_AT_MOST)

    def _exported(self, tensor: Tensor) -> None:
        with self.bookkeeping():
            self.backward.note_use([tensor])
            self.nodes.settle()
            memory = self.ledger.memory_of(storage_of(tensor))
            for region in memory.intact_regions() if memory else ():
                self.foreign.watch(region)

    def around_apply(self, run: Callable[[], Any], function: type, args: tuple[Any, ...]) -> Any:
        __tracebackhide__ = True
        if self.fault:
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
        with self.bookkeeping():
            for node in {node_of(output) for output in tensors_in((result,))} - {None}:
                if autograd.custom_function(node) is function:
                    self.nodes.attach(node, list(slots[0].values()))
        return result

    def on_new_node(self, node: Node) -> None:
        if (function := autograd.custom_function(node)) and self.active and not self.fault:
            with self.bookkeeping():
                number = autograd.sequence_number(node)
                call = number, number + 1, self.locator.locate(f"{function.__name__}.apply")
                self.nodes.settle([node], call)

    def around_backward(self, run: Callable[[], Any], roots: Any, create_graph: bool) -> Any:
        __tracebackhide__ = True
        if self.fault:
            return run()
        if create_graph:
            with self.bookkeeping():
                self.nodes.settle(map(node_of, roots))
        with self.backward.running(roots):
            gradients = run()
        if create_graph:  # the engine made these nodes itself, perhaps on another thread
            with self.bookkeeping():
                leaves = filter(autograd.is_leaf_node, autograd.walk(map(node_of, roots)))
                made = gradients or [leaf.variable.grad for leaf in leaves]
                self.nodes.settle()
                self.nodes.calls.clear()
                self.nodes.settle(map(node_of, made), (0, 2**64, self.backward.site))
        if self.backward.depth == 0:
            with self.bookkeeping():
                self.nodes.trim(NOTES_AFTER_BACKWARD)
            self.after_backward()
        return gradients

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

    def explain(self, error: RuntimeError, op: str, tensors: list[Tensor]) -> None:
        """Add a note to an error that torch raised outside the engine."""
        with self.bookkeeping():
            if not self.has_explained(error) and refusals.knows(error):
                site = self.locator.locate(op)
                name = self.damage.namer.name(tensors[0], site)[0] if tensors else None
                self.add_note(error, refusals.explain(error, site, name))

    def fail(self, error: Exception) -> None:
        """Our own fault: stop recording, and let the user's program carry on."""
        self.fault = self.fault or "".join(traceback.format_exception(error, limit=-2))


class _Bookkeeping:
    """Our own work: hidden from other modes, one thread at a time, and unable to raise."""

    __slots__ = ("_quiet", "_recorder")

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._quiet = recorder, quiet()

    def __enter__(self) -> None:
        self._recorder.lock.acquire()
        self._quiet.__enter__()

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> bool:
        self._quiet.__exit__(None, None, None)
        self._recorder.lock.release()
        if isinstance(error, Exception) and not isinstance(error, StrictStop):
            self._recorder.fail(error)
            return True
        return False
