"""One label tensor is refilled for the fake batch while the real batch's loss awaits backward."""

import torch
from torch import nn


def setup():
    torch.manual_seed(0)
    disc = nn.Sequential(nn.Linear(4, 1), nn.Sigmoid(), nn.Flatten(0))
    return disc, nn.BCELoss(), torch.randn(5, 4), torch.randn(5, 4)


def broken():
    disc, criterion, real, fake = setup()
    labels = torch.ones(5)
    real_loss = criterion(disc(real), labels)  # <- saved
    labels.fill_(0.0)  # <- written
    fake_loss = criterion(disc(fake), labels)
    (real_loss + fake_loss).backward()
    return [p.grad for p in disc.parameters()]


def fixed():
    disc, criterion, real, fake = setup()
    real_loss = criterion(disc(real), torch.ones(5))
    fake_loss = criterion(disc(fake), torch.zeros(5))
    (real_loss + fake_loss).backward()
    return [p.grad for p in disc.parameters()]
