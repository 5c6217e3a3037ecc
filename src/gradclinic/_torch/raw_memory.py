"""Reads memory that its owner may have unmapped, such as a closed `SharedMemory`'s."""

import ctypes
import os

from torch import UntypedStorage

WINDOW = 4096  # bytes: any pipe holds this many


def read(windows: list[tuple[int, int]]) -> list[bytes | None]:
    """The bytes at each address and length, or None where they are gone.

    The system copies them, since it answers a bad address with an error and not with a crash. On
    Windows, ctypes does the same.
    """
    if os.name == "nt":
        return [_through_ctypes(*window) for window in windows]
    outlet, inlet = os.pipe()
    try:
        return [_through_a_pipe(*window, inlet, outlet) for window in windows]
    finally:
        os.close(inlet)
        os.close(outlet)


def _through_a_pipe(address: int, length: int, inlet: int, outlet: int) -> bytes | None:
    try:
        count = os.write(inlet, (ctypes.c_char * length).from_address(address))
    except OSError:
        return None
    content = os.read(outlet, count) if count else b""
    return content if count == length else None


def _through_ctypes(address: int, length: int) -> bytes | None:
    try:
        return ctypes.string_at(address, length)
    except OSError:
        return None


def is_mapped(storage: UntypedStorage, span: tuple[int, int]) -> bool:
    """Whether the first and the last byte of `span` are there. Torch's own memory always is."""
    if storage.resizable() or storage.device.type != "cpu" or span[0] == span[1]:
        return True
    start = storage.data_ptr()
    return None not in read([(start + span[0], 1), (start + span[1] - 1, 1)])
