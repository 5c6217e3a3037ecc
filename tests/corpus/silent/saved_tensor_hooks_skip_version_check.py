"""Saved-tensor hooks that only count bytes turn the version check off, hiding a residual +=."""

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks


def train(in_place):
    torch.manual_seed(0)
    model, x, sizes = nn.Linear(3, 3), torch.randn(4, 3), []

    def count(tensor):
        sizes.append(tensor.nbytes)
        return tensor.detach()

    with saved_tensors_hooks(count, lambda tensor: tensor):
        hidden = torch.tanh(model(x))  # <- saved
        if in_place:
            hidden += x  # <- written
        else:
            hidden = hidden + x
        loss = hidden.square().mean()
    loss.backward()
    return [p.grad for p in model.parameters()]


def broken():
    return train(in_place=True)


def fixed():
    return train(in_place=False)
