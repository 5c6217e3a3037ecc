"""A residual function fills a fresh zeros tensor, and is then mapped over a batch."""

import torch

EXPECT = r"vmap: inplace arithmetic"


def train(bug):
    def residual(x):
        out = torch.zeros(2) if bug else x.new_zeros(2)
        out[:] = x[:2] * x[2]  # <- written
        return out

    torch.manual_seed(0)
    return [torch.func.vmap(torch.func.jacrev(residual))(torch.randn(4, 3))]


def broken():
    return train(True)


def fixed():
    return train(False)
