"""The inner loop of MAML updates its fast weights with -=, overwriting what the meta-step needs."""

import torch
import torch.nn.functional as F


def task_loss(weight, x, y):
    prediction = torch.tanh(x) * weight  # <- saved
    return F.mse_loss(prediction.sum(1), y)


def setup():
    torch.manual_seed(0)
    shared, init = torch.randn(3, 3, requires_grad=True), torch.randn(3, requires_grad=True)
    support, query = [(torch.randn(4, 3) @ shared, torch.randn(4)) for _ in range(2)]
    return shared, init, support, query


def broken():
    shared, init, support, query = setup()
    fast = init.clone()
    for _ in range(2):
        (grad,) = torch.autograd.grad(task_loss(fast, *support), fast, create_graph=True)
        fast -= 0.1 * grad  # <- written
    task_loss(fast, *query).backward()
    return [shared.grad, init.grad]


def fixed():
    shared, init, support, query = setup()
    fast = init
    for _ in range(2):
        (grad,) = torch.autograd.grad(task_loss(fast, *support), fast, create_graph=True)
        fast = fast - 0.1 * grad
    task_loss(fast, *query).backward()
    return [shared.grad, init.grad]
