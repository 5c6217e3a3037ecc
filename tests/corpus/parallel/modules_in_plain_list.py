"""Layers are moved to the GPU by hand and kept in a Python list, which is not replicated."""

import torch
from torch import nn

EXPECT = r"(?s)replica 1 on device 1.*(same device|expected device|different GPUs)"
CULPRIT = r"(?s)(?=.*\blayers\b)(?=.*ModuleList)"


class Stack(nn.Module):
    def __init__(self, container):
        super().__init__()
        self.stem = nn.Linear(4, 3)
        self.layers = container([nn.Linear(3, 3).cuda() for _ in range(2)])

    def forward(self, x):
        x = self.stem(x)
        for layer in self.layers:
            x = layer(x.relu())
        return x


def run(container):
    torch.manual_seed(0)
    model = nn.DataParallel(Stack(container).cuda(), device_ids=[0, 1])
    return [model(torch.randn(6, 4).cuda())]


def broken():
    return run(list)


def fixed():
    return run(nn.ModuleList)
