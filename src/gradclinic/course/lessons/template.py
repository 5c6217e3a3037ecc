"""Scenarios for notebook 7."""

from typing import Any

import torch

from .common import (
    Results,
    across_devices,
    scenario,
)


@scenario
def repair_atlas(kind: Any) -> Results:
    template, points = torch.randn(12, 3).double(), torch.randn(12, 3, 5).double()
    return across_devices(lambda: kind(template).double(), points, torch.randint(12, (12, 5)))


@scenario
def move_template(kind: Any) -> Results:
    template = torch.randn(6, 3)
    return across_devices(lambda: kind(template), torch.randn(8, 4))


@scenario
def left_behind(kind: Any) -> Results:
    return across_devices(kind, torch.randn(8, 4))
