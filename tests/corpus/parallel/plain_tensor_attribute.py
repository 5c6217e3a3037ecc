"""A constant is kept as a plain CUDA attribute, so every replica gets the copy on cuda:0."""

import torch
from torch import nn

EXPECT = r"(?s)replica 1 on device 1.*(same device|expected device|different GPUs)"
CULPRIT = r"(?s)(?=.*\bmask\b)(?=.*register_buffer)"


class Masked(nn.Module):
    def __init__(self, as_buffer):
        super().__init__()
        self.linear = nn.Linear(4, 3)
        mask = torch.tensor([1.0, 0.0, 1.0]).cuda()
        if as_buffer:
            self.register_buffer("mask", mask)
        else:
            self.mask = mask

    def forward(self, x):
        return self.linear(x) * self.mask


def run(as_buffer):
    torch.manual_seed(0)
    model = nn.DataParallel(Masked(as_buffer).cuda(), device_ids=[0, 1])
    return [model(torch.randn(6, 4).cuda())]


def broken():
    return run(as_buffer=False)


def fixed():
    return run(as_buffer=True)
