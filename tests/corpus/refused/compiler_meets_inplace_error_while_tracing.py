"""Under torch.compile, the in-place error comes from the forward call, wrapped by the compiler."""

import torch

EXPECT = r"modified by an inplace operation"


def train(bug):
    def block(x):
        y = x.relu()  # <- saved
        if bug:
            y += x  # <- written
            return y
        return y + x

    torch.manual_seed(0)
    torch._dynamo.reset()
    x = torch.randn(4, requires_grad=True)
    torch.compile(block, backend="aot_eager")(x).sum().backward()
    return [x.grad]


def broken():
    return train(True)


def fixed():
    return train(False)
