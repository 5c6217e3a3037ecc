"""Probabilities are thresholded through .data, so the sigmoid's backward reads zeros and ones."""

import torch
from torch import nn


def train(through_data):
    torch.manual_seed(0)
    model = nn.Linear(4, 3)
    probability = torch.sigmoid(model(torch.randn(5, 4)))  # <- saved
    loss = (probability - torch.rand(5, 3)).square().mean()
    decision = probability.data if through_data else probability.detach().clone()
    decision.round_()  # <- written
    loss.backward()
    return [p.grad for p in model.parameters()]


def broken():
    return train(through_data=True)


def fixed():
    return train(through_data=False)
