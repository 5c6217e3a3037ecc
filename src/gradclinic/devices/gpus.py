"""The object that `gpus()` returns."""

import contextlib
import sys
from typing import Any, ClassVar, Self

import torch

from .._torch.autograd import require_supported_torch
from .._torch.patching import installed, patched
from . import gradients
from .labels import Machine
from .mode import DeviceMode

_real_gpu_count = torch.cuda.device_count  # taken before any block can replace it


class Gpus:
    """Real or virtual GPUs for a `with` block. It can be entered again, and keeps its tensors."""

    _open: ClassVar[list["Gpus"]] = []  # the virtual blocks that have not ended

    def __init__(self, count: int, virtual: bool, legacy_broadcast: bool) -> None:
        self.virtual = virtual
        self._mode = DeviceMode(Machine(count, legacy_broadcast))
        self._blocks: list[contextlib.ExitStack] = []
        self._announced = False

    def __repr__(self) -> str:
        machine = self._mode.machine
        kind = "virtual" if self.virtual else "real"
        text = f"{machine.count} {kind} GPU{'s' * (machine.count > 1)}"
        if self.virtual:
            text += ", imitated on the CPU"
        return text + ", with the old broadcast re-created" * machine.legacy_broadcast

    def __enter__(self) -> Self:
        if self._open and self._open[0] is not self:
            raise RuntimeError(
                f"This block is inside another ({self._open[0]}). End that one first: torch can "
                "believe in only one set of GPUs at a time."
            )
        if not self._announced:
            self._announced = True
            in_notebook = type(sys.stdout).__module__.startswith("ipykernel")  # stderr is red there
            print(f"Using {self}.", file=sys.stdout if in_notebook else sys.stderr)
        with contextlib.ExitStack() as block:
            if self.virtual and not self._blocks:
                from . import comm, runtime

                mode, machine = self._mode, self._mode.machine
                machine.thread.device = 0
                self._open.append(self)
                block.callback(self._open.remove, self)
                stand_ins = comm.patches(machine) + gradients.patches(machine)
                stand_ins += runtime.patches(machine, lambda: mode.active)
                block.enter_context(patched(stand_ins))
                block.enter_context(installed(mode))
            self._blocks.append(block.pop_all())
        return self

    def __exit__(self, *error: Any) -> None:
        self._blocks.pop().close()


def gpus(n: int, *, virtual: bool | None = None, legacy_broadcast: bool = False) -> Gpus:
    """Run ordinary multi-GPU code on `n` GPUs: real ones if there are enough, else virtual ones.

    `virtual` forces either kind. `legacy_broadcast` re-creates the broadcast of torch 0.4, whose
    copies shared version counters; it needs virtual GPUs.
    """
    if type(n) is not int:
        raise TypeError(f"n is the number of GPUs, an integer, but got {n!r}.")
    if not 1 <= n <= 64:
        raise ValueError(f"n is the number of GPUs, from 1 to 64, but got {n}.")
    if virtual is None:
        virtual = legacy_broadcast or _real_gpu_count() < n
    elif not virtual and legacy_broadcast:
        raise ValueError("legacy_broadcast=True is a re-creation, so it needs virtual GPUs.")
    elif not virtual and _real_gpu_count() < n:
        raise RuntimeError(
            f"virtual=False asks for {n} real GPUs, and there are {_real_gpu_count()}."
        )
    require_supported_torch()
    return Gpus(n, bool(virtual), legacy_broadcast)


def kind_in_use() -> str:
    return repr(Gpus._open[0]) if Gpus._open else "Real GPUs"
