"""The block saves its input, and += then writes into it. Torch's message names the writer."""

import torch
from torch import nn

REWRITE = True


def train(bug):
    torch.manual_seed(0)
    stem, block = nn.Linear(4, 4), nn.Linear(4, 4)
    x = stem(torch.randn(5, 4))
    if bug:
        x += block(x)  # <- saved # <- written
    else:
        x = x + block(x)
    x.square().sum().backward()
    return [stem.weight.grad, block.weight.grad]


def broken():
    return train(True)


def fixed():
    return train(False)
