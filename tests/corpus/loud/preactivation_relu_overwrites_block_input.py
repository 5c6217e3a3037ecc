"""A block opens with ReLU(inplace=True) on an input that its projection shortcut already used."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, inplace):
        super().__init__()
        self.project = nn.Conv2d(3, 4, 1)
        self.act = nn.ReLU(inplace=inplace)
        self.conv = nn.Conv2d(3, 4, 3, padding=1)

    def forward(self, x):
        shortcut = self.project(x)  # <- saved
        y = self.act(x)  # <- written
        return self.conv(y) + shortcut


def train(inplace):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 3, 1), Block(inplace))
    model(torch.randn(2, 1, 4, 4)).square().mean().backward()
    return [p.grad for p in model.parameters()]


def broken():
    return train(inplace=True)


def fixed():
    return train(inplace=False)
