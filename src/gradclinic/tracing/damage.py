"""The writing side: what each write did to the tensors that are saved."""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from .._torch.autograd import hides_its_slots
from .._torch.tensors import base_of, layout_of, place_of, storage_of, version_of
from . import writes
from .memory import Exposure, Region, Slot
from .names import Namer, running_optimizer
from .nodes import Call, Versioned, node_of
from .records import BUFFER_SYNC, FOREIGN_WRITE, UNSEEN_WRITE, Keeping, Route, Write
from .report import describe
from .sites import Site

if TYPE_CHECKING:
    from .recorder import Recorder


class StrictStop(RuntimeError):
    """Raised by `trace(strict=True)` at a write to a saved tensor."""


class PendingWrite(NamedTuple):
    tensor: Tensor
    part: Tensor  # the elements written, as far as a view can say
    version: int | None
    route: Route
    exposure: Exposure


class Damage:
    def __init__(self, recorder: "Recorder", strict: bool) -> None:
        self._recorder, self._strict = recorder, strict
        self.namer = Namer(recorder.locator)

    def before(
        self, targets: list[Tensor], route: Route, index: Any, inputs: list[Tensor]
    ) -> list[PendingWrite]:
        """Look at what is at stake in writing `targets`. Usually nothing is."""
        recorder, ledger, pending = self._recorder, self._recorder.ledger, []
        with recorder.lock:
            storages = [storage_of(tensor) for tensor in targets]
            if recorder.nodes.may_have_saved(storages):
                recorder.nodes.settle()
            for tensor, storage in zip(targets, storages):
                part, rest, version = tensor, ..., version_of(tensor)
                if ledger.slots and ledger.memory_of(storage):
                    if index is not ...:
                        part, rest = writes.narrowed(tensor, index)
                elif not (
                    (ledger.slots and ledger.own_counter(tensor, version))
                    or self._saves_what_it_writes(tensor, storage, inputs)
                ):
                    continue
                exposure = ledger.expose(tensor, part, rest)
                pending.append(PendingWrite(tensor, part, version, route, exposure))
        return pending

    def _saves_what_it_writes(self, tensor: Tensor, storage: Any, inputs: list[Tensor]) -> bool:
        """Whether the node that this write makes needs a look now: see `_blame_own_slots`."""
        if not torch.is_grad_enabled() or not any(each.requires_grad for each in inputs):
            return False
        if tensor._base is not None:
            return True
        if self._recorder.findings.logging and not isinstance(tensor, torch.nn.Parameter):
            return True  # for the timeline, which a model's initialisation would fill
        return len(inputs) > 1 and list(map(id, map(storage_of, inputs))).count(id(storage)) > 1

    def before_swap(self, tensor: Tensor, new: Any) -> list[PendingWrite]:
        if not isinstance(new, Tensor) or storage_of(tensor) is None or storage_of(new) is None:
            return []
        if storage_of(new) is storage_of(tensor) and layout_of(new) == layout_of(tensor):
            return []  # the end of `tensor.data -= step`
        self._recorder.nodes.settle()
        exposure = self._recorder.ledger.swap(tensor, new)
        return [PendingWrite(tensor, tensor.detach(), version_of(tensor), "data swap", exposure)]

    def unannounced(self, bumped: Versioned) -> list[PendingWrite]:
        """Writes that only their counters gave away. It is too late to compare values."""
        recorder, late = self._recorder, []
        recorder.nodes.settle(verify=True)
        for tensor, version in bumped:
            counters = recorder.ledger.counters_on(tensor, version)
            memory = recorder.ledger.memory_of(storage_of(tensor))
            if spoiled := [counter for counter in counters if counter.version == version]:
                exposure = Exposure(memory, spoiled, [])
                late.append(PendingWrite(tensor, tensor, version, "call", exposure))
        return late

    def after_call(
        self, call: Call, pending: list[PendingWrite], inputs: Versioned, outputs: list[Tensor]
    ) -> None:
        start, end, site = call
        self.after(pending, site)
        if end != start:
            nodes, roots = self._recorder.nodes, list(map(node_of, outputs))
            slots = nodes.settle(roots, call, verify=True)
            for node in set(filter(hides_its_slots, roots)):
                slots += nodes.guess_slots(node, site, inputs)
            self._blame_own_slots(slots, pending, site)

    def after(self, pending: list[PendingWrite], site: Site) -> None:
        recorder, stop = self._recorder, None
        for each in pending:
            memory = each.exposure.memory
            counters, regions = each.exposure.spoiled()
            write = self._describe(each, site, named=bool(counters or regions))
            for counter in counters:
                counter.bumped_by = write
            for region in regions:
                region.changed_by = write
            if write.event and (write.event.version is not None or regions):
                recorder.findings.keep(write.event, memory)
            for watch in recorder.backward.gradients if regions else ():
                for slot in list(watch.victims(regions)):
                    recorder.backward.wrong_read(slot)
                    stop = stop or (slot, write)
            if self._strict and (counters or regions) and site.op != BUFFER_SYNC:
                stop = stop or self._victim(recorder.ledger.live_slots(), write)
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
                if self._strict and own and (victim := self._victim([slot], write)):
                    self._stop(*victim)

    def foreign_write(self, region: Region, site: Site) -> None:
        event = self._recorder.findings.event("write", site, None, None)
        write = region.changed_by = FOREIGN_WRITE._replace(site=site, event=event)
        if self._strict and (victim := self._victim(self._recorder.ledger.live_slots(), write)):
            self._stop(*victim)

    def _describe(self, pending: PendingWrite, site: Site, named: bool) -> Write:
        tensor, route, recorder = pending.tensor, pending.route, self._recorder
        version = version_of(tensor)
        if recorder.ledger.is_data_alias(tensor):
            route, version = "data alias", None
        elif version == pending.version:
            version = None
        name, is_parameter = self.namer.name(tensor, site) if named else (None, False)
        event = recorder.findings.event(
            "write", site, place_of(base_of(tensor)), version, name=name
        )
        if not named:
            return Write(site, event=event)
        layout = layout_of(pending.part) if storage_of(pending.part) else None
        in_graph = node_of(base_of(tensor)) is not None
        return Write(site, name, layout, running_optimizer(), is_parameter, in_graph, route, event)

    def _victim(self, slots: list[Slot], write: Write) -> tuple[Slot, Write] | None:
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
        findings, silent = self._recorder.findings, slot.bumped_by is not write
        version = slot.counter.alias._version if slot.counter else slot.save.version
        conflict = findings.add(slot, write, None, silent=silent, version=version)
        findings.unannounced.clear()
        raise StrictStop(f"trace(strict=True) stopped at this write.\n\n{describe(conflict)}")
