"""Finds out why torch raised, and adds that to the error as a note."""

from collections.abc import Iterator

from torch import Tensor

from .._torch import autograd
from .._torch.autograd import Node, Stale
from ..explain import refusals
from ..records import UNSEEN_WRITE, Conflict, Keeping, Save, Site, unseen
from .findings import Findings
from .guard import Guard, StrictStop
from .ledger import Slot
from .names import Namer
from .reads import Reads
from .saves import NodeRecord, Saves
from .sites import Locator


class Errors:
    """Owns nothing but a mark on each error that it has explained."""

    def __init__(
        self, guard: Guard, saves: Saves, reads: Reads, findings: Findings, locator: Locator
    ) -> None:
        self._guard, self._saves, self._reads = guard, saves, reads
        self._findings, self._locator = findings, locator

    def has_explained(self, error: BaseException) -> bool:
        return isinstance(error, StrictStop) or id(self) in getattr(error, "_gradclinic_traces", ())

    def of_call(self, error: RuntimeError, op: str, tensors: list[Tensor]) -> None:
        """For an error that torch raised outside the engine."""
        with self._guard:
            if not self.has_explained(error) and refusals.knows(error):
                site = self._locator.locate(op)
                name = Namer(self._locator).name(tensors[0], site)[0] if tensors else None
                self._add_note(error, refusals.explain(error, site, name))

    def of_backward(
        self, error: RuntimeError, roots: list[Node], previous: tuple[Site, int] | None
    ) -> None:
        """`previous` is the last pass, with the sequence number at which it ended."""
        if self.has_explained(error):
            return
        if stale := autograd.parse_stale(error):
            self._add_note(error, str(self._failed_read(stale, roots)))
        elif refusals.is_second_backward(error):
            earlier, newest = previous or (None, autograd.next_sequence_number())
            built = self._freed_site(roots, newest)
            self._add_note(error, refusals.second_backward(built, earlier, self._reads.site))
        else:
            self.of_call(error, "backward", [])

    def _add_note(self, error: BaseException, note: str) -> None:
        if note not in getattr(error, "__notes__", ()):
            error.add_note(note)
        vars(error).setdefault("_gradclinic_traces", set()).add(id(self))

    def _failed_read(self, stale: Stale, roots: list[Node]) -> Conflict:
        """The conflict behind autograd's error, found by the shape and versions that it quotes."""
        record, slot = next(self._candidates(stale, roots))
        conflict = self._findings.add(
            slot,
            slot.bumped_by or UNSEEN_WRITE,
            self._reads.site,
            silent=False,
            version=stale.version,
        )
        if record is not None:
            record.conflicts += (conflict,)
        return conflict

    def _candidates(
        self, stale: Stale, roots: list[Node]
    ) -> Iterator[tuple[NodeRecord | None, Slot]]:
        def matches(slot: Slot) -> bool:
            now = slot.counter.alias._version if slot.counter else None
            return (tuple(slot.save.shape), now, slot.save.version) == stale

        ledger = self._saves.ledger(roots)
        yield from (pair for pair in reversed(self._reads.stale) if matches(pair[1]))
        # The node had no pre-hook or had been entered too late: ask autograd, in its own order.
        for node in sorted(autograd.walk(roots), key=autograd.sequence_number, reverse=True):
            record = self._saves.record_of(node)
            for name, tensor in autograd.saved_tensors(node):
                if record is None or tensor is None or tuple(tensor.shape) != stale.shape:
                    continue
                if (tensor._version, autograd.expected_version(node, name, tensor)) == stale[1:]:
                    yield from ((record, slot) for slot in record.slots if matches(slot))
                    save = Save(record.site, name, Keeping.CHECKED, stale.shape, stale.expected)
                    yield record, Slot(save)
        # A non-reentrant checkpoint reads its arguments outside any node.
        slots = list(filter(matches, ledger.live_slots()))
        slots.sort(key=lambda slot: (slot.save.site.op != "checkpoint", not slot.bumped_by))
        yield from ((None, slot) for slot in slots)
        yield None, Slot(Save(unseen(), "tensor", Keeping.CHECKED, stale.shape, stale.expected))

    def _freed_site(self, roots: list[Node], older_than: int) -> Site | None:
        self._saves.ledger(roots)
        for node in sorted(autograd.walk(roots), key=autograd.sequence_number, reverse=True):
            if autograd.sequence_number(node) < older_than and autograd.is_freed(node):
                record = self._saves.record_of(node)
                return record.site if record else None
        return None
