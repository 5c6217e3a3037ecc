"""Activation checkpointing keeps a block's input for recomputation; the residual += changes it."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


def setup():
    torch.manual_seed(0)
    embed, block = nn.Linear(3, 4), nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4), nn.GELU())
    return embed, block, embed(torch.randn(5, 3))


def broken():
    embed, block, hidden = setup()
    update = checkpoint(block, hidden, use_reentrant=True)  # <- saved
    hidden += update  # <- written
    hidden.square().mean().backward()
    return [embed.weight.grad, block[1].weight.grad]


def fixed():
    embed, block, hidden = setup()
    hidden = hidden + checkpoint(block, hidden, use_reentrant=True)
    hidden.square().mean().backward()
    return [embed.weight.grad, block[1].weight.grad]
