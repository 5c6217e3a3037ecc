"""A simulation reads row t of a preallocated trajectory and assigns row t + 1 in a loop."""

import torch


def setup():
    torch.manual_seed(0)
    return torch.randn(3, 3, requires_grad=True), torch.randn(2, 3)


def broken():
    dynamics, start = setup()
    path = torch.zeros(5, 2, 3)
    path[0] = start
    for t in range(4):
        velocity = torch.tanh(path[t] @ dynamics)  # <- saved
        path[t + 1] = path[t] + 0.1 * velocity  # <- written
    path.square().mean().backward()
    return [dynamics.grad]


def fixed():
    dynamics, start = setup()
    path = [start]
    for _ in range(4):
        velocity = torch.tanh(path[-1] @ dynamics)
        path.append(path[-1] + 0.1 * velocity)
    torch.stack(path).square().mean().backward()
    return [dynamics.grad]
