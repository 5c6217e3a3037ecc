"""A wrapper copies the buffers from a main copy before each forward, as distributed training
does, and BatchNorm runs twice before one backward."""

import torch
from torch import nn


def sync_buffers(model, main):
    for own, source in zip(model.buffers(), main.buffers()):
        own.copy_(source)  # <- written


def train(sync_every_forward):
    torch.manual_seed(0)
    model, main = (nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)) for _ in range(2))
    outputs = []
    for index, view in enumerate(torch.randn(2, 5, 4)):
        if index == 0 or sync_every_forward:
            sync_buffers(model, main)
        outputs.append(model(view))  # <- saved
    (outputs[0] - outputs[1]).square().mean().backward()
    return [p.grad for p in model.parameters()]


def broken():
    return train(sync_every_forward=True)


def fixed():
    return train(sync_every_forward=False)
