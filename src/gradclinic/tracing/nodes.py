"""Ties autograd's nodes to the calls that made them, and to the memory that they saved.

Reading a node's slots costs more than a small operation does, and matters only if something is
written while the node lives. So a call merely leaves a note. Before a write, a quick survey tells
whether that memory may be saved, and only then does `settle` catch up.
"""

import bisect
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, UntypedStorage

from .._torch import autograd
from .._torch.autograd import Node
from .._torch.tensors import storage_of, version_of
from .memory import Slot
from .records import Conflict, Keeping, Save
from .sites import Site, unseen

Call = tuple[int, int, Site]  # the range of sequence numbers that a call's nodes got
Versioned = list[tuple[Tensor, int | None]]  # tensors, with their versions before a call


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
        self.thread = threading.get_ident()  # the one whose calls are noted
        self.calls: list[Call] = []
        self.outputs: list[weakref.ref[Tensor]] = []  # of the calls not yet surveyed
        self.surveyed_storages: set[int] = set()
        self._surveyed: list[weakref.ref[Tensor]] = []
        self.runs_user_code = False  # some backward is written in Python, by the user
        self._track, self._on_run = track, on_run
        self._key = object()

    def record_of(self, node: Node) -> NodeRecord | None:
        return node.metadata.get(self._key)

    def may_have_saved(self, storages: list[UntypedStorage | None]) -> bool:
        """Whether a node that is not yet adopted has saved memory in one of `storages`."""
        outputs, self.outputs = self.outputs, []
        todo, mark = [node_of(output()) for output in outputs], (self._key, "surveyed")
        self._surveyed += outputs
        while todo:
            node = todo.pop()
            if node is None or autograd.is_leaf_node(node):
                continue
            notes = node.metadata
            if mark not in notes and self._key not in notes:
                notes[mark] = True
                todo += autograd.inputs_of(node)
                for _, tensor in autograd.saved_tensors(node):
                    if tensor is not None:
                        self.surveyed_storages.add(id(storage_of(tensor)))
        return not self.surveyed_storages.isdisjoint(map(id, storages))

    def settle(
        self, roots: Iterable[Node] = (), call: Call | None = None, *, verify: bool = False
    ) -> list[Slot]:
        """Adopt every live node that the noted calls made, and those behind `roots`.

        `call` is one that is not among the notes. With `verify`, autograd is asked at which
        version each tensor was saved, since a write has just happened.
        """
        outputs, self._surveyed, self.outputs = self._surveyed + self.outputs, [], []
        self.surveyed_storages.clear()
        noted = [node_of(output()) for output in outputs]
        if call is None or threading.get_ident() == self.thread:
            return self._adopt([*noted, *roots], self.calls, call, verify)
        # Each thread numbers its own nodes, so the notes say nothing about this one's.
        return self._adopt(noted, self.calls, None, verify) + self._adopt(
            [*roots], [], call, verify
        )

    def trim(self, limit: int) -> None:
        """Keep the notes bounded. Just after backward most are of dead nodes, so it is cheap."""
        if len(self.calls) > limit:
            self.settle()
            del self.calls[: -limit // 2]

    def _adopt(
        self, roots: list[Node], calls: list[Call], call: Call | None, verify: bool
    ) -> list[Slot]:
        fresh = []
        while roots:
            node = roots.pop()
            if node is None or autograd.is_leaf_node(node) or self._key in node.metadata:
                continue
            number = autograd.sequence_number(node)
            index = bisect.bisect_right(calls, number, key=lambda noted: noted[0])
            candidates = [*calls[max(index - 1, 0) : index], *([call] if call else [])]
            makers = (each for each in candidates if each[0] <= number < each[1])
            _, end, site = next(makers, None) or (0, 0, unseen(node.name()))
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

    def guess_slots(self, node: Node, site: Site, inputs: Versioned) -> list[Slot]:
        """Any argument may be saved, as it was or as it is now. Only an error will tell."""
        slots = []
        for position, (tensor, before) in enumerate(inputs):
            for version in {version_of(tensor), before} if position else {version_of(tensor)}:
                name = "input" if position else "result"
                save = Save(site, name, Keeping.POSSIBLE, tensor.shape, version)
                slots.append(self._track(tensor, save))
        self.attach(node, slots)
        return slots

    def _slots(self, node: Node, site: Site, inner: bool, verify: bool) -> list[Slot]:
        slots = []
        for name, tensor in autograd.saved_tensors(node):
            if tensor is not None:
                version = version_of(tensor)
                if verify and version:
                    stale = autograd.expected_version(node, name, tensor)
                    version = version if stale is None else stale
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
