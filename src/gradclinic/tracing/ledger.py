"""Which memory the live graphs have saved, and what each write did to it.

Graph nodes own the slots; everything here is reached from a slot and dies with the last one.
Slots that saved the same thing share a Region and a Counter, so a write costs the same whether a
weight was saved once or a thousand times.
"""

import contextlib
import weakref
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .._torch.tensors import Layout, base_of, checksum, layout_of, storage_of, version_of
from ..records import FOREIGN_WRITE, UNSEEN_WRITE, Event, Keeping, Save, Write

CROWDED = 8  # above this many regions in a storage, a mask finds the overlaps
_VERSIONED = (Keeping.CHECKED, Keeping.UNUSED, Keeping.POSSIBLE)
_FOLLOWS_SWAP = (Keeping.CHECKED, Keeping.CONTEXT, Keeping.RECOMPUTED)


class Counter:
    """A version counter, as it stood when some slots were saved."""

    __slots__ = ("__weakref__", "alias", "bumped_by", "version")

    def __init__(self, tensor: Tensor, version: int) -> None:
        self.alias = tensor.detach()  # shares the counter, and holds no graph
        self.version = version
        self.bumped_by: Write | None = None

    def moved(self) -> bool:
        return self.alias._version != self.version


class Swap:
    """The memory that `tensor.data = other` has put behind a saved tensor."""

    def __init__(self) -> None:
        self.value: Tensor | None = None
        self.intact: list[weakref.ref[Region]] = []


class Region:
    """Some elements of a storage, as they stood when some slots were saved."""

    __slots__ = ("__weakref__", "changed_by", "checksum", "exposed", "layout", "storage", "swap")

    def __init__(self, storage: "weakref.ref[UntypedStorage]", layout: Layout) -> None:
        self.storage, self.layout = storage, layout
        self.checksum: int | None = None  # taken only when a write is about to happen
        self.changed_by: Write | None = None
        self.exposed = False  # code outside torch can write it
        self.swap: Swap | None = None

    def value(self) -> Tensor | None:
        if self.swap is not None:
            return self.swap.value
        storage = self.storage()
        return None if storage is None else self.layout.view(storage)

    def remember(self) -> None:
        if self.checksum is None and (value := self.value()) is not None and not value.is_meta:
            self.checksum = checksum(value)

    def differs(self) -> bool:
        if self.checksum is None or (value := self.value()) is None:
            return False
        return checksum(value) != self.checksum


class Slot:
    """One saved tensor of one live node."""

    __slots__ = ("__weakref__", "counter", "event", "memory", "region", "save")

    def __init__(self, save: Save) -> None:
        self.save = save
        self.memory: Memory | None = None
        self.region: Region | None = None
        self.counter: Counter | None = None
        self.event: Event | None = None

    @property
    def bumped_by(self) -> Write | None:
        return self.counter.bumped_by if self.counter else None

    @property
    def changed_by(self) -> Write | None:
        return self.region.changed_by if self.region else None


def _alive(references: Any) -> list[Any]:
    return [thing for reference in tuple(references) if (thing := reference()) is not None]


class Memory:
    """One storage that some slot is on."""

    def __init__(self, storage: UntypedStorage) -> None:
        self.storage = weakref.ref(storage)
        self.counters: set[weakref.ref[Counter]] = set()  # those that have not moved
        self.regions: dict[tuple[Layout, int | None], weakref.ref[Region]] = {}  # unchanged ones
        self.history: list[Event] = []
        self._mask: Tensor | None = None  # true wherever some region lies
        self._itemsize = 0
        self._prune_at = CROWDED

    def region(self, layout: Layout, holder: int | None) -> Region:
        known = self.regions.get((layout, holder))
        region = known() if known else None
        if region and region.exposed and not region.changed_by and region.differs():
            region.changed_by = FOREIGN_WRITE
        if region is None or region.changed_by:
            if len(self.regions) > self._prune_at:
                self._prune()
                self._prune_at = 2 * len(self.regions) + CROWDED
            region = Region(self.storage, layout)
            self.regions[layout, holder] = weakref.ref(region)
            self._mark(layout)
        return region

    def intact_regions(self) -> list[Region]:
        self._prune()
        return _alive(self.regions.values())

    def regions_under(self, tensor: Tensor, index: Any) -> list[Region]:
        """The unchanged regions that a write to `tensor[index]` may touch."""
        layout = layout_of(tensor)
        if len(self.regions) > CROWDED:
            if self._mask is None:
                size = tensor.untyped_storage().nbytes() // tensor.itemsize
                self._mask = torch.zeros(size, dtype=torch.bool, device=tensor.device)
                self._itemsize = tensor.itemsize
                for key in self.regions:
                    self._mark(key[0])
            marks = self._marks(layout)
            with contextlib.suppress(IndexError, RuntimeError, TypeError, ValueError):
                if marks is not None and not marks[index].any():
                    return []
        start, end = layout.span()
        spans = ((region, *region.layout.span()) for region in self.intact_regions())
        return [region for region, first, last in spans if first < end and start < last]

    def _prune(self) -> None:
        intact = {k: r for k, r in self.regions.items() if (it := r()) and not it.changed_by}
        if len(intact) < len(self.regions):
            self.regions, self._mask = intact, None

    def _marks(self, layout: Layout) -> Tensor | None:
        if self._mask is None or layout.dtype.itemsize != self._itemsize:
            return None
        return layout._replace(dtype=torch.bool).view(self._mask.untyped_storage())

    def _mark(self, layout: Layout) -> None:
        if (marks := self._marks(layout)) is None:
            self._mask = None
        else:
            marks.fill_(True)


