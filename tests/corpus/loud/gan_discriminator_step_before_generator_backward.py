"""One discriminator score feeds both GAN losses, and the discriminator steps between them."""

import torch
import torch.nn.functional as F
from torch import nn


def setup():
    torch.manual_seed(0)
    gen = nn.Linear(2, 4)
    disc = nn.Sequential(nn.Linear(4, 6), nn.LeakyReLU(0.2, inplace=True), nn.Linear(6, 1))
    return gen, disc, torch.optim.Adam(disc.parameters(), lr=0.01), torch.randn(5, 4)


def broken():
    gen, disc, disc_opt, real = setup()
    fake = gen(torch.randn(5, 2))
    fake_score = disc(fake)  # <- saved
    disc_loss = F.softplus(fake_score).mean() + F.softplus(-disc(real)).mean()
    disc_loss.backward(retain_graph=True)
    disc_opt.step()  # <- written
    gen.zero_grad()
    F.softplus(-fake_score).mean().backward()
    return [p.grad for p in gen.parameters()]


def fixed():
    gen, disc, disc_opt, real = setup()
    fake = gen(torch.randn(5, 2))
    disc_loss = F.softplus(disc(fake.detach())).mean() + F.softplus(-disc(real)).mean()
    disc_loss.backward()
    disc_opt.step()
    F.softplus(-disc(fake)).mean().backward()
    return [p.grad for p in gen.parameters()]
