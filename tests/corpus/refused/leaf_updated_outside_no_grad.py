"""A hand-written gradient step changes a parameter in place while grad mode is on."""

import torch

EXPECT = r"^a leaf Variable that requires grad is being used in an in-place operation"


def setup():
    torch.manual_seed(0)
    weight = torch.randn(3, requires_grad=True)
    (torch.randn(5, 3) @ weight).square().mean().backward()
    return weight


def broken():
    weight = setup()
    weight -= 0.1 * weight.grad  # <- written
    return [weight.grad]


def fixed():
    weight = setup()
    with torch.no_grad():
        weight -= 0.1 * weight.grad
    return [weight.grad]
