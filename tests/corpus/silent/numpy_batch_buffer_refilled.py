"""from_numpy shares memory with an observation array that is refilled at every step."""

import numpy as np
import torch
from torch import nn


def train(to_tensor):
    torch.manual_seed(0)
    random = np.random.default_rng(0)
    policy = nn.Linear(4, 2)
    observation, loss = np.zeros((1, 4), dtype=np.float32), 0
    for _ in range(3):
        observation[:] = random.normal(size=4)  # <- written
        logits = policy(to_tensor(observation))  # <- saved
        loss = loss - logits.log_softmax(dim=1)[0, 0]
    loss.backward()
    return [p.grad for p in policy.parameters()]


def broken():
    return train(torch.from_numpy)


def fixed():
    return train(torch.tensor)
