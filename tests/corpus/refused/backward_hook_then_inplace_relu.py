"""A saliency tool hooks a convolution, and the model's next layer is an in-place ReLU."""

import torch
from torch import nn

EXPECT = r"BackwardHookFunction\w* is a view and is being modified inplace"


def train(bug):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 2, 1), nn.Conv2d(2, 2, 1), nn.ReLU(inplace=bug))
    model[1].register_full_backward_hook(lambda module, inputs, outputs: None)
    model(torch.randn(1, 1, 3, 3)).sum().backward()  # <- written
    return [p.grad for p in model.parameters()]


def broken():
    return train(True)


def fixed():
    return train(False)
