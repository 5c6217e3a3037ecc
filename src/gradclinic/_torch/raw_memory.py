"""Reads memory that its owner may have unmapped, such as a closed `SharedMemory`'s."""

import ctypes
import os
import threading
import weakref
from typing import Any

from torch import UntypedStorage

WINDOW = 4096  # bytes: any pipe holds this many
AT_ONCE = 2**16  # bytes: most pipes do
_thread = threading.local()


class _Pipe:
    def __init__(self) -> None:
        self.process, (self.outlet, self.inlet) = os.getpid(), os.pipe()
        os.set_blocking(self.inlet, False)
        for end in (self.outlet, self.inlet):
            weakref.finalize(self, os.close, end).atexit = False


def window(address: int, length: int) -> Any:
    """Making it reads nothing."""
    return (ctypes.c_char * length).from_address(address)


def read(windows: list[Any]) -> list[bytes | None]:
    """The bytes in each, or None where they are gone.

    The system copies them, since it answers a bad address with an error and not with a crash. On
    Windows, ctypes does the same.
    """
    if os.name == "nt":
        return [_through_ctypes(ctypes.addressof(each), len(each)) for each in windows]
    contents = (_through_a_pipe([each]) for each in windows)
    return [
        content if len(content) == len(each) else None for content, each in zip(contents, windows)
    ]


def still_hold(windows: list[Any], joined: bytes) -> bool:
    """A quick look at all of them together. If it says no, only `read` can tell."""
    return os.name != "nt" and len(joined) <= AT_ONCE and _through_a_pipe(windows) == joined


def _through_a_pipe(windows: list[Any]) -> bytes:
    """As much as is there, and fits."""
    pipe = getattr(_thread, "pipe", None)
    if pipe is None or pipe.process != os.getpid():  # a forked child must not share its parent's
        pipe = _Pipe()
    _thread.pipe = None  # until it is empty again: an interrupt may leave bytes in it
    try:
        count = os.writev(pipe.inlet, windows)
    except OSError:
        count = 0
    content = os.read(pipe.outlet, count) if count else b""
    _thread.pipe = pipe
    return content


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
    return None not in read([window(start + span[0], 1), window(start + span[1] - 1, 1)])
