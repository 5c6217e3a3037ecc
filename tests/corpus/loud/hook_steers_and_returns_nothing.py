"""A forward hook adds to the output in place and returns nothing, so rebinding loses that."""

import torch
from torch import nn


def steer(module, args, out):
    out += 0.5  # <- written


def train(bug):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
    model[1].register_forward_hook(steer if bug else lambda module, args, out: out + 0.5)
    model(torch.randn(3, 4)).square().sum().backward()  # <- saved
    return [p.grad for p in model.parameters()]


def broken():
    return train(True)


def fixed():
    return train(False)
