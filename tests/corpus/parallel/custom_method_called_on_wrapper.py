"""A method of the model is called on the DataParallel wrapper, which does not forward it."""

import torch
from torch import nn

EXPECT = r"'DataParallel' object has no attribute 'penalty'"


class Sparse(nn.Linear):
    def penalty(self):
        return self.weight.abs().sum()


def forward():
    torch.manual_seed(0)
    model = nn.DataParallel(Sparse(4, 3).cuda(), device_ids=[0, 1])
    return model, model(torch.randn(6, 4).cuda()).square().mean()


def broken():
    model, loss = forward()
    (loss + 0.01 * model.penalty()).backward()
    return [p.grad for p in model.parameters()]


def fixed():
    model, loss = forward()
    (loss + 0.01 * model.module.penalty()).backward()
    return [p.grad for p in model.parameters()]
