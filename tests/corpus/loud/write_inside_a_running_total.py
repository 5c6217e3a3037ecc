"""The line starts with +=, but the guilty write is the clamp_ on its right."""

import torch
from torch import nn


def train(bug):
    torch.manual_seed(0)
    layer, loss = nn.Linear(4, 3), torch.zeros(())
    y = layer(torch.randn(5, 4)).exp()  # <- saved
    if bug:
        loss += y.clamp_(0, 1).sum()  # <- written
    else:
        loss += y.clamp(0, 1).sum()
    loss.backward()
    return [p.grad for p in layer.parameters()]


def broken():
    return train(True)


def fixed():
    return train(False)
