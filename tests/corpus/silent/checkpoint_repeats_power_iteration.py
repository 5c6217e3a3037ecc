"""A checkpointed spectral-norm layer runs its power iteration again when it is recomputed."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


def train(bug):
    torch.manual_seed(0)
    layer = nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6))
    with torch.no_grad():
        layer.parametrizations.weight.original.normal_()
    x = torch.randn(5, 6, requires_grad=True)
    out = checkpoint(layer, x, use_reentrant=False) if bug else layer(x)  # <- saved # <- written
    out.square().mean().backward()
    return [x.grad]


def broken():
    return train(True)


def fixed():
    return train(False)
