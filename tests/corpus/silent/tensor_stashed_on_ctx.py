"""A custom Function keeps its input as a ctx attribute, which autograd never version-checks."""

import torch


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x = x
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.x**2 * grad


def setup():
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 2)
    return model, model(torch.randn(4, 3))


def broken():
    model, hidden = setup()
    hidden += Cube.apply(hidden)  # <- saved # <- written
    hidden.square().mean().backward()
    return [p.grad for p in model.parameters()]


def fixed():
    model, hidden = setup()
    hidden = hidden + Cube.apply(hidden)
    hidden.square().mean().backward()
    return [p.grad for p in model.parameters()]
