"""Scenarios for notebook 8."""

from typing import Any

import torch
from torch import nn

from ...tracing.observer import Observer
from ..content import model
from ..data import bursts
from .common import (
    Results,
    backward_from,
    in_place_error,
    leaf,
    on_both_gpus,
    on_gpus,
    require,
    scenario,
    tensor_from,
)


def _still_learns(net: nn.Module, norms: int) -> None:
    learning = [each for each in net.modules() if hasattr(each, "running_var") and each.training]
    text = "Without BatchNorm, or with `eval()`, the error goes, but that trains another model."
    require(len(learning) == norms, text)


@scenario
def repair_crnn(function: Any) -> Results:
    with on_both_gpus(legacy_broadcast=True):
        net = model("replicas")["CRNN"](widths=(2, 2), hidden=4)
        function(net, *bursts(4))
        _still_learns(net, 5)
        return {"gradient": net}


@scenario
def move_model(function: Any) -> Results:
    with on_gpus(2, legacy_broadcast=True):
        layers = nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.BatchNorm1d(4)
        net = function(nn.Sequential(*layers).double())
        require(isinstance(net, nn.Module), "It should return the model.")
        _still_learns(net, 2)
        output = nn.DataParallel(net, device_ids=[0, 1])(torch.randn(12, 3))
        return backward_from(output, net) | {"value": dict(net.named_buffers())}


@scenario
def own_counters(function: Any) -> Results:
    x = leaf(6)
    pieces = function(x * 2, [2, 4])
    listed = isinstance(pieces, (list, tuple)) and len(pieces) == 2
    require(listed, "Return one piece for each size.")
    first, second = map(tensor_from, pieces)
    squares = first.square()
    second += 1
    return backward_from(torch.cat([squares, second]), x=x)


@scenario
def cause_false_alarm(function: Any) -> Results:
    x = leaf(4)
    h = x * 2
    before = h.detach().clone()
    with Observer().trace as trace:
        in_place_error(function(h))
    changed = any(each.values_changed for each in trace.conflicts)
    require(not changed, "That is a true alarm: the saved values did change.")
    require(not torch.equal(h, before), "The write should change at least one number of `h`.")
    return {}
