"""The function mode: looks at each torch call for what it saves and what it writes."""

import contextlib
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._torch import autograd
from .._torch.autograd import Node, next_sequence_number, saved_tensor_hooks
from .._torch.patching import BACKWARD_CALLS, Mode, is_compiling
from .._torch.tensors import base_of, quiet, storage_of, tensors_in, version_of
from . import lines, refusals, writes
from .backward import Backward
from .damage import Damage, PendingWrite, StrictStop
from .findings import Findings
from .foreign import ForeignWatch, is_reachable_from_outside
from .hooks import HookWatch
from .memory import Ledger, Slot
from .nodes import BACKLOG, Call, Nodes, node_of
from .records import Keeping, Save
from .sites import Locator, Site, this_thread

_IGNORED = frozenset(
    """dim size numel stride is_floating_point is_complex is_contiguous element_size __len__
    __hash__ __repr__ __format__ __dir__ _set_grad_enabled requires_grad_ detach_ retain_grad
    share_memory_ untyped_storage get_device device _parse_to storage_offset""".split()  # noqa: SIM905
)
_SPECIAL = frozenset(("__get__", "__set__", "backward", "grad", "register_hook"))
_EXPORTS = frozenset(("numpy", "__array__", "__dlpack__"))
_DATA = Tensor.data


