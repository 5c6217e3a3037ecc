"""The writing side: what each write did to the tensors that are saved."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch.autograd import hides_its_slots, node_of
from .._torch.tensors import base_of, layout_of, place_of, storage_of, version_of
from ..records import BUFFER_SYNC, FOREIGN_WRITE, UNSEEN_WRITE, Keeping, Mark, Route, Site, Write
from .findings import Findings
from .guard import StrictStop
from .ledger import Exposure, Region, Slot
from .names import Namer, running_optimizer
from .saves import Call, Saves, Versioned
from .targets import narrowed


class PendingWrite(NamedTuple):
    tensor: Tensor
    part: Tensor  # the elements written, as far as a view can say
    version: int | None
    route: Route
    exposure: Exposure


class Writes:
    """Owns nothing: it marks what a write has spoiled, in the ledger."""

    def __init__(
        self,
        saves: Saves,
        findings: Findings,
        namer: Namer,
        strict: bool,
        on_changed: Callable[[list[Region]], Iterable[Slot]],
    ) -> None:
        """`on_changed` hears of regions whose values changed, and returns those already harmed."""
        self._saves, self._findings, self._namer = saves, findings, namer
        self._strict, self._on_changed = strict, on_changed

    def before(
        self, targets: list[Tensor], route: Route, index: Any, inputs: list[Tensor]
    ) -> list[PendingWrite]:
        """Look at what is at stake in writing `targets`. Usually nothing is."""
        storages, pending = [storage_of(tensor) for tensor in targets], []
        ledger = self._saves.ledger_for(storages)
        for tensor, storage in zip(targets, storages):
            part, rest, version = tensor, ..., version_of(tensor)
            if ledger.slots and ledger.memory_of(storage):
                if index is not ...:
                    part, rest = narrowed(tensor, index)
            elif not (
                (ledger.slots and ledger.own_counter(tensor, version))
                or self._saves_what_it_writes(tensor, storage, inputs)
            ):
                continue
            exposure = ledger.expose(tensor, part, rest)
            route_here = Route.DATA_ALIAS if ledger.is_data_alias(tensor) else route
            pending.append(PendingWrite(tensor, part, version, route_here, exposure))
        return pending

    def _saves_what_it_writes(self, tensor: Tensor, storage: Any, inputs: list[Tensor]) -> bool:
        """Whether the node that this write makes needs a look now: see `_blame_own_slots`."""
        if not torch.is_grad_enabled() or not any(each.requires_grad for each in inputs):
            return False
        if tensor._base is not None:
            return True
        if self._findings.logging and not isinstance(tensor, torch.nn.Parameter):
            return True  # for the timeline, which a model's initialisation would fill
        return len(inputs) > 1 and list(map(id, map(storage_of, inputs))).count(id(storage)) > 1

    def before_swap(self, tensor: Tensor, new: Any) -> list[PendingWrite]:
        if not isinstance(new, Tensor) or storage_of(tensor) is None or storage_of(new) is None:
            return []
        if storage_of(new) is storage_of(tensor) and layout_of(new) == layout_of(tensor):
            return []  # the end of `tensor.data -= step`
        exposure = self._saves.ledger().swap(tensor, new)
        return [
            PendingWrite(tensor, tensor.detach(), version_of(tensor), Route.DATA_SWAP, exposure)
        ]

    def unannounced(self, bumped: Versioned) -> list[PendingWrite]:
        """Writes that only their counters gave away. It is too late to compare values."""
        ledger, late = self._saves.ledger(just_written=True), []
        for tensor, version in bumped:
            counters = ledger.counters_on(tensor, version)
            memory = ledger.memory_of(storage_of(tensor))
            if spoiled := [counter for counter in counters if counter.version == version]:
                exposure = Exposure(memory, spoiled, [])
                late.append(PendingWrite(tensor, tensor, version, Route.CALL, exposure))
        return late

    def after_call(
        self, call: Call, pending: list[PendingWrite], inputs: Versioned, outputs: list[Tensor]
    ) -> None:
        start, end, site = call
        self.after(pending, site)
        if end != start:
            roots = list(map(node_of, outputs))
            slots = self._saves.made_by(call, roots, wrote=True)
            for node in set(filter(hides_its_slots, roots)):
                slots += self._saves.guess_slots(node, site, inputs)
            self._blame_own_slots(slots, pending, site)

    def after(self, pending: list[PendingWrite], site: Site) -> None:
        stop = None
        for each in pending:
            memory = each.exposure.memory
            counters, regions = each.exposure.spoiled()
            write = self._describe(each, site, named=bool(counters or regions))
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

    def _blame_own_slots(self, slots: list[Slot], pending: list[PendingWrite], site: Site) -> None:
        """A call such as `x.mul_(x)` overwrites what it has just saved."""
        for slot in slots:
            counter = slot.counter
            if counter and not counter.bumped_by and counter.moved():
                own = [each for each in pending if each.version == counter.version]
                write = self._describe(own[0], site, named=True) if own else UNSEEN_WRITE
                counter.bumped_by = write
                if self._strict and own and (spoiled := self._spoiled_by([slot], write)):
                    self._stop(*spoiled)

    def foreign_write(self, region: Region, site: Site) -> None:
        event = self._findings.event(Mark.WRITE, site, None, None)
        write = region.changed_by = FOREIGN_WRITE._replace(site=site, event=event)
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
        return Write(site, name, layout, running_optimizer(), is_parameter, in_graph, route, event)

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
        conflict = findings.add(slot, write, None, silent=silent, version=version)
        findings.unannounced.clear()
        raise StrictStop(f"trace(strict=True) stopped at this write.\n\n{conflict}")
