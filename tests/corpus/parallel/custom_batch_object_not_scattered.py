"""The batch is an object that holds tensors, so every replica gets all of it, on cuda:0."""

from types import SimpleNamespace

import torch
from torch import nn

EXPECT = r"(?s)replica 1 on device 1.*same device"
CULPRIT = r"(?s)(?=.*\bbatch\b)(?=.*SimpleNamespace)"


class Net(nn.Linear):
    def forward(self, batch):
        return super().forward(batch["x"] if isinstance(batch, dict) else batch.x)


def build(bug):
    batch = (SimpleNamespace if bug else dict)(x=torch.randn(6, 4).cuda())
    return nn.DataParallel(Net(4, 3).cuda()), (batch,), {}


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
