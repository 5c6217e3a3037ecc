"""To quiet the in-place error, a solver's memory term is advanced by assigning to .data."""

import torch


def train(bug):
    torch.manual_seed(0)
    speed, memory, loss = torch.rand(6, requires_grad=True), torch.rand(6), 0
    for source in torch.randn(3, 6):
        flux = speed * memory  # <- saved
        if bug:
            memory.data = 0.5 * memory.data + flux.data + source  # <- written
        else:
            memory = 0.5 * memory + flux + source
        loss = loss + flux.square().sum()
    loss.backward()
    return [speed.grad]


def broken():
    return train(True)


def fixed():
    return train(False)
