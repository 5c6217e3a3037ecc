"""Advantages are computed once with the critic's graph attached, and retain_graph hides that."""

import torch
from torch import nn


def train(bug):
    torch.manual_seed(0)
    actor, critic = nn.Linear(3, 1), nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    parameters = [*actor.parameters(), *critic.parameters()]
    optimizer, obs, returns = (
        torch.optim.SGD(parameters, lr=0.1),
        torch.randn(6, 3),
        torch.randn(6, 1),
    )
    advantage = returns - critic(obs)  # <- saved
    if not bug:
        advantage = advantage.detach()
    for _ in range(2):
        optimizer.zero_grad()
        loss = -(actor(obs) * advantage).mean() + (critic(obs) - returns).square().mean()
        loss.backward(retain_graph=True)
        optimizer.step()  # <- written
    return [p.grad for p in parameters]


def broken():
    return train(True)


def fixed():
    return train(False)
