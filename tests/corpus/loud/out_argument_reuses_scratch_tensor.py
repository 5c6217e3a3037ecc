"""Per-sample weights are computed into one scratch tensor with out=, once for each head."""

import torch
from torch import nn


def train(reuse):
    torch.manual_seed(0)
    heads = nn.ModuleList(nn.Linear(4, 1) for _ in range(2))
    x, target = torch.randn(5, 4), torch.randn(5, 1)
    scratch = torch.empty(5, 1) if reuse else None
    loss = 0
    for head in heads:
        error = (head(x) - target).square()
        weight = torch.sigmoid(error.detach(), out=scratch)  # <- written
        loss = loss + (weight * error).mean()  # <- saved
    loss.backward()
    return [p.grad for p in heads.parameters()]


def broken():
    return train(reuse=True)


def fixed():
    return train(reuse=False)
