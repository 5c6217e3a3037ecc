"""A gradient penalty through BatchNorm, with a second forward pass, all in training mode."""

import torch
from torch import nn


def gradients(track):
    torch.manual_seed(0)
    norm = nn.BatchNorm1d(8, track_running_stats=track)
    critic = nn.Sequential(nn.Linear(4, 8), norm, nn.LeakyReLU(0.2), nn.Linear(8, 1))
    real, fake = torch.randn(8, 4, requires_grad=True), torch.randn(8, 4)
    score = critic(real)
    (slope,) = torch.autograd.grad(score.sum(), real, create_graph=True)
    (critic(fake).mean() - score.mean() + slope.square().sum()).backward()
    return [p.grad for p in critic.parameters()]


def run():
    got = gradients(track=True)
    assert all(map(torch.equal, got, gradients(track=False)))
    return got
