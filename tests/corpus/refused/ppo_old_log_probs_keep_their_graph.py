"""The old policy's log-probabilities are computed once before the epochs, without no_grad."""

import torch
from torch import nn

EXPECT = r"backward through the graph a second time"


def train(bug):
    torch.manual_seed(0)
    policy, obs, advantage = nn.Linear(3, 2), torch.randn(6, 3), torch.randn(6)
    optimizer, actions = torch.optim.SGD(policy.parameters(), lr=0.1), torch.randint(2, (6,))

    def log_probs():
        return torch.distributions.Categorical(logits=policy(obs)).log_prob(actions)

    old = log_probs() if bug else log_probs().detach()
    for _ in range(2):
        optimizer.zero_grad()
        (-(log_probs() - old).exp() * advantage).mean().backward()
        optimizer.step()
    return [p.grad for p in policy.parameters()]


def broken():
    return train(True)


def fixed():
    return train(False)
