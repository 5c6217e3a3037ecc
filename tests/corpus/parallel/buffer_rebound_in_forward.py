"""A registered buffer is assigned anew in forward, which changes only the replica's dict."""

import torch
from torch import nn

EXPECT = None
CULPRIT = r"\blevel\b"


class Tracker(nn.Linear):
    def forward(self, x, rebind):
        level = 0.9 * self.level + 0.1 * x.norm(dim=1).mean()
        if rebind:
            self.level = level
        else:
            self.level.copy_(level)
        return super().forward(x)


def build(bug):
    net = Tracker(4, 3)
    net.register_buffer("level", torch.tensor(20.0))
    return nn.DataParallel(net.cuda()), (torch.randn(6, 4).cuda(), bug), {}


def finish(model, out, bug):
    return [model.module.level]


def train(bug):
    torch.manual_seed(0)
    model, args, kwargs = build(bug)
    return finish(model, model(*args, **kwargs), bug)


def broken():
    return train(True)


def fixed():
    return train(False)
