"""Dropout(inplace=True) follows ReLU inside one Sequential, so no user line shows the write."""

import torch
import torch.nn.functional as F
from torch import nn


def train(inplace):
    torch.manual_seed(0)
    head = nn.Sequential(
        nn.Linear(5, 8),
        nn.ReLU(inplace=True),
        nn.Dropout(0.3, inplace=inplace),
        nn.Linear(8, 3),
    )
    logits = head(torch.randn(4, 5))  # <- saved # <- written
    F.cross_entropy(logits, torch.tensor([0, 2, 1, 1])).backward()
    return [p.grad for p in head.parameters()]


def broken():
    return train(inplace=True)


def fixed():
    return train(inplace=False)
