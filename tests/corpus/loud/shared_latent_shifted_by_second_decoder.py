"""A decoder adds its position table to its argument with +=, and two decoders share one latent."""

import torch
from torch import nn


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.position = nn.Parameter(torch.randn(3, 4))
        self.norm = nn.LayerNorm(4)

    def forward(self, latent):
        latent += self.position  # <- written
        return self.norm(latent)  # <- saved


class FixedDecoder(Decoder):
    def forward(self, latent):
        return self.norm(latent + self.position)


def train(decoder):
    torch.manual_seed(0)
    encoder, colour, depth = nn.Linear(2, 4), decoder(), decoder()
    latent = encoder(torch.randn(2, 3, 2))
    first = colour(latent)
    second = depth(latent)
    (first[..., 0].mean() + second[..., 1].mean()).backward()
    return [encoder.weight.grad, colour.position.grad, depth.position.grad]


def broken():
    return train(Decoder)


def fixed():
    return train(FixedDecoder)
