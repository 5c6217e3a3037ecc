"""The reading side: what each node finds when backward reaches it."""

import threading

from torch import Tensor

from .._torch import autograd
from .._torch.autograd import Node
from .._torch.tensors import storage_of
from ..records import FOREIGN_WRITE, UNSEEN_WRITE, Keeping, unseen
from .findings import Findings
from .guard import Guard
from .ledger import Slot
from .saves import NodeRecord

_NEVER_SILENT = (Keeping.UNUSED, Keeping.POSSIBLE)


class Reads:
    """Owns what is known of the backward pass that is running."""

    def __init__(self, guard: Guard, findings: Findings) -> None:
        self.site = unseen("backward")
        self.listening = False  # a node's pre-hook outlives the block
        self.stale: list[tuple[NodeRecord, Slot]] = []  # a conflict only if autograd then raises
        # By thread: changed tensors that a custom backward has, and may want only the shape of.
        self.awaiting_use: dict[int, list[tuple[Node, NodeRecord, Slot]]] = {}
        self._guard, self._findings = guard, findings

    def pass_ends(self) -> None:
        self.stale.clear()
        self.awaiting_use.clear()

    def node_starts(self, record: NodeRecord) -> None:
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
                self._examine(record, changed)

    def _examine(self, record: NodeRecord, slots: list[Slot]) -> None:
        node = autograd.running_node()
        function = autograd.custom_function(node)
        if function and self.stale and self.stale[-1][0] is record:
            return  # reading ctx.saved_tensors is about to raise
        users_own = function is not None and not function.__module__.startswith("torch.")
        for slot in slots:
            visible = not slot.save.slot.endswith(autograd.AS_ARRAY)  # its use is a torch call
            if users_own and visible and slot.save.keeping is not Keeping.RECOMPUTED:
                own = self.awaiting_use.setdefault(threading.get_ident(), [])
                own.append((node, record, slot))
            elif autograd.will_use(node, slot.save.slot):
                self.read_unchecked(slot, record)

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
        region, findings = slot.region, self._findings
        if region is None or slot.save.keeping in _NEVER_SILENT:
            return
        if not (region.changed_by or region.exposed or region.swap):
            return
        if findings.knows(slot, region.changed_by or FOREIGN_WRITE):
            return
        if region.differs():
            self.wrong_read(slot, record)
        else:
            findings.read(slot, self.site)

    def wrong_read(self, slot: Slot, record: NodeRecord | None = None) -> None:
        write = slot.changed_by or (FOREIGN_WRITE if slot.region and slot.region.exposed else None)
        conflict = self._findings.add(
            slot, write or UNSEEN_WRITE, self.site, silent=True, version=slot.save.version
        )
        if record is not None:
            record.conflicts += (conflict,)
