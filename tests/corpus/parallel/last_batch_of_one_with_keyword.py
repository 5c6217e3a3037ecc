"""A batch of one makes one shard, but a keyword is copied to both replicas."""

import torch
from torch import nn

EXPECT = r"missing 1 required positional argument"
CULPRIT = r"\bgain\b"


class Net(nn.Linear):
    def forward(self, x, gain=1.0):
        return gain * super().forward(x)


def build(bug):
    x = torch.randn(1, 4).cuda()
    return nn.DataParallel(Net(4, 3).cuda()), *(((x,), {"gain": 2.0}) if bug else ((x, 2.0), {}))


def finish(model, out, bug):
    return [out]


def train(bug):
    torch.manual_seed(0)
    model, args, kwargs = build(bug)
    return finish(model, model(*args, **kwargs), bug)


def broken():
    return train(True)


def fixed():
    return train(False)
