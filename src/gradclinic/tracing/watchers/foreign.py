"""Writes that never enter torch, such as NumPy's.

Saved memory that something else can reach is checksummed when saved and again when read. To name
the line as well, the most recently saved of it is sampled after each line of the user's code.
"""

import ctypes
import threading
import weakref
from collections import deque
from collections.abc import Callable
from types import FrameType

from torch import Tensor
from torch.nn import Parameter

from ..._torch.tensors import base_of, storage_of
from ...places import USER, origins, stack
from ...records import Site, unseen
from .. import lines
from ..guard import Guard
from ..ledger import Region

LARGE_WEIGHT = 2**20  # bytes
WATCHED = 32  # regions
WINDOWS, WINDOW = 8, 4096  # a larger region is sampled in this many windows of this many bytes


def any_reachable_from_outside(tensors: list[Tensor]) -> bool:
    """Torch marks a storage as not resizable once it is shared with NumPy or a buffer.

    It does so too for a DataLoader worker's batches and for weights loaded from a mapped file.
    Those are left out, since checksumming them would double the time of a step.
    """
    for tensor in tensors:
        try:
            storage = tensor.untyped_storage()
        except RuntimeError:  # it has none
            continue
        if storage.resizable() or storage_of(tensor) is None or storage.is_shared():
            continue
        if storage.nbytes() <= LARGE_WEIGHT or not isinstance(base_of(tensor), Parameter):
            return True
    return False


class _Sample:
    def __init__(self, region: Region, address: int) -> None:
        start, end = region.layout.span()
        self.region, self.address = weakref.ref(region), address
        self.windows = [(address + start, end - start)]
        if end - start > WINDOWS * WINDOW:
            step = (end - start - WINDOW) // (WINDOWS - 1)
            self.windows = [(address + start + n * step, WINDOW) for n in range(WINDOWS)]
        self.last = self.read()

    def read(self) -> list[bytes]:
        return [ctypes.string_at(*window) for window in self.windows]


class _Position(threading.local):
    site: tuple[str, int] | None = None


class ForeignWatch:
    """Owns the samples, and which line of the user's ran last."""

    def __init__(self, guard: Guard, on_change: Callable[[Region, Site], None]) -> None:
        self._guard, self._on_change = guard, on_change
        self._samples: deque[_Sample] = deque(maxlen=WATCHED)
        self._running = _Position()

    def watch(self, region: Region) -> None:
        storage = region.storage()
        if region.exposed or storage is None or storage.device.type != "cpu":
            return
        region.exposed = True
        region.remember()
        self._samples.append(_Sample(region, storage.data_ptr()))
        if self._on_line not in lines.listeners():
            self._move_to(next(stack()))
            lines.listen(self._on_line)

    def pause(self) -> None:
        lines.forget(self._on_line)

    def resume(self) -> None:
        if self._samples:
            self._running.site = None  # what changed meanwhile was not seen
            lines.listen(self._on_line)

    def _move_to(self, frame: FrameType | None) -> None:
        while frame is not None and origins[frame.f_code.co_filename] != USER:
            frame = frame.f_back
        self._running.site = (frame.f_code.co_filename, frame.f_lineno) if frame else None

    def _on_line(self, frame: FrameType, event: str) -> None:
        ran = self._running.site
        self._move_to(frame.f_back if event == "return" else frame)
        for sample in tuple(self._samples):
            region = sample.region()
            storage = region.storage() if region else None  # held while we read its memory
            moved = storage is None or storage.data_ptr() != sample.address
            if region is None or region.changed_by or moved:
                if sample in self._samples:
                    self._samples.remove(sample)
            elif (now := sample.read()) != sample.last:
                sample.last = now
                with self._guard:
                    if region.differs():
                        self._on_change(region, Site(*ran, "write") if ran else unseen())
        if not self._samples:
            self.pause()
