"""Looking at memory that may change, or vanish, behind torch's back."""

import ctypes
import mmap
import os
import sys

import numpy as np
import pytest
import torch

from gradclinic import trace
from gradclinic._torch import raw_memory


@pytest.mark.skipif(os.name == "nt", reason="Windows has no quick look")
def test_a_quick_look_sees_a_change_and_survives_a_closed_mapping():
    mappings = [mmap.mmap(-1, mmap.PAGESIZE) for _ in range(2)]
    addresses = [ctypes.addressof(ctypes.c_char.from_buffer(each)) for each in mappings]
    windows = [raw_memory.window(address, 4) for address in addresses]
    assert raw_memory.still_hold(windows, bytes(8))
    mappings[1][0] = 1
    assert not raw_memory.still_hold(windows, bytes(8))
    mappings[1].close()
    assert not raw_memory.still_hold(windows, bytes(8))
    assert raw_memory.read(windows) == [bytes(4), None]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(sys.gettrace() is not None, reason="a debugger has the hook for lines")
@pytest.mark.parametrize("size", [4, 2**10, 2**16])
@pytest.mark.parametrize("victim", [0, 19])
def test_the_line_is_named_however_much_is_watched(size, victim):
    arrays = [np.ones(size, "f") for _ in range(20)]
    weight = torch.ones(size, requires_grad=True)
    with trace() as watched:
        loss = sum((weight * torch.from_numpy(each)).sum() for each in arrays)
        arrays[victim] *= 2
        loss.backward()
    (conflict,) = watched.conflicts
    assert conflict.written.source == "arrays[victim] *= 2"
