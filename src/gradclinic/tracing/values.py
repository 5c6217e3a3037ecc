"""What some memory held earlier: a copy where that is affordable, and else a checksum."""

import contextlib
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .._torch.tensors import Layout, checksum, same_bits

COPIED = 2**28  # bytes: the most that is copied of one tensor
LOST = -1  # the values have changed, and no checksum is like this one
Old = Tensor | int


def remembered(value: Tensor) -> Old:
    return value.clone() if value.nbytes <= COPIED else checksum(value)


def differs(old: Old, value: Tensor) -> bool:
    if isinstance(old, Tensor):
        return not same_bits(old, value)
    return old == LOST or old != checksum(value)


class Overwritten:
    """The elements `layout[index]` of a storage, as they were before a write."""

    def __init__(self, storage: UntypedStorage, layout: Layout, window: Tensor, index: Any) -> None:
        if index is not ...:  # the write may change its own index
            parts = index if isinstance(index, tuple) else [index]
            parts = [part.clone() if isinstance(part, Tensor) else part for part in parts]
            index = tuple(parts) if isinstance(index, tuple) else parts[0]
        self._storage, self._layout, self._window, self._index = storage, layout, window, index
        self._changed: bool | None = None
        self._values = window.clone() if index is ... else window[index].clone()

    def changed(self) -> bool:
        """Ask only after the write."""
        if self._changed is None:
            now = self._window if self._index is ... else self._window[self._index]
            self._changed = not same_bits(self._values, now)
        return self._changed

    def old_values(self, layouts: list[Layout]) -> list[Old | None]:
        """What each held before the write: what it holds now, with these elements put back."""
        if self._index is ... and all(layout == self._layout for layout in layouts):
            return [self._values for _ in layouts]
        spans = [layout.span() for layout in (self._layout, *layouts)]
        start, end = min(first for first, _ in spans) // 16 * 16, max(last for _, last in spans)
        raw = Layout(torch.uint8, (end - start,), (1,), start).view(self._storage)
        if raw is not None and end - start <= COPIED:
            scratch = raw.clone().untyped_storage()
            window, *olds = (
                each._replace(offset=each.offset - start // each.dtype.itemsize).view(scratch)
                for each in (self._layout, *layouts)
            )
            with contextlib.suppress(RuntimeError):  # an expanded tensor can be filled, not set
                window[self._index] = self._values  # type: ignore[index]
                return list(olds)
        return [LOST if layout.overlaps(self._layout) else None for layout in layouts]
