"""A learned temperature is clamped under no_grad in forward, which runs twice per backward.
The clamp changes no value, but it still counts as a write."""

import torch
from torch import nn


class Similarity(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor(0.2))

    def forward(self, a, b, clamp):
        if clamp:
            with torch.no_grad():
                self.temperature.clamp_(0.01, 0.5)  # <- written
        return a @ b.T / self.temperature  # <- saved


def train(clamp_again):
    torch.manual_seed(0)
    similarity, encoder = Similarity(), nn.Linear(4, 3)
    a, b = encoder(torch.randn(3, 4)), encoder(torch.randn(3, 4))
    logits = torch.cat([similarity(a, b, True), similarity(b, a, clamp_again)])
    nn.functional.cross_entropy(logits, torch.arange(3).repeat(2)).backward()
    return [similarity.temperature.grad, encoder.weight.grad]


def broken():
    return train(clamp_again=True)


def fixed():
    return train(clamp_again=False)
