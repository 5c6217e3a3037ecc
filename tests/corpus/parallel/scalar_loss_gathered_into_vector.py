"""forward returns a scalar loss, which gather turns into one value per GPU."""

import torch
from torch import nn

EXPECT = r"grad can be implicitly created only for scalar outputs"


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 1)

    def forward(self, x, target):
        return nn.functional.mse_loss(self.linear(x), target)


def forward():
    torch.manual_seed(0)
    model = nn.DataParallel(Regressor().cuda(), device_ids=[0, 1])
    return model, model(torch.randn(6, 4).cuda(), torch.randn(6, 1).cuda())


def broken():
    model, loss = forward()
    loss.backward()
    return [p.grad for p in model.parameters()]


def fixed():
    model, loss = forward()
    loss.mean().backward()
    return [p.grad for p in model.parameters()]
