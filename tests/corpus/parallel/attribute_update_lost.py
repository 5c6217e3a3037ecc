"""forward counts its calls in a Python attribute, which changes only on throwaway replicas."""

import torch
from torch import nn

EXPECT = None
CULPRIT = r"\bcalls\b"


class Counting(nn.Module):
    def __init__(self, as_buffer):
        super().__init__()
        self.linear = nn.Linear(4, 3)
        if as_buffer:
            self.register_buffer("calls", torch.zeros(()))
        else:
            self.calls = 0

    def forward(self, x):
        self.calls += 1
        return self.linear(x)


def run(as_buffer):
    torch.manual_seed(0)
    model = nn.DataParallel(Counting(as_buffer).cuda(), device_ids=[0, 1])
    for _ in range(3):
        model(torch.randn(6, 4).cuda())
    return [torch.tensor(float(model.module.calls))]


def broken():
    return run(as_buffer=False)


def fixed():
    return run(as_buffer=True)
