"""The critic steps before the actor's backward; fused Adam writes without raising the version."""

import torch
from torch import nn


def train(step_first):
    torch.manual_seed(0)
    actor, critic = nn.Linear(3, 2), nn.Linear(2, 1)
    critic_opt = torch.optim.Adam(critic.parameters(), lr=0.1, fused=True)
    actor_loss = -critic(actor(torch.randn(4, 3))).mean()  # <- saved
    (critic(torch.randn(4, 2)) - 1).square().mean().backward()
    if step_first:
        critic_opt.step()  # <- written
    actor_loss.backward(inputs=list(actor.parameters()))
    if not step_first:
        critic_opt.step()
    return [p.grad for p in actor.parameters()]


def broken():
    return train(step_first=True)


def fixed():
    return train(step_first=False)
