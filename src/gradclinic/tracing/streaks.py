"""One line that writes one saved tensor through `.data` again and again, as row by row.

Looking before and after each of those writes would cost far more than they do. So the saved values
are copied once, and compared when the streak ends or backward reads them. Only that line can be to
blame until then.
"""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._torch.autograd import next_sequence_number
from .._torch.tensors import base_of, quiet, storage_of
from ..records import Write
from .ledger import Memory, Region

LENGTH = 8  # writes that are looked at one by one


class Streak:
    """Owns the latest streak. Any other write to its memory, and any new node, ends it."""

    def __init__(self, is_data_alias: Callable[[Tensor], bool]) -> None:
        self._is_data_alias = is_data_alias
        self._key: Any = None
        self._count = 0
        self._storage: Callable[[], Any] = lambda: None
        self._regions: list[weakref.ref[Region]] = []

    def covers(self, tensor: Any, line: Any) -> bool:
        """It only reads, so it may be asked outside the guard."""
        if self._count < LENGTH or self._key != (line, next_sequence_number()):
            return False
        with quiet():
            same = type(tensor) is Tensor and storage_of(tensor) is self._storage()
            return same and self._is_data_alias(base_of(tensor))

    def count(self, memory: Memory, line: Any, describe: Callable[[], Write]) -> None:
        key = line, next_sequence_number()
        if key != self._key or memory.storage() is not self._storage():
            self.end()
            self._key, self._storage = key, memory.storage
        self._count += 1
        if self._count == LENGTH:
            regions, write = memory.intact_regions(), describe()
            if any(region.exposed for region in regions):  # then another may be to blame
                self._count = 0
                return
            for region in regions:
                region.remember()
                region.exposed = write
            self._regions = list(map(weakref.ref, regions))

    def settle(self) -> None:
        """Call before anything else may write."""
        if self._count >= LENGTH:
            self.end()

    def end(self) -> None:
        for region in filter(None, (reference() for reference in self._regions)):
            region.notice_foreign_write()
            region.exposed = None
        self._regions, self._count, self._key = [], 0, None
