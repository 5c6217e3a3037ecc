"""Gradients made with create_graph feed a penalty, and clip_grad_norm_ rescales them first."""

import torch
from torch import nn


def train(bug):
    torch.manual_seed(0)
    weight, x = nn.Parameter(torch.randn(3)), torch.randn(5, 3)
    (x @ weight).tanh().square().sum().backward(create_graph=True)
    penalty = weight.grad.square().sum()  # <- saved
    if bug:
        nn.utils.clip_grad_norm_([weight], 0.01)  # <- written
    return list(torch.autograd.grad(penalty, weight))


def broken():
    return train(True)


def fixed():
    return train(False)
