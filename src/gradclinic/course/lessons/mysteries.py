"""Scenarios for notebook 10."""

from typing import Any

import torch
from torch import Tensor, nn

from .common import (
    Results,
    backward_from,
    changes,
    leaf,
    on_both_gpus,
    require,
    scenario,
    tensor_from,
)


@scenario
def mystery_1(function: Any) -> Results:
    conv = nn.Conv2d(1, 2, 3)
    return backward_from(function(conv, torch.randn(3, 1, 5, 5)), conv)


@scenario
def mystery_2(function: Any) -> Results:
    scores = leaf(3, 5)
    return backward_from(function(scores), scores=scores)


@scenario
def mystery_3(function: Any) -> Results:
    cell = nn.GRUCell(3, 4)
    optimizer = torch.optim.SGD(cell.parameters(), lr=0.5)
    return changes(cell, lambda: function(cell, optimizer, torch.randn(3, 2, 3)), 1)


@scenario
def mystery_4(function: Any) -> Results:
    policy = nn.Linear(4, 2)
    return backward_from(function(policy, torch.randn(5, 4).numpy()), policy)


@scenario
def mystery_5(function: Any) -> Results:
    layer, calls = nn.Linear(4, 4), []
    result = function(layer, torch.randn(3, 4))
    layer.register_forward_pre_hook(lambda *_: calls.append(True))
    results = backward_from(result, layer)
    require(len(calls) >= 3, "It works, but not every round is recomputed. Keep the checkpoint.")
    return results


@scenario
def mystery_6(function: Any) -> Results:
    with on_both_gpus():
        layer, weights = nn.Linear(4, 2).cuda(), torch.rand(2) + torch.arange(2)
        return backward_from(function(layer, torch.randn(6, 4).cuda(), weights.cuda()), layer)


def _several(result: Any, *kinds: type) -> Any:
    fits = isinstance(result, (list, tuple)) and len(result) == len(kinds)
    require(fits and all(map(isinstance, result, kinds)), "Keep what the last line returns.")
    return result


@scenario
def gan_loop(function: Any) -> Results:
    networks = _several(function(torch.randn(3, 8, 2)), nn.Module, nn.Module, nn.Module)
    names = "generator", "discriminator", "average"
    return {f"{name}'s final value": net.state_dict() for name, net in zip(names, networks)}


@scenario
def grad_cam(function: Any) -> Results:
    return {"heat map": tensor_from(function(torch.randn(4, 1, 12, 12)))}


@scenario
def parallel_transformer(function: Any) -> Results:
    with on_both_gpus():
        loss, net = _several(function(torch.randint(1, 12, (7, 4))), Tensor, nn.Module)
        return {"loss": loss, "gradient": net}
