"""The reading side: what each node finds when backward reaches it."""

import threading
from collections.abc import Callable

from torch import Tensor

from .._torch import autograd
from .._torch.autograd import Node
from .._torch.tensors import storage_of
from ..records import UNSEEN_WRITE, Conflict, Keeping, Route, Write, unseen
from .findings import Findings, Reading
from .guard import Guard
from .ledger import Slot
from .replay import Gradients, distance, harm, probe
from .saves import NodeRecord

_NEVER_SILENT = (Keeping.UNUSED, Keeping.POSSIBLE)


class Reads:
    """Owns what is known of the backward pass that is running."""

    def __init__(self, guard: Guard, findings: Findings, on_miss: Callable[[], None]) -> None:
        """`on_miss` hears of a write from outside torch whose line was not seen."""
        self._on_miss = on_miss
        self.site = unseen("backward")
        self.listening = False  # a node's pre-hook outlives the block
        self.stale: list[tuple[NodeRecord, Slot]] = []  # a conflict only if autograd then raises
        # By thread: changed tensors that a custom backward has, and may want only the shape of.
        self.awaiting_use: dict[int, list[tuple[Node, NodeRecord, Slot]]] = {}
        self._guard, self._findings = guard, findings

    def pass_ends(self) -> None:
        self.stale.clear()
        self.awaiting_use.clear()

    def node_starts(self, record: NodeRecord, arriving: Gradients) -> None:
        if not self.listening:
            return
        with self._guard:
            changed = []
            for slot in record.slots:
                region = slot.region
                if slot.counter and slot.counter.moved():
                    self.stale.append((record, slot))
                elif region and (region.changed_by or region.exposed or region.swap):
                    changed.append(slot)
                elif self._findings.logging_reads:
                    self._findings.read(slot, self.site)
            if changed:
                self._examine(record, changed, arriving)

    def _examine(self, record: NodeRecord, slots: list[Slot], arriving: Gradients) -> None:
        node = autograd.running_node()
        function = autograd.custom_function(node)
        if self.stale and self.stale[-1][0] is record:
            return  # the node is about to raise
        if function is None:
            self.replay(node, record, slots, arriving)
            return
        users_own = not function.__module__.startswith("torch.")
        for slot in slots:
            visible = not slot.save.slot.endswith(autograd.AS_ARRAY)  # its use is a torch call
            if users_own and visible and slot.save.keeping is not Keeping.RECOMPUTED:
                self.awaiting_use.setdefault(threading.get_ident(), []).append((node, record, slot))
            else:
                self.read_unchecked(slot, record)

    def replay(
        self, node: Node, record: NodeRecord, slots: list[Slot], arriving: Gradients | None
    ) -> list[Conflict]:
        """The conflicts at a built-in node. Without `arriving`, backward did not get there."""
        changed = [slot for slot in slots if _has_changed(slot)]
        news = [slot for slot in changed if not self._findings.knows(slot, _writer(slot))]
        errors = harm(node, changed, arriving or probe(node)) if news else None
        found = []
        for slot in slots:
            error = errors[changed.index(slot)] if errors and slot in news else None
            if slot in news and error != 0 and (arriving or error):
                found.append(self.wrong_read(slot, record, error, reached=bool(arriving)))
            elif arriving and (slot in news or slot not in changed):
                self._findings.read(slot, self.site)
        return found

    def note_use(self, tensors: list[Tensor]) -> None:
        """A torch call takes `tensors`, perhaps inside a custom backward."""
        running, storages = autograd.running_node(), list(map(storage_of, tensors))
        thread = threading.get_ident()
        for node, record, slot in self.awaiting_use.pop(thread, ()):
            value = slot.region.value() if slot.region and node is running else None
            if value is None:
                continue
            if any(storage is storage_of(value) for storage in storages):
                self.read_unchecked(slot, record)
            else:
                self.awaiting_use.setdefault(thread, []).append((node, record, slot))

    def read_unchecked(self, slot: Slot, record: NodeRecord | None = None) -> None:
        """Backward reads a slot that autograd has no objection to."""
        if _has_changed(slot) and not self._findings.knows(slot, _writer(slot)):
            self.wrong_read(slot, record)

    def wrong_read(
        self,
        slot: Slot,
        record: NodeRecord | None = None,
        error: float | None = None,
        reached: bool = True,
    ) -> Conflict:
        write = _writer(slot)
        if write.route is Route.FOREIGN and not write.site.file:
            self._on_miss()
        reading = Reading(True, slot.save.version, self.site if reached else None, error)
        conflict = self._findings.add(slot, write, reading)
        if record is not None:
            record.conflicts += (conflict,)
        return conflict

    def gradient_overwritten(self, slot: Slot) -> None:
        """It was waiting for a node, so the change is itself the error."""
        region, error = slot.region, None
        if region and isinstance(region.old, Tensor) and (now := region.value()) is not None:
            error = distance([now], [region.old])
        self.wrong_read(slot, error=error)


def _has_changed(slot: Slot) -> bool:
    region = slot.region
    if region is None or slot.save.keeping in _NEVER_SILENT:
        return False
    return bool(region.changed_by or region.exposed or region.swap) and region.differs()


def _writer(slot: Slot) -> Write:
    return slot.changed_by or (slot.region and slot.region.exposed) or UNSEEN_WRITE
