"""A fused loss leaves its gradient in its input through a raw pointer, as a Triton kernel does."""

import ctypes

import torch
from torch import nn


class FusedSquare(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        loss, slope = x.square().sum(), 2 * x
        ctypes.memmove(x.data_ptr(), slope.data_ptr(), x.nbytes)  # <- written
        ctx.save_for_backward(x)
        return loss

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


def train(bug):
    torch.manual_seed(0)
    model = nn.Linear(3, 4)
    scores = model(torch.randn(5, 3)).softmax(1)  # <- saved
    FusedSquare.apply(scores if bug else scores.clone()).backward()
    return [p.grad for p in model.parameters()]


def broken():
    return train(True)


def fixed():
    return train(False)
