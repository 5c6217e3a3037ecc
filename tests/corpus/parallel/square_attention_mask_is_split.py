"""A causal mask has no batch dimension, but scatter cuts its rows in two."""

import torch
from torch import nn

EXPECT = r"shape of the 2D attn_mask"
CULPRIT = r"(?s)(?=.*\bmask\b)(?=.*\(4, 8\))"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)

    def forward(self, x, mask):
        return self.attention(x, x, x, attn_mask=mask if mask.dim() == 2 else mask[0])[0]


def build(bug):
    mask = torch.ones(8, 8).triu(1).bool().cuda()
    return (
        nn.DataParallel(Net().cuda()),
        (torch.randn(6, 8, 4).cuda(), mask if bug else mask.expand(6, 8, 8)),
        {},
    )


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
