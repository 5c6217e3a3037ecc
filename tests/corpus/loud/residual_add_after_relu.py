"""A residual branch ends in ReLU and the shortcut is added to it with +=."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.branch = nn.Sequential(nn.Conv2d(2, 2, 3, padding=1), nn.BatchNorm2d(2), nn.ReLU())

    def forward(self, x):
        y = self.branch(x)  # <- saved
        y += x  # <- written
        return y


class FixedBlock(Block):
    def forward(self, x):
        return self.branch(x) + x


def train(block):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 2, 1), block(), block())
    model(torch.randn(2, 1, 4, 4)).square().mean().backward()
    return [p.grad for p in model.parameters()]


def broken():
    return train(Block)


def fixed():
    return train(FixedBlock)
