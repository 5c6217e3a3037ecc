"""Reads memory that its owner may have unmapped, such as a closed `SharedMemory`'s."""

import ctypes
import os
import threading
import weakref

from torch import UntypedStorage

WINDOW = 4096  # bytes: any pipe holds this many
_thread = threading.local()


class _Pipe:
    def __init__(self) -> None:
        self.process, (self.outlet, self.inlet) = os.getpid(), os.pipe()
        for end in (self.outlet, self.inlet):
            weakref.finalize(self, os.close, end).atexit = False


def read(windows: list[tuple[int, int]]) -> list[bytes | None]:
    """The bytes at each address and length, or None where they are gone.

    The system copies them, since it answers a bad address with an error and not with a crash. On
    Windows, ctypes does the same.
    """
    if os.name == "nt":
        return [_through_ctypes(*window) for window in windows]
    pipe = getattr(_thread, "pipe", None)
    if pipe is None or pipe.process != os.getpid():  # a forked child must not share its parent's
        pipe = _thread.pipe = _Pipe()
    try:
        return [_through_a_pipe(*window, pipe.inlet, pipe.outlet) for window in windows]
    except BaseException:
        _thread.pipe = None  # an interrupt may have left bytes in it
        raise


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
