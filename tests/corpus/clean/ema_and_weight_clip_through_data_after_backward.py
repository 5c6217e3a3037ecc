"""SGD, weight clipping and a teacher's EMA all write through .data, but only after backward."""

import torch
from torch import nn


def run():
    torch.manual_seed(0)
    student, teacher = (
        nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2)) for _ in range(2)
    )
    for x in torch.randn(3, 6, 4):
        student.zero_grad()
        (student(x) - teacher(x).detach()).square().mean().backward()
        for fast, slow in zip(student.parameters(), teacher.parameters()):
            fast.data -= 0.1 * fast.grad
            fast.data.clamp_(-0.3, 0.3)
            slow.data.mul_(0.9).add_(fast.data, alpha=0.1)
    return [p.grad for p in student.parameters()]
