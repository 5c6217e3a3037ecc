"""A per-sample gradient function adds in place to the output that exp saved."""

import torch


def train(bug):
    def loss(weight, x):
        rate = (x @ weight).exp()  # <- saved
        if bug:
            rate += 1  # <- written
        else:
            rate = rate + 1
        return rate.log().sum()

    torch.manual_seed(0)
    return [torch.func.grad(loss)(torch.randn(3), torch.randn(5, 3))]


def broken():
    return train(True)


def fixed():
    return train(False)
