"""A contrastive loss inside forward sees only its replica's negatives."""

import torch
from torch import nn

EXPECT = None
CULPRIT = r"one device"


def contrast(z):
    return -(z @ z.T).log_softmax(1).diagonal()


class Net(nn.Linear):
    def forward(self, x, inside):
        z = super().forward(x)
        return contrast(z) if inside else z


def build(bug):
    return nn.DataParallel(Net(4, 3).cuda()), (torch.randn(6, 4).cuda(), bug), {}


def finish(model, out, bug):
    (out if bug else contrast(out)).mean().backward()
    return [p.grad for p in model.parameters()]


def train(bug):
    torch.manual_seed(0)
    model, args, kwargs = build(bug)
    return finish(model, model(*args, **kwargs), bug)


def broken():
    return train(True)


def fixed():
    return train(False)
