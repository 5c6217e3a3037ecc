"""A detection head decodes centres and sizes into slices of its sigmoid, and is then adapted."""

import torch
from torch import nn


def train(bug):
    torch.manual_seed(0)
    head = nn.Linear(3, 5)
    boxes = head(torch.randn(4, 3)).sigmoid()
    if bug:
        boxes[:, :2] = boxes[:, :2] * 2 - 0.5
        boxes[:, 2:4] = boxes[:, 2:4].square() * 4  # <- saved # <- written
    else:
        boxes = torch.cat([boxes[:, :2] * 2 - 0.5, boxes[:, 2:4].square() * 4, boxes[:, 4:]], 1)
    boxes.square().mean().backward()
    return [p.grad for p in head.parameters()]


def broken():
    return train(True)


def fixed():
    return train(False)
