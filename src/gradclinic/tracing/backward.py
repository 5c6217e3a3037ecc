"""The reading side: what each node finds when backward reaches it, and why one raised."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from torch import Tensor

from .._torch import autograd
from .._torch.autograd import Node, Stale
from .._torch.tensors import storage_of
from . import refusals
from .gradients import GradientWatch
from .memory import Slot
from .nodes import NodeRecord, node_of
from .records import FOREIGN_WRITE, UNSEEN_WRITE, Conflict, Keeping, Save
from .sites import Site, unseen

if TYPE_CHECKING:
    from .recorder import Recorder

_NEVER_SILENT = (Keeping.UNUSED, Keeping.POSSIBLE)


class Backward:
    def __init__(self, recorder: "Recorder") -> None:
        self._recorder = recorder
        self.site = unseen("backward")
        self.depth = 0  # checkpoints run a backward pass inside a backward pass
        self.gradients: list[GradientWatch] = []
        self.suspects: dict[int, list[tuple[Node, NodeRecord, Slot]]] = {}  # by thread
        self.on_start: Callable[[Any], None] | None = None
        self._stale: list[tuple[NodeRecord, Slot]] = []
        self._previous: tuple[Site, int] | None = None

    @contextlib.contextmanager
    def running(self, outputs: Any) -> Iterator[None]:
        __tracebackhide__ = True
        recorder, watch = self._recorder, None
        try:
            self.depth += 1
            with recorder.bookkeeping():
                if self.depth == 1:
                    self.site = recorder.locator.locate("backward")
                if recorder.nodes.runs_user_code:
                    recorder.nodes.settle(map(node_of, outputs))
                    watch = GradientWatch(recorder, list(map(node_of, outputs)))
                    self.gradients.append(watch)
                if self.depth == 1 and self.on_start:
                    self.on_start(outputs)
            yield
        except RuntimeError as error:
            with recorder.bookkeeping():
                self._explain(error, list(map(node_of, outputs)))
            raise
        finally:
            with recorder.lock:  # each GPU has a thread of its own in backward
                self.depth -= 1
                if watch:
                    self.gradients.remove(watch)
                    watch.close()
                if self.depth == 0:
                    self._stale.clear()
                    self.suspects.clear()
                    self._previous = self.site, autograd.next_sequence_number()

    def node_starts(self, record: NodeRecord) -> None:
        recorder, troubled = self._recorder, []
        if not recorder.active:
            return
        with recorder.bookkeeping():
            for slot in record.slots:
                region = slot.region
                if slot.counter and slot.counter.moved():
                    self._stale.append((record, slot))  # a conflict only if autograd then raises
                elif region and (region.changed_by or region.exposed or region.swap):
                    troubled.append(slot)
                elif recorder.findings.logging_reads:
                    recorder.findings.read(slot, self.site)
            if troubled:
                self._examine(record, troubled)

    def _examine(self, record: NodeRecord, slots: list[Slot]) -> None:
        node = autograd.running_node()
        function = autograd.custom_function(node)
        if function and self._stale and self._stale[-1][0] is record:
            return  # reading ctx.saved_tensors is about to raise
        users_own = function is not None and not function.__module__.startswith("torch.")
        for slot in slots:
            visible = not slot.save.slot.endswith(autograd.AS_ARRAY)  # its use is a torch call
            if users_own and visible and slot.save.keeping is not Keeping.RECOMPUTED:
                own = self.suspects.setdefault(threading.get_ident(), [])
                own.append((node, record, slot))  # it may want only the shape
            elif autograd.will_use(node, slot.save.slot):
                self.read_unchecked(slot, record)

    def note_use(self, tensors: list[Tensor]) -> None:
        """A torch call takes `tensors`, perhaps inside a custom backward."""
        running, storages = autograd.running_node(), list(map(storage_of, tensors))
        with self._recorder.lock:
            for node, record, slot in self.suspects.pop(threading.get_ident(), ()):
                value = slot.region.value() if slot.region and node is running else None
                if value is None:
                    continue
                if any(storage is storage_of(value) for storage in storages):
                    self.read_unchecked(slot, record)
                else:
                    self.suspects.setdefault(threading.get_ident(), []).append((node, record, slot))

    def read_unchecked(self, slot: Slot, record: NodeRecord | None = None) -> None:
        """Backward reads a slot that autograd has no objection to."""
        region, findings = slot.region, self._recorder.findings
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
        conflict = self._recorder.findings.add(
            slot, write or UNSEEN_WRITE, self.site, silent=True, version=slot.save.version
        )
        if record is not None:
            record.conflicts += (conflict,)

    def _explain(self, error: RuntimeError, roots: list[Node]) -> None:
        recorder = self._recorder
        if recorder.has_explained(error):
            return
        if stale := autograd.parse_stale(error):
            recorder.nodes.settle(roots)
            recorder.add_note(error, str(self.failed_read(stale, roots)))
        elif refusals.is_second_backward(error):
            recorder.nodes.settle(roots)
            earlier, newest = self._previous or (None, autograd.next_sequence_number())
            built = self._freed_site(roots, newest)
            recorder.add_note(error, refusals.second_backward(built, earlier, self.site))
        else:
            recorder.explain(error, "backward", [])

    def failed_read(self, stale: Stale, roots: list[Node]) -> Conflict:
        """The conflict behind autograd's error, found by the shape and versions that it quotes."""
        record, slot = next(self._culprits(stale, roots))
        conflict = self._recorder.findings.add(
            slot, slot.bumped_by or UNSEEN_WRITE, self.site, silent=False, version=stale.version
        )
        if record is not None:
            record.conflicts += (conflict,)
        return conflict

    def _culprits(
        self, stale: Stale, roots: list[Node]
    ) -> Iterator[tuple[NodeRecord | None, Slot]]:
        def matches(slot: Slot) -> bool:
            now = slot.counter.alias._version if slot.counter else None
            return (tuple(slot.save.shape), now, slot.save.version) == stale

        yield from (pair for pair in reversed(self._stale) if matches(pair[1]))
        # The node had no pre-hook or had been adopted too late: ask autograd, in its own order.
        for node in sorted(autograd.walk(roots), key=autograd.sequence_number, reverse=True):
            record = self._recorder.nodes.record_of(node)
            for name, tensor in autograd.saved_tensors(node):
                if record is None or tensor is None or tuple(tensor.shape) != stale.shape:
                    continue
                if (tensor._version, autograd.expected_version(node, name, tensor)) == stale[1:]:
                    yield from ((record, slot) for slot in record.slots if matches(slot))
                    save = Save(record.site, name, Keeping.CHECKED, stale.shape, stale.expected)
                    yield record, Slot(save)
        # A non-reentrant checkpoint reads its arguments outside any node.
        slots = list(filter(matches, self._recorder.ledger.live_slots()))
        slots.sort(key=lambda slot: (slot.save.site.op != "checkpoint", not slot.bumped_by))
        yield from ((None, slot) for slot in slots)
        yield None, Slot(Save(unseen(), "tensor", Keeping.CHECKED, stale.shape, stale.expected))

    def _freed_site(self, roots: list[Node], older_than: int) -> Site | None:
        for node in sorted(autograd.walk(roots), key=autograd.sequence_number, reverse=True):
            if autograd.sequence_number(node) < older_than and autograd.is_freed(node):
                record = self._recorder.nodes.record_of(node)
                return record.site if record else None
        return None
