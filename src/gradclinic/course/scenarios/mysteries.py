"""Scenarios for notebook 10."""

from typing import Any

import torch
from torch import nn

from ...devices.gpus import gpus
from .common import Results, backward_from, leaf, scenario


@scenario
def mystery_1(function: Any) -> Results:
    conv = nn.Conv2d(1, 2, 3)
    return backward_from(function(conv, torch.randn(3, 1, 5, 5)), *conv.parameters())


@scenario
def mystery_2(function: Any) -> Results:
    scores = leaf(3, 5)
    return backward_from(function(scores), scores)


@scenario
def mystery_3(function: Any) -> Results:
    cell = nn.GRUCell(3, 4)
    before = [parameter.detach().clone() for parameter in cell.parameters()]
    function(cell, torch.optim.SGD(cell.parameters(), lr=0.5), torch.randn(3, 2, 3))
    return {"weight changes": [new - old for new, old in zip(cell.parameters(), before)]}


@scenario
def mystery_4(function: Any) -> Results:
    policy = nn.Linear(4, 2)
    return backward_from(function(policy, torch.randn(5, 4).numpy()), *policy.parameters())


@scenario
def mystery_5(function: Any) -> Results:
    layer = nn.Linear(4, 4)
    return backward_from(function(layer, torch.randn(3, 4)), *layer.parameters())


@scenario
def mystery_6(function: Any) -> Results:
    with gpus(2, virtual=True):
        layer = nn.Linear(4, 2).cuda()
        output = function(
            layer, torch.randn(6, 4).cuda(), torch.rand(2).cuda() + torch.arange(2).cuda()
        )
        return backward_from(output, *layer.parameters())
