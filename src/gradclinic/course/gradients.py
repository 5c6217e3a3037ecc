"""Compares two sets of gradients."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .._torch.tensors import quiet

TOLERANCE = 1e-4  # a relative error below this is rounding


def as_tensors(gradients: Any) -> list[Tensor | None]:
    """Plain CPU copies of a tensor, of a list or dict of them, or of a module's gradients."""
    if isinstance(gradients, nn.Module):
        gradients = [parameter.grad for parameter in gradients.parameters()]
    elif isinstance(gradients, dict):
        gradients = gradients.values()
    elif isinstance(gradients, Tensor) or not isinstance(gradients, Iterable):
        gradients = [gradients]
    copies: list[Tensor | None] = []
    for each in gradients:
        if each is not None and not isinstance(each, Tensor):
            raise TypeError(f"Expected tensors or a module, but got {type(each).__name__}.")
        with quiet():
            copies.append(None if each is None else each.detach().to_dense().cpu().clone())
    return copies


def gradient_error(got: Any, expected: Any) -> float:
    """The length of the difference over the length of `expected`: 0.34 is 34% off.

    Each is a tensor, a list or dict of tensors, or a module. A missing gradient counts as zero.
    """
    ours, theirs = as_tensors(got), as_tensors(expected)
    if len(ours) != len(theirs):
        raise ValueError(f"Cannot compare {len(ours)} tensors with {len(theirs)}.")
    difference = length = 0.0
    with quiet():
        for first, second in zip(ours, theirs):
            if first is not None and second is not None and first.shape != second.shape:
                raise ValueError(f"Expected shape {tuple(second.shape)}, got {tuple(first.shape)}.")
            wide = [torch.zeros(()) if t is None else t.to(torch.cdouble) for t in (first, second)]
            difference += float((wide[0] - wide[1]).abs().square().sum())
            length += float(wide[1].abs().square().sum())
    if math.isnan(difference) or (difference and not length):
        return math.inf
    return math.sqrt(difference / length) if difference else 0.0


def percent(error: float) -> str:
    return "far" if math.isinf(error) else f"{100 * error:.{0 if error >= 0.1 else 2}f}%"
