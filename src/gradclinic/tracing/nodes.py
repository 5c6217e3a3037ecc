"""Ties autograd's nodes to the calls that made them, and to the memory that they saved.

Reading a node's slots costs more than a small operation does, and matters only if something is
written while the node lives. So a call merely leaves a note, and `settle` catches up when needed.
"""

import bisect
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from .._torch import autograd
from .._torch.autograd import Node
from .._torch.tensors import version_of
from .memory import Slot
from .records import Conflict, Keeping, Save
from .sites import Site, unseen

Call = tuple[int, int, Site]  # the range of sequence numbers that a call's nodes got
BACKLOG = 2048  # calls


class NodeRecord:
    """What a trace knows of one node. It is the node's pre-hook, so it dies with the graph."""

    __slots__ = ("conflicts", "on_run", "site", "slots")

    def __init__(self, site: Site, on_run: Callable[["NodeRecord"], None]) -> None:
        self.site, self.on_run = site, on_run
        self.slots: list[Slot] = []
        self.conflicts: tuple[Conflict, ...] = ()

    def __call__(self, gradients: Any) -> None:
        self.on_run(self)
        if not autograd.keeps_graph():  # torch frees these now, unless it is about to raise
            self.slots = [slot for slot in self.slots if slot.counter and slot.counter.moved()]


class Nodes:
    def __init__(
        self, track: Callable[[Tensor, Save], Slot], on_run: Callable[[NodeRecord], None]
    ) -> None:
        self.calls: list[Call] = []
        self.outputs: list[weakref.ref[Tensor]] = []
        self.runs_user_code = False  # some backward is written in Python, by the user
        self._track, self._on_run = track, on_run
        self._key = object()

    def record_of(self, node: Node) -> NodeRecord | None:
        return node.metadata.get(self._key)  # type: ignore[no-any-return]

    def settle(self, roots: Iterable[Node] = (), *, verify: bool = False) -> list[Slot]:
        """Adopt every live node that the noted calls made, and those behind `roots`."""
        outputs, self.outputs = self.outputs, []
        slots = self.adopt([*(node_of(output()) for output in outputs), *roots], None, verify)
        if len(self.calls) > 2 * BACKLOG:
            del self.calls[:-BACKLOG]
        return slots

    def adopt(self, roots: list[Node], call: Call | None, verify: bool) -> list[Slot]:
        """Record the unknown nodes behind `roots`, as made by `call` or else by a noted call.

        With `verify`, autograd is asked at which version each tensor was saved.
        """
        fresh = []
        while roots:
            node = roots.pop()
            if node is None or autograd.is_leaf_node(node) or self._key in node.metadata:
                continue
            number = autograd.sequence_number(node)
            start, end, site = call or self._noted_call(number)
            if not start <= number < end:
                site = unseen(node.name())
            record = node.metadata[self._key] = NodeRecord(site, self._on_run)
            fresh.append((number, node, record, number < end - 1))
            roots += autograd.inputs_of(node)
        fresh.sort(key=lambda entry: entry[0])
        slots = []
        for _, node, record, inner in fresh:
            self.attach(node, self._slots(node, record.site, inner, verify or not record.site.file))
            slots += record.slots
        return slots

    def attach(self, node: Node, slots: list[Slot]) -> None:
        record = self.record_of(node)
        if record is not None and slots:
            if not record.slots:
                node.register_prehook(record)
            record.slots += slots

    def _noted_call(self, number: int) -> Call:
        index = bisect.bisect_right(self.calls, number, key=lambda call: call[0])
        return self.calls[index - 1] if index else (0, 0, unseen())

    def _slots(self, node: Node, site: Site, inner: bool, verify: bool) -> list[Slot]:
        slots = []
        for name, tensor in autograd.saved_tensors(node):
            if tensor is not None:
                stale = autograd.expected_version(node, name, tensor) if verify else None
                version = version_of(tensor) if stale is None else stale
                unused = autograd.saved_but_unused(node, name)
                keeping = Keeping.UNUSED if unused else Keeping.CHECKED
                save = Save(site, name, keeping, tensor.shape, version, inner)
                slots.append(self._track(tensor, save))
        if function := autograd.custom_function(node):
            own = function.__module__.startswith("torch.") and "Hook" not in function.__name__
            self.runs_user_code |= not own
            for name, tensor in () if own else autograd.context_tensors(node):
                save = Save(site, name, Keeping.CONTEXT, tensor.shape, version_of(tensor))
                slots.append(self._track(tensor, save))
        return slots


def node_of(output: Any) -> Node:
    """The node behind a tensor or a GradientEdge."""
    try:
        return output.grad_fn if isinstance(output, Tensor) else getattr(output, "node", None)
    except RuntimeError:  # a view that autograd will refuse to use
        return None
