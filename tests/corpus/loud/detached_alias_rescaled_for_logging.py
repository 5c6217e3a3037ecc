"""A preview function rescales detach() of the output in place; detach shares the memory."""

import torch
import torch.nn.functional as F
from torch import nn


def preview(images):
    pixels = images.detach().cpu()
    pixels.add_(1).mul_(127.5)  # <- written
    return pixels.byte()


def preview_fixed(images):
    return ((images.detach().cpu() + 1) * 127.5).byte()


def train(preview):
    torch.manual_seed(0)
    decoder = nn.ConvTranspose2d(2, 1, 2)
    images = decoder(torch.randn(2, 2, 2, 2)).tanh()  # <- saved
    loss = F.smooth_l1_loss(images.mean(1), torch.rand(2, 3, 3))
    preview(images)
    loss.backward()
    return [p.grad for p in decoder.parameters()]


def broken():
    return train(preview)


def fixed():
    return train(preview_fixed)
