"""Attention scores are scaled, biased and masked in place before anything saves them, and
the heads are assigned into slices of a preallocated output."""

import torch
from torch import nn


def run():
    torch.manual_seed(0)
    qkv, bias = nn.Linear(4, 12), torch.zeros(3, 3, requires_grad=True)
    future = torch.ones(3, 3, dtype=torch.bool).triu_(1)
    q, k, v = qkv(torch.randn(2, 3, 4)).chunk(3, dim=-1)
    output = torch.empty(2, 3, 4)
    for head in (slice(0, 2), slice(2, 4)):
        scores = q[..., head] @ k[..., head].transpose(1, 2)
        scores /= 2**0.5
        scores += bias
        scores.masked_fill_(future, float("-inf"))
        output[..., head] = scores.softmax(dim=-1) @ v[..., head]
    output[:, 0] *= 0.5
    output.square().mean().backward()
    return [qkv.weight.grad, bias.grad]
