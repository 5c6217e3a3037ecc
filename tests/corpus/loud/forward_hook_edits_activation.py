"""A forward hook silences one unit by assigning into the output of a Tanh layer."""

import torch
from torch import nn


def ablate(module, inputs, output):
    output[:, 2] = 0.0  # <- written


def ablate_fixed(module, inputs, output):
    return output.index_fill(1, torch.tensor([2]), 0.0)


def train(hook):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2))
    model[1].register_forward_hook(hook)
    logits = model(torch.randn(4, 3))  # <- saved
    logits.logsumexp(dim=1).mean().backward()
    return [p.grad for p in model.parameters()]


def broken():
    return train(ablate)


def fixed():
    return train(ablate_fixed)
