"""Scenarios for notebooks 06 to 09. They use virtual GPUs on every machine."""

import threading
import time
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import gather, replicate, scatter

from ...devices.gpus import gpus
from .common import Results, backward_from, leaf, require, scenario, tensor_from


class _Pair(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.Bilinear(3, 2, 4)
        self.threads: set[threading.Thread] = set()
        self.fails = False

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        self.threads.add(threading.current_thread())
        if a.device.index == 0:
            time.sleep(0.03)  # so that the first replica finishes last
        elif self.fails:
            raise KeyError("on purpose")
        return self.layer(a, b)


@scenario
def threaded_apply(function: Any) -> Results:
    with gpus(2, virtual=True):
        model = _Pair().cuda()
        shards = scatter((torch.randn(5, 3), torch.randn(5, 2)), [0, 1])

        def run(replicas: Any) -> Any:
            outputs = function(replicas, shards)
            listed = isinstance(outputs, (list, tuple)) and len(outputs) == 2
            require(listed, "It should return a list with one output for each replica.")
            return outputs

        replicas = replicate(model, [0, 1])
        gathered = gather(list(map(tensor_from, run(replicas))), 0)
        results = backward_from(gathered, *model.parameters())
        own = model.threads - {threading.current_thread()}
        require(len(own) == 2, "Each replica should run in a thread of its own.")
        with torch.no_grad():
            recorded = any(output.requires_grad for output in run(replicas))
        require(not recorded, "Under `no_grad`, the replicas still record a graph.")
        model.fails, raised = True, False
        try:
            function(replicate(model, [0, 1]), shards)
        except KeyError as error:
            raised = error.args == ("on purpose",)
        require(raised, "A replica raised an error, and the caller did not get it.")
        return results


class _WithLoss(nn.Linear):
    def forward(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        loss = nn.functional.cross_entropy(super().forward(x), y)
        return loss.view(1), torch.tensor([len(x)], device=x.device)


@scenario
def batch_loss(function: Any) -> Results:
    with gpus(4, virtual=True):
        model = nn.DataParallel(_WithLoss(3, 4).cuda(), device_ids=[0, 1, 2, 3])
        loss = function(*model(torch.randn(10, 3), torch.randint(4, (10,))))
        return backward_from(loss, *model.parameters())


def _across_devices(build: Any, parameters: int, *shape: int) -> Results:
    results = {}
    for count in (2, 4):
        with gpus(count, virtual=True):
            model = build().cuda()
            found = len(list(model.parameters()))
            require(found == parameters, f"It has {found} parameter tensors; {parameters} belong.")
            output = nn.DataParallel(model, device_ids=list(range(count)))(torch.randn(shape))
            for what, value in backward_from(output, *model.parameters()).items():
                results[f"{what} on {count} GPUs"] = value
    return results


@scenario
def move_template(kind: Any) -> Results:
    return _across_devices(lambda: kind(torch.randn(6, 3)), 2, 8, 4)


@scenario
def left_behind(kind: Any) -> Results:
    return _across_devices(kind, 6, 8, 4)


@scenario
def move_model(function: Any) -> Results:
    with gpus(2, legacy_broadcast=True):
        layers = nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.BatchNorm1d(4)
        model = function(nn.Sequential(*layers).double())
        require(isinstance(model, nn.Module), "It should return the model.")
        require(model.training, "`eval()` hides the error, and stops BatchNorm from learning.")
        output = nn.DataParallel(model, device_ids=[0, 1])(torch.randn(12, 3))
        return backward_from(output, *model.parameters()) | {"statistics": list(model.buffers())}


@scenario
def own_counters(function: Any) -> Results:
    x = leaf(6)
    pieces = function(x * 2, [2, 4])
    require(
        isinstance(pieces, (list, tuple)) and len(pieces) == 2, "Return one piece for each size."
    )
    first, second = map(tensor_from, pieces)
    squares = first.square()
    second += 1
    return backward_from(torch.cat([squares, second]), x)


class _Synced(nn.Sequential):
    """Writes its buffers before each forward pass, as DistributedDataParallel did up to 2.11."""

    def forward(self, x: Tensor) -> Tensor:
        require(self.training and self[1].training, "Keep the model in training mode.")
        for buffer in self.buffers():
            buffer.copy_(buffer.clone())
        return super().forward(x)


@scenario
def two_views(function: Any) -> Results:
    model = _Synced(nn.Linear(4, 3), nn.BatchNorm1d(3))
    return backward_from(function(model, torch.randn(5, 4), torch.randn(5, 4)), *model.parameters())


@scenario
def rank_loss(function: Any) -> Results:
    weight, x = leaf(4), torch.randn(10, 4)
    shards = x.split([5, 3, 2])
    losses = [tensor_from(function((shard @ weight).square(), len(x), 3)) for shard in shards]
    return backward_from(sum(losses) / len(losses), weight)
