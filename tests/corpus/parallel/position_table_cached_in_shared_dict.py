"""Replicas share a dict of position tables, and the first to run fills it on its own device."""

import torch
from torch import nn

EXPECT = r"(?s)replica 1 on device 1.*same device"
CULPRIT = r"\btables\b"


class Net(nn.Module):
    def __init__(self, bug):
        super().__init__()
        self.linear, self.tables, self.bug = nn.Linear(4, 4), {}, bug

    def forward(self, x):
        key = x.shape[1] if self.bug else (x.shape[1], x.device)
        if key not in self.tables:
            self.tables[key] = torch.arange(x.shape[1], device=x.device).sin()
        return self.linear(x + self.tables[key])


def build(bug):
    return nn.DataParallel(Net(bug).cuda()), (torch.randn(6, 4).cuda(),), {}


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
