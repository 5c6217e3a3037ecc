"""A routing policy marks each chosen city in the boolean mask that masked_fill has saved."""

import torch
from torch import nn


def mark(visited, city):
    visited.scatter_(1, city, True)  # <- written
    return visited


def mark_fixed(visited, city):
    return visited.scatter(1, city, True)


def train(mark):
    torch.manual_seed(0)
    policy = nn.Linear(2, 1, bias=False)
    scores = policy(torch.rand(2, 4, 2)).squeeze(-1)
    visited, log_likelihood = torch.zeros(2, 4, dtype=torch.bool), 0
    for _ in range(3):
        logits = scores.masked_fill(visited, float("-inf"))  # <- saved
        city = logits.argmax(1, keepdim=True)
        log_likelihood = log_likelihood + logits.log_softmax(1).gather(1, city)
        visited = mark(visited, city)
    log_likelihood.mean().backward()
    return [policy.weight.grad]


def broken():
    return train(mark)


def fixed():
    return train(mark_fixed)
