"""forward returns a dict with a Python float beside the logits."""

import torch
from torch import nn

EXPECT = r"not iterable|must support iteration"
CULPRIT = r"\bpeak\b"


class Net(nn.Linear):
    def forward(self, x, as_number):
        logits = super().forward(x)
        peak = logits.max()
        return {"logits": logits, "peak": peak.item() if as_number else peak[None]}


def build(bug):
    return nn.DataParallel(Net(4, 3).cuda()), (torch.randn(6, 4).cuda(), bug), {}


def finish(model, out, bug):
    return [out["logits"]]


def train(bug):
    torch.manual_seed(0)
    model, args, kwargs = build(bug)
    return finish(model, model(*args, **kwargs), bug)


def broken():
    return train(True)


def fixed():
    return train(False)
