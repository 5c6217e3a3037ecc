"""A metric's saved tensor is overwritten and its graph is kept, but backward never visits it."""

import torch
from torch import nn


def run():
    torch.manual_seed(0)
    model = nn.Linear(4, 3)
    logits = model(torch.randn(5, 4))
    confidence = logits.softmax(dim=1)
    confidence[confidence < 0.3] = 0.0
    metrics = {"confidence": confidence.mean()}
    metrics["loss"] = nn.functional.cross_entropy(logits, torch.randint(3, (5,)))
    metrics["loss"].backward()
    return [p.grad for p in model.parameters()]