class Recorder(Mode):
    only_watches = True

    def __init__(self, strict: bool) -> None:
        super().__init__()
        self.locator, self.ledger, self.findings = Locator(), Ledger(), Findings()
        self.backward, self.hooks = Backward(self), HookWatch(self)
        self.damage = Damage(self, strict)
        self.nodes = Nodes(self.track, self.backward.node_starts)
        self.foreign = ForeignWatch(self.damage.foreign_write)
        self.thread = threading.get_ident()
        self.fault: str | None = None
        self.after_backward: Callable[[], None] = lambda: None
        self._lock = threading.RLock()

    def bookkeeping(self) -> "_Bookkeeping":
        return _Bookkeeping(self)

    def track(self, tensor: Tensor, save: Save) -> Slot:
        slot = self.ledger.add(tensor, save)
        if save.keeping is not Keeping.POSSIBLE:
            self.findings.saved(slot, tensor)
            if slot.region and is_reachable_from_outside(tensor):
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
            if name == "__get__" and func.__self__ is not _DATA:
                return func(*args)
            return self._special(name, func, args, kwargs or {})
        if name in _IGNORED or not self.active or self.fault or is_compiling():
            return func(*args, **(kwargs or {}))
        return self._call(name, func, args, kwargs or {})

    def _special(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        __tracebackhide__ = True
        if not self.active or self.fault or is_compiling():
            return func(*args, **kwargs)
        if name == "__set__":
            pending = None
            if func.__self__ is _DATA:
                with self.bookkeeping():
                    pending = self.damage.before_swap(*args)
            func(*args)
            if pending:
                with self.bookkeeping():
                    self.damage.after(pending, lambda: self.locator.locate(".data ="))
            return None
        if func in BACKWARD_CALLS:
            return self.start_backward(func, args, kwargs)
        result = func(*args, **kwargs)
        if name == "__get__":
            self.ledger.note_data_alias(result)
        elif name == "register_hook":
            self.nodes.runs_user_code = True
        return result

    def _call(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run one call. This is the hot path, so the guard against our own faults is inline."""
        __tracebackhide__ = True
        pending: list[PendingWrite] = []
        checkpoint = spy = None
        try:
            with quiet():
                inputs = tensors_in(args)
                if kwargs:
                    inputs += tensors_in(kwargs.values())
                versions = [version_of(tensor) for tensor in inputs]
                if kwargs or writes.may_write(name):
                    pending = self.damage.before(name, func, args, kwargs)
                if self.backward.suspects and not name.endswith("_like"):
                    self.backward.note_use(inputs[name.startswith("new_") :])
                hooks = saved_tensor_hooks()
                if hooks or self.hooks.thread.reentrant:
                    checkpoint = self.hooks.checkpoint(hooks)
                    unused = [write.tensor for write in pending] if "_norm" in name else []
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
            with self.bookkeeping():
                self.explain(error, name, [write.tensor for write in pending] or inputs)
            raise
        end = next_sequence_number()

        try:
            with quiet():
                wrote = pending or versions != [version_of(tensor) for tensor in inputs]
                if wrote or checkpoint or name in _EXPORTS:
                    with self._lock:
                        self._unusual(name, inputs, versions, pending, result, start, end, checkpoint)
                elif end != start:
                    self._note((start, end, self.locator.locate(name)), inputs, result)
        except StrictStop:
            raise
        except Exception as error:
            self.fail(error)
        return result

    def _note(self, call: Call, inputs: list[Tensor], result: Any) -> None:
        """Leave a note of a call that made nodes and wrote nothing."""
        nodes = self.nodes
        outputs = [result] if type(result) is Tensor else tensors_in((result,))
        if threading.get_ident() != self.thread or call[2].op.endswith(".apply"):
            with self._lock:  # sequence numbers are per thread, and a ctx changes no more
                nodes.settle()
                nodes.adopt(list(map(node_of, outputs)), call, verify=False)
            return
        nodes.calls.append(call)
        nodes.outputs += map(weakref.ref, outputs)
        urgent = self.findings.logging or any(map(is_reachable_from_outside, inputs))
        if urgent or len(nodes.outputs) > BACKLOG:
            with self._lock:
                nodes.settle()

    def _unusual(
        self,
        name: str,
        inputs: list[Tensor],
        versions: list[int | None],
        pending: list[PendingWrite],
        result: Any,
        start: int,
        end: int,
        checkpoint: Any,
    ) -> None:
        """Finish a call that wrote, ran in a checkpoint, or handed memory to NumPy."""
        locate = _Once(self.locator, name)
        announced = [write.tensor for write in pending]
        bumped = [(t, v) for t, v in zip(inputs, versions) if version_of(t) != v]
        pending += self.damage.unannounced(bumped, pending)
        outputs = tensors_in((result,))
        if checkpoint:
            read = [t for t in inputs if not any(t is other for other in announced)]
            made = [t for t in outputs if not any(t is other for other in announced)]
            self.hooks.note_call(checkpoint, locate(), read, made)
        if name in _EXPORTS:
            self.nodes.settle()
            memory = self.ledger.memory_of(storage_of(inputs[0]))
            for region in memory.intact_regions() if memory else ():
                self.foreign.watch(region)
        if end == start:
            self.damage.after(pending, locate)
        elif not pending:
            self._note((start, end, locate()), inputs, result)
        else:
            self.damage.after(pending, locate)
            # Asking a written view for its grad_fn could rebuild it, so ask its base.
            written = [base_of(tensor) for tensor, _ in bumped]
            roots = [node_of(t) for t in written + [t for t in outputs if t._base is None or not bumped]]
            self.nodes.settle()
            slots = self.nodes.adopt(list(roots), (start, end, locate()), verify=bool(bumped))
            for node in roots:
                if node is not None and autograd.hides_its_slots(node):
                    slots += self._guess_slots(node, locate(), inputs, versions)
            self.damage.blame_own_slots(slots, pending, locate)

    def _guess_slots(
        self, node: Node, site: Site, inputs: list[Tensor], versions: list[int | None]
    ) -> list[Slot]:
        """Any argument may be saved, as it was or as it is now. Only an error will tell."""
        slots = []
        for position, (tensor, before) in enumerate(zip(inputs, versions)):
            for version in {version_of(tensor), before} if position else {version_of(tensor)}:
                name = "input" if position else "result"
                save = Save(site, name, Keeping.POSSIBLE, tensor.shape, version)
                slots.append(self.track(tensor, save))
        self.nodes.attach(node, slots)
        return slots

    def around_apply(self, run: Callable[[], Any], function: type, args: tuple[Any, ...]) -> Any:
        __tracebackhide__ = True
        if self.fault:
            return run()
        name = f"{function.__name__}.apply"
        if "checkpoint" not in name.lower() or not torch.is_grad_enabled():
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
                self.nodes.settle()
                self.nodes.adopt([node], call, verify=False)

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
                self.nodes.adopt(list(map(node_of, made)), (0, 2**64, self.backward.site), False)
        if self.backward.depth == 0:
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
        site = self.locator.locate(op)
        if not self.has_explained(error) and (note := refusals.explain(error, site)):
            name = self.damage.namer.name(tensors[0], site)[0] if tensors else None
            self.add_note(error, refusals.explain(error, site, name) or note)

    def fail(self, error: Exception) -> None:
        """Our own fault: stop recording, and let the user's program carry on."""
        self.fault = self.fault or "".join(traceback.format_exception(error, limit=-2))


class _Once:
    """Locates a call the first time that someone needs to know."""

    __slots__ = ("_locator", "_op", "_site")

    def __init__(self, locator: Locator, op: str) -> None:
        self._locator, self._op = locator, op
        self._site: Site | None = None

    def __call__(self) -> Site:
        self._site = self._site or self._locator.locate(self._op)
        return self._site


class _Bookkeeping:
    """Our own work: hidden from other modes, one thread at a time, and unable to raise."""

    __slots__ = ("_quiet", "_recorder")

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._quiet = recorder, quiet()

    def __enter__(self) -> None:
        self._recorder._lock.acquire()
        self._quiet.__enter__()

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> bool:
        self._quiet.__exit__(None, None, None)
        self._recorder._lock.release()
        if isinstance(error, Exception) and not isinstance(error, StrictStop):
            self._recorder.fail(error)
            return True
        return False
