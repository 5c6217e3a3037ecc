"""A queue of negatives is used detached but not copied, then receives new keys in forward."""

import torch
import torch.nn.functional as F
from torch import nn


class Contrast(nn.Module):
    def __init__(self, copy_queue):
        super().__init__()
        self.encoder = nn.Linear(5, 4)
        self.copy_queue = copy_queue
        self.register_buffer("queue", F.normalize(torch.randn(8, 4)))

    def forward(self, x, keys):
        query = F.normalize(self.encoder(x))
        bank = self.queue.clone() if self.copy_queue else self.queue.detach()
        negative = torch.einsum("bd,qd->bq", query, bank)  # <- saved
        positive = (query * keys).sum(1, keepdim=True)
        with torch.no_grad():
            self.queue[: len(keys)] = keys  # <- written
        return torch.cat([positive, negative], dim=1) / 0.2


def train(copy_queue):
    torch.manual_seed(0)
    model = Contrast(copy_queue)
    logits = model(torch.randn(2, 5), F.normalize(torch.randn(2, 4)))
    F.cross_entropy(logits, torch.zeros(2, dtype=torch.long)).backward()
    return [p.grad for p in model.parameters()]


def broken():
    return train(copy_queue=False)


def fixed():
    return train(copy_queue=True)
