"""Ordinary training with single-tensor, foreach and fused AdamW; old losses stay referenced."""

import torch
from torch import nn


def run():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.ReLU(inplace=True), nn.Linear(6, 2))
    x, y, history = torch.randn(8, 4), torch.randint(2, (8,)), []
    for options in ({"foreach": False}, {"foreach": True}, {"fused": True}):
        opt = torch.optim.AdamW(model.parameters(), lr=0.01, **options)
        for _ in range(3):
            loss = nn.functional.cross_entropy(model(x), y)
            opt.zero_grad(set_to_none=False)
            loss.backward()
            opt.step()
            history.append(loss)
    return [p.grad for p in model.parameters()]
