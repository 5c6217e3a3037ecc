"""A PackedSequence is scattered field by field."""

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

EXPECT = r"batch_sizes should always be on CPU"
CULPRIT = r"PackedSequence"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(3, 2, batch_first=True)

    def forward(self, x, lengths=None):
        if not isinstance(x, PackedSequence):
            x = pack_padded_sequence(x, lengths.cpu(), batch_first=True)
        return self.rnn(x)[1][0]


def build(bug):
    x, lengths = torch.randn(4, 4, 3).cuda(), torch.tensor([4, 3, 2, 1])
    args = (pack_padded_sequence(x, lengths, batch_first=True),) if bug else (x, lengths)
    return nn.DataParallel(Net().cuda()), args, {}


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
