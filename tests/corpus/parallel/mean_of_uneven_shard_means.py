"""Each replica averages its own loss, and shards of 3 and 2 are then weighted alike."""

import torch
from torch import nn

EXPECT = None
CULPRIT = r"(?s)(?=.*\b3\b)(?=.*\b2\b)(?=.*mean)"


class Net(nn.Linear):
    def forward(self, x, reduce):
        losses = super().forward(x).square().sum(1)
        return losses.mean() if reduce else losses


def build(bug):
    return nn.DataParallel(Net(4, 3).cuda()), (torch.randn(5, 4).cuda(), bug), {}


def finish(model, out, bug):
    out.mean().backward()
    return [p.grad for p in model.parameters()]


def train(bug):
    torch.manual_seed(0)
    model, args, kwargs = build(bug)
    return finish(model, model(*args, **kwargs), bug)


def broken():
    return train(True)


def fixed():
    return train(False)
