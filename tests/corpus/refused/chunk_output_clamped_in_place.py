"""A Gaussian policy splits its output with chunk and clamps one half in place."""

import torch
from torch import nn

EXPECT = r"is a view and is being modified inplace.*function that returns multiple views"


def setup():
    torch.manual_seed(0)
    policy = nn.Linear(3, 4)
    return policy, *policy(torch.randn(5, 3)).chunk(2, dim=1)


def broken():
    policy, mean, log_std = setup()
    log_std.clamp_(-1.0, 0.5)  # <- written
    (mean + log_std.exp()).square().mean().backward()
    return [p.grad for p in policy.parameters()]


def fixed():
    policy, mean, log_std = setup()
    log_std = log_std.clamp(-1.0, 0.5)
    (mean + log_std.exp()).square().mean().backward()
    return [p.grad for p in policy.parameters()]
