"""Scenarios for notebook 2."""

import re
from typing import Any

import torch
from torch import nn

from .common import (
    Calls,
    Results,
    Wrong,
    backward_from,
    changes,
    in_place_error,
    leaf,
    require,
    scenario,
    within_budget,
)


@scenario
def cause_error(function: Any) -> Results:
    in_place_error(function(leaf(3)))
    return {}


@scenario
def reorder_write(function: Any) -> Results:
    layer, memory = nn.Linear(3, 2), torch.randn(4, 2)
    function(layer, torch.randn(4, 3), memory)
    return {"gradient": layer, "new `memory`": memory}


@scenario
def repair_gate(function: Any) -> Results:
    a, b = leaf(3, 4), leaf(3, 4)
    return backward_from(function(a, b), a=a, b=b)


@scenario
def keep_safe_writes(function: Any) -> Results:
    q, k, v = leaf(5, 4), leaf(5, 4), leaf(5, 3)
    future, keep = torch.ones(5, 5).triu(1).bool(), (torch.rand(5, 5) < 0.7).float()
    with Calls() as calls:
        result = function(q, k, v, future, keep)
    results = backward_from(result, q=q, k=k, v=v)
    for name, line in (("div_", "/="), ("masked_fill_", "masked_fill_"), ("add_", "+=")):
        require(
            calls.writes[name], f"It works, but the `{line}` was safe. Leave that one in place."
        )
    return results


@scenario
def residual_block(function: Any) -> Results:
    blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2))
    net = nn.ModuleDict({"embed": nn.Linear(3, 4), "blocks": blocks})
    return backward_from(function(net["embed"], blocks, torch.randn(5, 3)), net)


@scenario
def relu_flag(function: Any) -> Results:
    net = nn.ModuleDict({name: nn.Linear(4, 4) for name in ("first", "shortcut", "main")})
    return backward_from(function(*net.values(), torch.randn(5, 4)), net)


@scenario
def cause_versions(function: Any) -> Results:
    error = in_place_error(function(leaf(3)))
    if not re.search(r"output 0 of Mul\w*, is at version 3; expected version 1\b", str(error)):
        raise Wrong("That is the in-place error, but its name or its versions differ.") from error
    return {}


@scenario
def scale_budget(function: Any) -> Results:
    net = nn.Sequential(nn.Linear(4, 250), nn.Linear(250, 1, bias=False))
    return within_budget(11_000, function(*net, torch.randn(10, 4)), net)


@scenario
def leaf_update(function: Any) -> Results:
    layer = nn.Linear(3, 2, bias=False)

    def train() -> None:
        layer.zero_grad()
        layer(torch.randn(4, 3)).square().sum().backward()
        version = layer.weight._version
        function(layer.weight)
        require(layer.weight.requires_grad, "The weight no longer requires a gradient.")
        versions.append(layer.weight._version - version)

    versions: list[int] = []
    results = changes(layer, train)
    hidden = not any(versions) and results["change"]["weight"].any()
    require(not hidden, "It works, but the write moves no counter, so autograd cannot check it.")
    return results


@scenario
def chunk_write(function: Any) -> Results:
    layer = nn.Linear(3, 4)
    return backward_from(function(layer, 4 * torch.randn(5, 3)), layer)
