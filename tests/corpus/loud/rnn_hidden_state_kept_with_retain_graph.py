"""The hidden state crosses optimizer steps undetached, with retain_graph=True hiding that."""

import torch
from torch import nn


def setup():
    torch.manual_seed(0)
    rnn = nn.GRU(3, 4)
    return rnn, torch.optim.SGD(rnn.parameters(), lr=0.1), torch.randn(3, 2, 2, 3)


def broken():
    rnn, opt, chunks = setup()
    hidden = None
    for chunk in chunks:
        opt.zero_grad()
        output, hidden = rnn(chunk, hidden)  # <- saved
        output.square().mean().backward(retain_graph=True)
        opt.step()  # <- written
    return [p.grad for p in rnn.parameters()]


def fixed():
    rnn, opt, chunks = setup()
    hidden = None
    for chunk in chunks:
        opt.zero_grad()
        output, hidden = rnn(chunk, hidden)
        output.square().mean().backward()
        opt.step()
        hidden = hidden.detach()
    return [p.grad for p in rnn.parameters()]
