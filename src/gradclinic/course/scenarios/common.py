"""What the scenarios share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Results = dict[str, Any]
Scenario = Callable[[Any], Results]
SCENARIOS: dict[str, Scenario] = {}


class Wrong(Exception):
    """The message is for the learner."""


def scenario(function: Scenario) -> Scenario:
    SCENARIOS[function.__name__.replace("_", "-")] = function
    return function


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Wrong(otherwise)


def leaf(*shape: int) -> Tensor:
    return torch.randn(shape, requires_grad=True)


def tensor_from(result: Any) -> Tensor:
    require(isinstance(result, Tensor), f"It should return a tensor, not {type(result).__name__}.")
    return result


def backward_from(result: Any, *leaves: Tensor) -> Results:
    """Backward with random weights, so that no mistake can cancel out in a plain sum."""
    result = tensor_from(result)
    require(result.requires_grad, "The result has no graph, so no gradient reaches the inputs.")
    values = result.detach().clone()
    (result * torch.randn(result.shape).to(result.device)).sum().backward()
    return {"values": values, "gradients": [each.grad for each in leaves]}


def leaves_untouched(function: Callable[[Tensor], Any], given: Tensor) -> Any:
    before = given.detach().clone()
    result = function(given)
    require(torch.equal(given, before), "It overwrites its input, which belongs to the caller.")
    return result
