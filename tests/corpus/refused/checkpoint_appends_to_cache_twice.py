"""A checkpointed attention layer appends to its key cache again when it is recomputed."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

EXPECT = r"Recomputed values for the following tensors have different metadata"


def train(bug):
    torch.manual_seed(0)
    project, cache = nn.Linear(3, 3), []

    def attend(x):
        store = cache if bug else []
        store.append(project(x))  # <- written
        return (x @ torch.cat(store).T).softmax(1)

    checkpoint(attend, torch.randn(4, 3), use_reentrant=False).square().sum().backward()
    return [project.weight.grad]


def broken():
    return train(True)


def fixed():
    return train(False)
