"""The writing side: what each write did to the tensors that are saved."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from .._torch.tensors import base_of, layout_of, place_of, storage_of, version_of
from . import writes
from .memory import Exposure, Region, Slot
from .names import Namer, running_optimizer
from .nodes import node_of
from .records import FOREIGN_WRITE, UNSEEN_WRITE, Keeping, Route, Write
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

    def before(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> list[PendingWrite]:
        targets, route = writes.targets(name, func, args, kwargs)
        recorder, pending = self._recorder, []
        if not targets:
            return []
        with recorder._lock:
            if recorder.nodes.outputs:
                recorder.nodes.settle()
            for tensor in targets:
                part, index = tensor, ...
                if name == "__setitem__" and recorder.ledger.memory_of(storage_of(tensor)):
                    part, index = writes.narrowed(tensor, args[1])
                exposure = recorder.ledger.expose(tensor, part, index)
                pending.append(PendingWrite(tensor, part, version_of(tensor), route, exposure))
        return pending

    def before_swap(self, tensor: Tensor, new: Any) -> list[PendingWrite]:
        if not isinstance(new, Tensor) or storage_of(tensor) is None or storage_of(new) is None:
            return []
        if storage_of(new) is storage_of(tensor) and layout_of(new) == layout_of(tensor):
            return []  # the end of `tensor.data -= step`
        self._recorder.nodes.settle()
        exposure = self._recorder.ledger.swap(tensor, new)
        return [PendingWrite(tensor, tensor.detach(), version_of(tensor), "data swap", exposure)]

    def unannounced(
        self, bumped: list[tuple[Tensor, int | None]], pending: list[PendingWrite]
    ) -> list[PendingWrite]:
        """Writes that only their counters gave away. It is too late to compare values."""
        recorder, late = self._recorder, []
        known = {id(write.tensor) for write in pending}
        for tensor, version in bumped:
            if id(tensor) not in known and not any(w.version == version for w in pending):
                recorder.nodes.settle(verify=True)
                counters = recorder.ledger.counters_on(tensor, version)
                memory = recorder.ledger.memory_of(storage_of(tensor))
                exposure = Exposure(memory, [c for c in counters if c.version == version], [])
                late.append(PendingWrite(tensor, tensor, version, "call", exposure))
        return late

    def after(self, pending: list[PendingWrite], locate: Callable[[], Site]) -> None:
        recorder, stop = self._recorder, None
        for each in pending:
            memory = each.exposure.memory
            counters, regions = each.exposure.spoiled()
            if not (counters or regions or memory or recorder.findings.logging):
                continue
            write = self._describe(each, locate(), named=bool(counters or regions))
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
            if self._strict and memory and (counters or regions):
                stop = stop or self._victim(memory.live_slots(), write)
        if self._strict and stop:
            self._stop(*stop)

    def blame_own_slots(
        self, slots: list[Slot], pending: list[PendingWrite], locate: Callable[[], Site]
    ) -> None:
        """A call such as `x.mul_(x)` overwrites what it has just saved."""
        for slot in slots:
            counter = slot.counter
            if counter and not counter.bumped_by and counter.moved():
                own = [each for each in pending if each.version == counter.version]
                write = self._describe(own[0], locate(), named=True) if own else UNSEEN_WRITE
                counter.bumped_by = write
                if self._strict and own and (victim := self._victim([slot], write)):
                    self._stop(*victim)

    def foreign_write(self, region: Region, site: Site) -> None:
        findings, memory = self._recorder.findings, self._recorder.ledger.memory_of(region.storage())
        event = findings.event("write", site, None, None)
        write = region.changed_by = FOREIGN_WRITE._replace(site=site, event=event)
        if self._strict and memory and (victim := self._victim(memory.live_slots(), write)):
            self._stop(*victim)

    def _describe(self, pending: PendingWrite, site: Site, named: bool) -> Write:
        tensor, route, recorder = pending.tensor, pending.route, self._recorder
        version = version_of(tensor)
        if recorder.ledger.is_data_alias(tensor):
            route, version = "data alias", None
        elif version == pending.version:
            version = None
        name, is_parameter = self.namer.name(tensor, site) if named else (None, False)
        event = recorder.findings.event("write", site, place_of(base_of(tensor)), version, name=name)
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
