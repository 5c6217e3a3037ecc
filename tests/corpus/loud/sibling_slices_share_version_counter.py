"""Box centres are shifted in place after the box sizes were saved. The two slices do not
overlap, but they share one version counter."""

import torch
from torch import nn


def setup():
    torch.manual_seed(0)
    head = nn.Linear(5, 4)
    return head, head(torch.randn(3, 5)), torch.rand(3, 2)


def broken():
    head, boxes, grid = setup()
    centres, sizes = boxes[:, :2], boxes[:, 2:]
    area = sizes.prod(dim=1)  # <- saved
    centres += grid  # <- written
    (area.mean() + centres.square().mean()).backward()
    return [p.grad for p in head.parameters()]


def fixed():
    head, boxes, grid = setup()
    centres, sizes = boxes[:, :2] + grid, boxes[:, 2:]
    area = sizes.prod(dim=1)
    (area.mean() + centres.square().mean()).backward()
    return [p.grad for p in head.parameters()]
