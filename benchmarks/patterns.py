"""Correct programs that make the tracer work hardest. benchmarks/tracer.py times them."""

import numpy as np
import torch
from torch import nn

WIDTH = 32
layer, cell = nn.Linear(WIDTH, WIDTH), nn.LSTMCell(WIDTH, WIDTH)
policy = nn.Sequential(nn.Linear(8, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 2))
pairs = [(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)) for _ in range(4)]
normalised = nn.Sequential(*(each for pair in pairs for each in pair))
sequence = torch.randn(100, 8, WIDTH)
recording = np.random.default_rng(0).normal(size=sequence.shape).astype("f")
table, weights = torch.randn(300, 2048), torch.randn(300, 2048, requires_grad=True)


def into_slices(sequence=sequence):
    out = torch.zeros_like(sequence)
    for t in range(len(sequence)):
        out[t] += layer(sequence[t])
    out.sum().backward()


def agent():
    observation, total = np.zeros(8, "f"), 0
    for _ in range(70):
        total = total + policy(torch.from_numpy(observation)).log_softmax(0)[0]
        wind = 0.0
        for tick in range(100):
            wind += tick / 1e5
        observation = observation / 2 + np.float32(wind)
    total.backward()


def table_by_rows():
    loss = (weights * table).sum()
    for row in range(len(table)):
        table.data[row] = table.data[row].clamp(-99, 99)
    loss.backward()


def recurrent():
    state = None
    for frame in torch.from_numpy(recording):
        state = cell(frame, state)
    state[0].sum().backward()


def two_passes():
    for batch in sequence[:10]:
        nn.functional.mse_loss(normalised(batch), normalised(-batch)).backward()


class Halve(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x / 2

    @staticmethod
    def backward(ctx, grad):
        return grad / 2


def functions():
    for batch in sequence[:10]:
        for _ in range(8):
            batch = Halve.apply(layer(batch))
        batch.sum().backward()


PATTERNS = {
    "`out[t] += f(x[t])`": into_slices,
    "the same, with `x` from NumPy": lambda: into_slices(torch.from_numpy(recording)),
    "NumPy observations and a Python environment": agent,
    "A saved table written row by row": table_by_rows,
    "An RNN fed by `from_numpy`": recurrent,
    "BatchNorm, two passes": two_passes,
    "Custom Functions": functions,
}
