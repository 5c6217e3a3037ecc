"""Features stored by a forward hook join a loss on the first device."""

import torch
from torch import nn

EXPECT = r"same device"
CULPRIT = r"(?s)(?=.*\bfeatures\b)(?=.*replica)"
kept = {}


def build(bug):
    net = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 3)).cuda()
    net[1].register_forward_hook(lambda m, a, out: kept.update(features=out))
    return nn.DataParallel(net), (torch.randn(6, 4).cuda(),), {}


def finish(model, out, bug):
    features = kept["features"] if bug else kept["features"].to(out.device)
    return [out.mean(0) - features.mean(0)]


def train(bug):
    torch.manual_seed(0)
    model, args, kwargs = build(bug)
    return finish(model, model(*args, **kwargs), bug)


def broken():
    return train(True)


def fixed():
    return train(False)
