"""Scenarios for notebook 6."""

import contextlib
import threading
import time
import traceback
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import gather, replicate, scatter

from ..content import model
from ..data import marked_patches
from .common import (
    Results,
    backward_from,
    on_gpus,
    require,
    scenario,
    tensor_from,
)


@scenario
def repair_patches(function: Any) -> Results:
    with on_gpus(2):
        net = model("inputs")["ThreePatches"]().cuda()
        loss = tensor_from(function(net, *marked_patches(6)))
        require(all(each.is_cuda for each in net.parameters()), "Keep the model on the GPU.")
        return backward_from(loss, net)


class _Pair(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.Bilinear(3, 2, 4)
        self.threads: set[threading.Thread] = set()
        self.devices: set[int] = set()
        self.fails = False
        self.together = threading.Barrier(1)

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        self.threads.add(threading.current_thread())
        self.devices.add(a.device.index)
        with contextlib.suppress(threading.BrokenBarrierError):
            self.together.wait(timeout=2)
        if a.device.index == 0:
            time.sleep(0.03)  # so that the first replica finishes last
        elif self.fails:
            raise KeyError("on purpose")
        return self.layer(a, b)


@scenario
def by_hand(function: Any) -> Results:
    with on_gpus(2):
        pair = _Pair().cuda()
        results = backward_from(function(pair, torch.randn(5, 3), torch.randn(5, 2)), pair)
        require(pair.devices == {0, 1}, "It runs, but not on both GPUs.")
        return results


@scenario
def load_wrapped(function: Any) -> Results:
    def build() -> nn.Module:
        return nn.ModuleDict({"head": nn.Linear(2, 2), "module": nn.Linear(2, 2)})

    fresh = build()
    function(fresh, {f"module.{key}": value for key, value in build().state_dict().items()})
    return {"loaded value": fresh.state_dict()}


class _WithLoss(nn.Linear):
    def forward(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        loss = nn.functional.cross_entropy(super().forward(x), y)
        return loss.view(1), torch.tensor([len(x)], device=x.device)


@scenario
def batch_loss(function: Any) -> Results:
    with on_gpus(4):
        net = nn.DataParallel(_WithLoss(3, 4).cuda(), device_ids=[0, 1, 2, 3])
        return backward_from(function(*net(torch.randn(10, 3), torch.randint(4, (10,)))), net)


@scenario
def threaded_apply(function: Any) -> Results:
    with on_gpus(2):
        pair = _Pair().cuda()
        pair.together = threading.Barrier(2)
        shards = scatter((torch.randn(5, 3), torch.randn(5, 2)), [0, 1])

        def run(replicas: Any) -> Any:
            outputs = function(replicas, shards)
            listed = isinstance(outputs, (list, tuple)) and len(outputs) == 2
            require(listed, "It should return a list with one output for each replica.")
            return outputs

        replicas = replicate(pair, [0, 1])
        results = backward_from(gather(list(map(tensor_from, run(replicas))), 0), pair)
        own = pair.threads - {threading.current_thread()}
        require(len(own) == 2, "Each replica should run in a thread of its own.")
        require(not pair.together.broken, "The replicas run one after another, and not together.")
        with torch.no_grad():
            recorded = any(output.requires_grad for output in run(replicas))
        require(not recorded, "Under `no_grad`, the replicas still record a graph.")
        pair.fails, told = True, ""
        try:
            function(replicate(pair, [0, 1]), shards)
        except Exception as error:
            told = "".join(traceback.format_exception(error, limit=0))
        require("on purpose" in told, "A replica raised an error, and the caller did not get it.")
        return results
