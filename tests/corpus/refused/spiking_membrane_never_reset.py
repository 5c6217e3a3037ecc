"""A neuron keeps its membrane potential on the module, and nobody resets it between samples."""

import torch
from torch import nn

EXPECT = r"backward through the graph a second time"


class Neuron(nn.Module):
    potential = 0.0

    def forward(self, current):
        self.potential = 0.9 * self.potential + current
        return torch.sigmoid(self.potential - 1)


def train(bug):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 2), Neuron())
    for sample in torch.randn(2, 4, 3):
        model.zero_grad()
        if not bug:
            model[1].potential = 0.0
        sum(model(frame) for frame in sample).sum().backward()
    return [p.grad for p in model.parameters()]


def broken():
    return train(True)


def fixed():
    return train(False)
