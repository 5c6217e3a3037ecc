"""The writing side: what each write did to the tensors that are saved."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch.autograd import hides_its_slots, node_of
from .._torch.collectives import BUFFER_SYNC
from .._torch.tensors import base_of, layout_of, place_of, storage_of, version_of
from ..records import FOREIGN_WRITE, UNSEEN_WRITE, Keeping, Mark, Route, Site, Write
from .findings import Findings, Reading
from .guard import StrictStop
from .ledger import AtStake, Region, Slot
from .names import Namer, running_optimizer, torchs_own_functions
from .rewrites import Rewrites
from .saves import Call, Saves, Versioned
from .streaks import Streak
from .targets import SAVES_NO_VALUES, narrowed


class PendingWrite(NamedTuple):
    tensor: Tensor
    part: Tensor  # the elements written, as far as a view can say
    version: int | None
    route: Route
    stake: AtStake


class Writes:
    """Marks what a write has spoiled, in the ledger. It owns the streak."""

    def __init__(
        self,
        saves: Saves,
        findings: Findings,
        namer: Namer,
        rewrites: Rewrites,
        strict: bool,
        on_changed: Callable[[list[Region]], Iterable[Slot]],
    ) -> None:
        """`on_changed` hears of regions whose values changed, and returns those already harmed."""
        self._saves, self._findings, self._namer = saves, findings, namer
        self.streak = Streak(saves.is_data_alias)
        self._rewrites, self._strict, self._on_changed = rewrites, strict, on_changed

    def before(
        self, op: str, targets: list[Tensor], route: Route, index: Any, inputs: list[Tensor]
    ) -> list[PendingWrite]:
        """Look at what is at stake in writing `targets`. Usually nothing is."""
        storages, pending = [storage_of(tensor) for tensor in targets], []
        ledger = self._saves.ledger_for(storages, counted=op != "batch_norm")
        for tensor, storage in zip(targets, storages):
            if ledger.memory_of(storage):
                self.streak.settle()
            if ledger.concerns(tensor, storage) or self._needs_a_look(op, tensor, storage, inputs):
                whole = index is ... or storage is None
                part, rest = (tensor, ...) if whole else narrowed(tensor, index)
                way = Route.DATA_ALIAS if ledger.is_data_alias(tensor) else route
                stake = ledger.at_stake(tensor, part, rest)
                pending.append(PendingWrite(tensor, part, version_of(tensor), way, stake))
        return pending

    def _needs_a_look(self, op: str, tensor: Tensor, storage: Any, inputs: list[Tensor]) -> bool:
        """Whether the node that this write makes must be entered now: see `_blame_own_slots`."""
        if not torch.is_grad_enabled() or not any(each.requires_grad for each in inputs):
            return False
        if self._findings.logging and not isinstance(tensor, torch.nn.Parameter):
            return True  # for the timeline, which a model's initialisation would fill
        if op in SAVES_NO_VALUES:
            return not all(each.is_floating_point() for each in inputs)
        if tensor._base is not None:
            return True
        return len(inputs) > 1 and list(map(id, map(storage_of, inputs))).count(id(storage)) > 1

    def unseen_by(self, tensor: Tensor, site: Site, route: Route) -> Write:
        """A write that may come at any time, or never: through a pointer, or from another rank."""
        name, is_parameter = self._namer.name(tensor, site)
        return Write(site, name, layout_of(tensor), is_parameter=is_parameter, route=route)

    def before_swap(self, tensor: Tensor, new: Any) -> list[PendingWrite]:
        if not isinstance(new, Tensor) or storage_of(tensor) is None or storage_of(new) is None:
            return []
        if storage_of(new) is storage_of(tensor) and layout_of(new) == layout_of(tensor):
            return []  # the end of `tensor.data -= step`
        self.streak.settle()
        stake = self._saves.ledger().swap(tensor, new)
        return [PendingWrite(tensor, tensor.detach(), version_of(tensor), Route.DATA_SWAP, stake)]

    def unannounced(self, bumped: Versioned) -> list[PendingWrite]:
        """Writes that only their counters gave away. It is too late to compare values."""
        ledger, late = self._saves.ledger(just_written=True), []
        for tensor, version in bumped:
            counters = ledger.counters_on(tensor, version)
            memory = ledger.memory_of(storage_of(tensor))
            if spoiled := [counter for counter in counters if counter.version == version]:
                stake = AtStake(memory, spoiled, [])
                late.append(PendingWrite(tensor, tensor, version, Route.CALL, stake))
        return late

    def count(self, pending: list[PendingWrite], line: Any, locate: Callable[[], Site]) -> None:
        """Towards a streak, if this write can be part of one."""
        each, stake = pending[0], pending[0].stake
        plain = len(pending) == 1 and each.route is Route.DATA_ALIAS and not stake.counters
        if plain and stake.memory and not self._strict:
            whole = each._replace(part=base_of(each.tensor))
            self.streak.count(stake.memory, line, lambda: self._describe(whole, locate(), True))

    def did_nothing(self, pending: list[PendingWrite]) -> bool:
        """Whether it is known that the writes moved no counter that matters, and no saved value."""
        return all(
            (each.route is Route.DATA_ALIAS or version_of(each.tensor) == each.version)
            and not each.stake.may_have_changed()
            for each in pending
        )

    def after_call(
        self, call: Call, pending: list[PendingWrite], inputs: Versioned, outputs: list[Tensor]
    ) -> None:
        start, end, site = call
        self.after(pending, site, [tensor for tensor, _ in inputs])
        if end != start:
            roots = list(map(node_of, outputs))
            slots = self._saves.made_by(call, roots, wrote=True)
            for node in set(filter(hides_its_slots, roots)):
                slots += self._saves.guess_slots(node, site, inputs)
            self._blame_own_slots(slots, pending, site, [tensor for tensor, _ in inputs])

    def after(self, pending: list[PendingWrite], site: Site, inputs: list[Tensor]) -> None:
        stop = None
        for each in pending:
            memory = each.stake.memory
            counters, regions = each.stake.spoiled()
            write = self._describe(each, site, named=bool(counters or regions))
            if counters or regions:
                self._rewrites.consider(each.tensor, site, inputs)
            for counter in counters:
                counter.bumped_by = write
            for region in regions:
                region.changed_by = write
            if write.event and (write.event.version is not None or regions):
                self._findings.keep(write.event, memory)
            for slot in self._on_changed(regions) if regions else ():
                stop = stop or (slot, write)
            if self._strict and (counters or regions) and site.op != BUFFER_SYNC:
                stop = stop or self._spoiled_by(self._saves.ledger().live_slots(), write)
        if self._strict and stop:
            self._stop(*stop)

    def _blame_own_slots(
        self, slots: list[Slot], pending: list[PendingWrite], site: Site, inputs: list[Tensor]
    ) -> None:
        """A call such as `x.mul_(x)` overwrites what it has just saved."""
        for slot in slots:
            counter = slot.counter
            if counter and not counter.bumped_by and counter.moved():
                own = [each for each in pending if each.version == counter.version]
                write = self._describe(own[0], site, named=True) if own else UNSEEN_WRITE
                write = counter.bumped_by = write._replace(compared=False)
                if own and slot.save.keeping is not Keeping.POSSIBLE:
                    self._rewrites.consider(own[0].tensor, site, inputs)
                if self._strict and own and (spoiled := self._spoiled_by([slot], write)):
                    self._stop(*spoiled)

    def foreign_write(self, region: Region, site: Site) -> None:
        event = self._findings.event(Mark.WRITE, site, None, None)
        write = region.changed_by = (region.exposed or FOREIGN_WRITE)._replace(
            site=site, event=event
        )
        if self._strict and (spoiled := self._spoiled_by(self._saves.ledger().live_slots(), write)):
            self._stop(*spoiled)

    def _describe(self, pending: PendingWrite, site: Site, named: bool) -> Write:
        tensor, route = pending.tensor, pending.route
        version = version_of(tensor)
        if route is Route.DATA_ALIAS or version == pending.version:
            version = None
        name, is_parameter = self._namer.name(tensor, site) if named else (None, False)
        event = self._findings.event(
            Mark.WRITE, site, place_of(base_of(tensor)), version, name=name
        )
        if not named:
            return Write(site, event=event)
        layout = layout_of(pending.part) if storage_of(pending.part) else None
        in_graph = node_of(base_of(tensor)) is not None
        facts = site, name, layout, running_optimizer(), is_parameter, in_graph, route, event
        return Write(*facts, bool(pending.stake.regions), torchs_own_functions())

    def _spoiled_by(self, slots: list[Slot], write: Write) -> tuple[Slot, Write] | None:
        for slot in sorted(slots, key=lambda slot: -slot.event.clock if slot.event else 0):
            keeping = slot.save.keeping
            harmless = keeping in (Keeping.UNUSED, Keeping.GRADIENT)
            if keeping is not Keeping.POSSIBLE and (
                slot.bumped_by is write or (slot.changed_by is write and not harmless)
            ):
                return slot, write
        return None

    def _stop(self, slot: Slot, write: Write) -> None:
        __tracebackhide__ = True
        findings, silent = self._findings, slot.bumped_by is not write
        version = slot.counter.alias._version if slot.counter else slot.save.version
        conflict = findings.add(slot, write, Reading(silent, version))
        findings.unannounced.clear()
        raise StrictStop(f"trace(strict=True) stopped at this write.\n\n{conflict}")
