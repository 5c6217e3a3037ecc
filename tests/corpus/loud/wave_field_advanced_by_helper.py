"""A solver's helper advances the field in place and returns nothing; the caller relies on that."""

import torch


def advance(field, speed):
    change = speed * field  # <- saved
    field += 0.1 * change.roll(1)  # <- written


def train(bug):
    torch.manual_seed(0)
    speed, field, loss = torch.rand(6, requires_grad=True), torch.randn(6), 0
    for _ in range(3):
        if bug:
            advance(field, speed)
        else:
            field = field + 0.1 * (speed * field).roll(1)
        loss = loss + (field + speed).square().sum()
    loss.backward()
    return [speed.grad]


def broken():
    return train(True)


def fixed():
    return train(False)
