"""The model is placed on cuda:1 while device_ids starts with 0."""

import torch
from torch import nn

EXPECT = r"module must have its parameters and buffers on device cuda:0 \(device_ids\[0\]\)"


def run(device):
    torch.manual_seed(0)
    model = nn.DataParallel(nn.Linear(4, 3).to(device), device_ids=[0, 1])
    return [model(torch.randn(6, 4).to(device))]


def broken():
    return run("cuda:1")


def fixed():
    return run("cuda:0")
