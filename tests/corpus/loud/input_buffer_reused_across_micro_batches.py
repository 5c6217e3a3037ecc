"""Micro-batches are copied into one staging tensor while their losses wait for one backward."""

import torch
from torch import nn


def setup():
    torch.manual_seed(0)
    return nn.Linear(4, 2), torch.randn(3, 2, 4), torch.empty(2, 4)


def broken():
    model, batches, staging = setup()
    total = 0
    for batch in batches:
        staging.copy_(batch)  # <- written
        total += model(staging).square().mean() / len(batches)  # <- saved
    total.backward()
    return [p.grad for p in model.parameters()]


def fixed():
    model, batches, staging = setup()
    for batch in batches:
        staging.copy_(batch)
        (model(staging).square().mean() / len(batches)).backward()
    return [p.grad for p in model.parameters()]