class Exposure:
    """The saved state that one write may spoil, gathered before the write happens."""

    def __init__(self, memory: Memory | None, counters: list[Counter], regions: list[Region]):
        self.memory, self.counters, self.regions = memory, counters, regions

    def spoiled(self) -> tuple[list[Counter], list[Region]]:
        return (
            [counter for counter in self.counters if not counter.bumped_by and counter.moved()],
            [region for region in self.regions if not region.changed_by and region.differs()],
        )


class Ledger:
    """Owns the index from a tensor's memory, or its counter, to the slots that lie on it."""

    def __init__(self) -> None:
        self.slots: set[weakref.ref[Slot]] = set()
        self._memories: weakref.WeakValueDictionary[int, Memory] = weakref.WeakValueDictionary()
        self._counters: weakref.WeakValueDictionary[Any, Counter] = weakref.WeakValueDictionary()
        self._data_aliases: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._swaps: weakref.WeakValueDictionary[int, Swap] = weakref.WeakValueDictionary()

    def memory_of(self, storage: UntypedStorage | None) -> Memory | None:
        memory = self._memories.get(id(storage))
        return memory if memory and memory.storage() is storage else None

    def add(self, tensor: Tensor, save: Save) -> Slot:
        storage, base = storage_of(tensor), base_of(tensor)
        slot, memory = Slot(save), self.memory_of(storage)
        self.slots.add(weakref.ref(slot, self.slots.discard))
        if storage is not None:
            if memory is None:
                memory = self._memories[id(storage)] = Memory(storage)
            layout = layout_of(tensor)
            holder = id(tensor) if base is tensor and save.keeping in _FOLLOWS_SWAP else None
            slot.save = Save(*save[:-1], layout)
            slot.memory, slot.region = memory, memory.region(layout, holder)
        if save.keeping in _VERSIONED and save.version is not None:
            counter = self._counters.get((id(base), save.version))
            if counter is None or counter.bumped_by:
                counter = self._counters[id(base), save.version] = Counter(tensor, save.version)
            if memory:
                memory.counters.add(weakref.ref(counter, memory.counters.discard))
            slot.counter = counter
        return slot

    def live_slots(self) -> list[Slot]:
        return _alive(self.slots)

    def note_data_alias(self, alias: Tensor) -> None:
        self._data_aliases[id(alias)] = alias

    def is_data_alias(self, tensor: Tensor) -> bool:
        return id(base_of(tensor)) in self._data_aliases

    def own_counter(self, tensor: Tensor, version: int | None) -> Counter | None:
        """Found without the storage, which a sparse tensor lacks and `.data = other` replaces."""
        return self._counters.get((id(base_of(tensor)), version))

    def counters_on(self, tensor: Tensor, version: int | None) -> list[Counter]:
        """The unmoved counters that may be the one that `tensor` had at `version`."""
        own = self.own_counter(tensor, version)
        memory = None if self.is_data_alias(tensor) else self.memory_of(storage_of(tensor))
        counters = []
        for counter in {*_alive(memory.counters if memory else ()), *([own] if own else [])}:
            if not (counter.bumped_by and counter.moved()):
                counter.bumped_by = None  # DDP, for one, puts counters back after it writes
                counters.append(counter)
            elif memory:
                memory.counters.discard(weakref.ref(counter))
        return counters

    def expose(self, tensor: Tensor, part: Tensor, index: Any) -> Exposure:
        """Call before writing `part[index]`, where `part` is `tensor` or lies within it."""
        memory = self.memory_of(storage_of(tensor))
        counters = self.counters_on(tensor, version_of(tensor))
        for counter in counters:
            if counter.moved():
                counter.bumped_by = UNSEEN_WRITE
        regions = memory.regions_under(part, index) if memory else []
        for region in regions:
            if region.exposed and region.differs():
                region.changed_by = FOREIGN_WRITE
            region.remember()
        return Exposure(memory, counters, regions)

    def swap(self, tensor: Tensor, new: Tensor) -> Exposure:
        """Call before `tensor.data = new`: whoever holds `tensor` itself will read `new`."""
        memory = self.memory_of(storage_of(tensor))
        swap = self._swaps.setdefault(id(tensor), Swap())
        held = [key for key in memory.regions if key[1] == id(tensor)] if memory else []
        for region in _alive(memory.regions.pop(key) for key in held) if memory else []:
            region.remember()
            region.swap = swap
            swap.intact.append(weakref.ref(region))
        swap.value, regions = new.detach(), []
        if swap.intact and (new.is_meta or tensor.is_meta or checksum(new) != checksum(tensor)):
            regions, swap.intact = _alive(swap.intact), []
        return Exposure(memory, [], regions)
