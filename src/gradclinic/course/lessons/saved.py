"""Scenarios for notebooks 0 and 1."""

from typing import Any

import torch
from torch import Tensor, nn

from .common import (
    Results,
    backward_from,
    changes,
    leaf,
    leaves_untouched,
    require,
    scenario,
    tensor_from,
    tracked,
    within_budget,
)


@scenario
def first_fix(function: Any) -> Results:
    x = leaf(4)
    return backward_from(function(x), x=x)


@scenario
def own_copy(function: Any) -> Results:
    return {"result": tensor_from(leaves_untouched(function, torch.randn(2, 3)))}


@scenario
def write_through(function: Any) -> Results:
    table = torch.randn(2, 3)
    function(table)
    return {"caller's table": table}


@scenario
def save_less(function: Any) -> Results:
    a, b = leaf(1000), leaf(1000)
    result = function(a, b)
    return within_budget(100, result, a=a, b=b)


def saved_by(result: Any) -> tuple[Tensor, ...]:
    node: Any = tracked(result).grad_fn
    stashed = any(isinstance(value, Tensor) for value in vars(node).values())
    why = "Autograd neither checks nor frees an attribute of `ctx`"
    require(not stashed, f"{why}, so keep tensors with `ctx.save_for_backward`.")
    return tuple(node.saved_tensors)


@scenario
def lean_relu(function: Any) -> Results:
    x = leaf(4, 25)
    y = leaves_untouched(function.apply, x)
    kept = sum(tensor.nbytes for tensor in saved_by(y))
    require(kept <= x.numel(), f"It keeps {kept} bytes for {x.numel()} numbers. One each will do.")
    return backward_from(y, x=x)


@scenario
def sigmoid_function(function: Any) -> Results:
    x = leaf(4, 5)
    y = function.apply(x)
    kept = saved_by(y)
    results = backward_from(y, x=x)
    only_output = [each.data_ptr() for each in kept] == [y.data_ptr()]
    require(only_output, "The task is to save one tensor: the output itself, and not a copy.")
    return results


@scenario
def two_losses(function: Any) -> Results:
    layer = nn.Linear(3, 2)
    function(layer, torch.randn(4, 3), torch.randn(4, 2))
    return {"gradient": layer}


@scenario
def cached_scale(function: Any) -> Results:
    weights = nn.ParameterDict({"log_scale": torch.randn(3)})
    optimizer, batches = torch.optim.SGD(weights.parameters(), lr=0.1), torch.randn(3, 4, 3)
    return changes(weights, lambda: function(weights["log_scale"], optimizer, batches), 1)
