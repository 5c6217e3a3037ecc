"""Each replica pads only to its own longest sequence, so the outputs cannot be gathered."""

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

EXPECT = r"[Gg]ather got an input of invalid size|Input tensor at index \d+ has invalid shape"
CULPRIT = r"(?s)(?=.*\(2, 5, 4\))(?=.*\(2, 3, 4\))"


class Encoder(nn.Module):
    def __init__(self, pad_fully):
        super().__init__()
        self.rnn = nn.LSTM(3, 4, batch_first=True)
        self.pad_fully = pad_fully

    def forward(self, x, lengths):
        packed, _ = self.rnn(pack_padded_sequence(x, lengths.cpu(), batch_first=True))
        total = x.shape[1] if self.pad_fully else None
        return pad_packed_sequence(packed, batch_first=True, total_length=total)[0]


def run(pad_fully):
    torch.manual_seed(0)
    model = nn.DataParallel(Encoder(pad_fully).cuda(), device_ids=[0, 1])
    return [model(torch.randn(4, 5, 3).cuda(), torch.tensor([5, 4, 3, 2]).cuda())]


def broken():
    return run(pad_fully=False)


def fixed():
    return run(pad_fully=True)
