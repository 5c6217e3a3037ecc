"""What a trace has to show: its conflicts, and the bounded log behind the timeline."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from .._torch.tensors import base_of, place_of
from ..explain.report import describe
from ..records import Conflict, Event, Mark, Save, Site, Write
from .ledger import Memory, Slot

HISTORY = 64  # events remembered for each storage that is saved
LOG_LIMIT = 24  # events, and as many reads again; a conflict keeps its own, however late


class Reading(NamedTuple):
    """What is known of the read that makes a conflict."""

    silent: bool
    version: int | None
    backward: Site | None = None  # None if backward has not got there
    gradient_error: float | None = None


class Findings:
    """Owns the conflicts and refusals, the log, and the clock that orders all events."""

    def __init__(self, log_limit: int, rewrite_for: Callable[[Site], str | None]) -> None:
        self.refusals: dict[str, None] = {}  # the notes, in order
        self.backward_passes = 0
        self._rewrite_for = rewrite_for
        self.log_limit = log_limit
        self.conflicts: list[Conflict] = []
        self.log: list[Event] = []
        self.logging = True
        self.unannounced: list[Conflict] = []
        self._clock = itertools.count()
        self._known: dict[Any, Conflict] = {}

    def event(self, kind: Mark, site: Site, lane: Any, version: int | None, **more: Any) -> Event:
        return Event(next(self._clock), kind, site, lane, version, **more)

    def keep(self, event: Event, memory: Memory | None) -> None:
        if self.logging:
            self.log.append(event)
            self.logging = len(self.log) < self.log_limit
        if memory is not None:
            memory.history.append(event)
            del memory.history[:-HISTORY]

    def saved(self, slot: Slot, tensor: Tensor) -> None:
        save = slot.save
        lane = place_of(base_of(tensor))
        slot.event = Event(next(self._clock), Mark.SAVE, save.site, lane, save.version, save)
        self.keep(slot.event, slot.memory)

    def read(self, slot: Slot, backward: Site) -> None:
        if slot.event:
            event = self.event(
                Mark.READ, backward, slot.event.lane, slot.save.version, save=slot.save
            )
            if not self.logging and self.logging_reads and slot.event in self.log:
                self.log.append(event)
            self.keep(event, slot.memory)

    @property
    def logging_reads(self) -> bool:
        return len(self.log) < 2 * self.log_limit

    def knows(self, slot: Slot, write: Write) -> bool:
        """Whether this silent conflict would add nothing, which spares comparing its values."""
        if write.site.file is None:
            return any(known.saved == slot.save.site for known in self.conflicts)
        known = self._known.get(_key(slot.save, write, silent=True))
        return known is not None and write.name in (known.write.name, *known.others)

    def add(self, slot: Slot, write: Write, reading: Reading, *, again: bool = False) -> Conflict:
        """Record a conflict. One line that silently spoils many tensors makes one conflict.

        So does one whose other tensors are added `again`, after the error that it has caused.
        """
        silent = reading.silent
        key = _key(slot.save, write, silent)
        if again and not silent:
            same_line = (k for k in reversed(self._known) if k[0] == key[0] and k[-1] is False)
            key = next(same_line, key) if write.site.file else key
        known = self._known.get(key)
        if known is not None:
            if write.name not in (None, known.write.name, *known.others):
                self._known[key] = _worded(known, others=(*known.others, str(write.name)))
                for conflicts in (self.conflicts, self.unannounced):
                    conflicts[:] = [self._known[key] if c is known else c for c in conflicts]
            if silent or again:
                return self._known[key]
            return self._conflict(slot, write, reading)
        conflict = self._known[key] = self._conflict(slot, write, reading)
        if silent:  # now that the line is known, an earlier finding without it says nothing more
            vague = [c for c in self.conflicts if c.silent and not c.written.file]
            self.conflicts[:] = [
                c for c in self.conflicts if not (c.saved == conflict.saved and c in vague)
            ]
            self.conflicts.append(conflict)
            self.unannounced.append(conflict)
        else:
            self.conflicts.insert(sum(not each.silent for each in self.conflicts), conflict)
        return conflict

    def _conflict(self, slot: Slot, write: Write, reading: Reading) -> Conflict:
        silent, version, backward, error = reading
        changed = True if silent else _values_changed(slot, write)
        events, clocks = self._story(slot, write, backward, silent, version)
        later = [e for e in events if write.event and e.clock > write.event.clock]
        carried = any(e.kind is Mark.SAVE and e.site == slot.save.site for e in later)
        write = write._replace(rewrite=self._rewrite_for(write.site))
        found = Conflict(silent, changed, slot.save, write, version, carried, events, clocks)
        return _worded(
            found, read=backward, backward_pass=self.backward_passes, gradient_error=error
        )

    def _story(
        self, slot: Slot, write: Write, backward: Site | None, silent: bool, version: int | None
    ) -> tuple[tuple[Event, ...], tuple[int, int]]:
        """Everything that happened on the slot's counter, as far as it is remembered."""
        save = slot.event or self.event(Mark.SAVE, slot.save.site, None, None)
        save = save._replace(save=slot.save, version=slot.save.version)
        bumped = None if silent else version
        written = write.event or self.event(Mark.WRITE, write.site, save.lane, bumped)
        history = [*self.log, *(slot.memory.history if slot.memory else ())]
        events = {e.clock: e for e in history if e.lane and e.lane in (save.lane, written.lane)}
        events |= {save.clock: save, written.clock: written}
        if backward is not None:
            kind = Mark.WRONG_READ if silent else Mark.FAILED_READ
            read = self.event(kind, backward, save.lane, version, save=slot.save)
            events[read.clock] = read
        story = tuple(event._replace(lane=save.lane) for _, event in sorted(events.items()))
        return story, (save.clock, written.clock)


def _values_changed(slot: Slot, write: Write) -> bool | None:
    region = slot.region
    if region is None or write.layout is None:
        return None
    if region.old is not None:
        return region.differs()
    return False if write.compared or not write.layout.overlaps(region.layout) else None


def _key(save: Save, write: Write, silent: bool) -> Any:
    writer = write.site[:3], write.site.caller
    return writer if silent and write.site.file else (writer, save.site[:4], save.slot, silent)


def _worded(conflict: Conflict, **changes: Any) -> Conflict:
    conflict = dataclasses.replace(conflict, **changes)
    return dataclasses.replace(conflict, report=describe(conflict))
