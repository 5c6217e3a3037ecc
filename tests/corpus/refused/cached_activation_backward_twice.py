"""Inputs pass through a trainable adapter once, outside the loop that calls backward each step."""

import torch
from torch import nn

EXPECT = r"Trying to backward through the graph a second time"


def setup():
    torch.manual_seed(0)
    return nn.Linear(3, 4), nn.Linear(4, 1), torch.randn(5, 3)


def broken():
    adapter, head, x = setup()
    features = adapter(x).tanh()
    for target in (0.0, 1.0):
        (head(features) - target).square().mean().backward()
    return [adapter.weight.grad, head.weight.grad]


def fixed():
    adapter, head, x = setup()
    for target in (0.0, 1.0):
        features = adapter(x).tanh()
        (head(features) - target).square().mean().backward()
    return [adapter.weight.grad, head.weight.grad]
