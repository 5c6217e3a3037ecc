"""Low-confidence probabilities are zeroed by boolean-mask assignment on the sigmoid's output."""

import torch
from torch import nn


def setup():
    torch.manual_seed(0)
    return nn.Linear(4, 3), torch.randn(6, 4), torch.rand(6, 3)


def broken():
    model, x, target = setup()
    confidence = torch.sigmoid(model(x))  # <- saved
    confidence[confidence < 0.4] = 0.0  # <- written
    (confidence - target).square().mean().backward()
    return [p.grad for p in model.parameters()]


def fixed():
    model, x, target = setup()
    confidence = torch.sigmoid(model(x))
    confidence = torch.where(confidence < 0.4, 0.0, confidence)
    (confidence - target).square().mean().backward()
    return [p.grad for p in model.parameters()]
