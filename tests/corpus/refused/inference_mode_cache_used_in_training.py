"""A table cached during an inference_mode validation pass is later multiplied in training."""

import torch
from torch import nn

EXPECT = r"Inference tensors cannot be saved for backward"


class Modulated(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 4)
        self.table = None

    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(4.0).cos()
        return self.linear(x) * self.table


def train(validation_mode):
    torch.manual_seed(0)
    model = Modulated()
    with validation_mode():
        model(torch.randn(2, 3))
    model(torch.randn(5, 3)).square().mean().backward()
    return [p.grad for p in model.parameters()]


def broken():
    return train(torch.inference_mode)


def fixed():
    return train(torch.no_grad)
