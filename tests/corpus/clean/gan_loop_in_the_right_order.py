"""The discriminator steps while the generator's graph is alive, and one label tensor is refilled,
but each write comes after the only backward that needs the old value."""

import torch
from torch import nn


def run():
    torch.manual_seed(0)
    gen = nn.Sequential(nn.Linear(2, 4), nn.Tanh())
    disc = nn.Sequential(nn.Linear(4, 5), nn.LeakyReLU(0.2, inplace=True), nn.Linear(5, 1))
    gen_opt, disc_opt = (torch.optim.Adam(net.parameters(), lr=0.01) for net in (gen, disc))
    criterion, labels = nn.BCEWithLogitsLoss(), torch.empty(6, 1)
    for real in torch.randn(2, 6, 4):
        fake = gen(torch.randn(6, 2))
        disc_opt.zero_grad()
        criterion(disc(real), labels.fill_(1.0)).backward()
        criterion(disc(fake.detach()), labels.fill_(0.0)).backward()
        disc_opt.step()
        gen_opt.zero_grad()
        criterion(disc(fake), labels.fill_(1.0)).backward()
        gen_opt.step()
    return [p.grad for p in gen.parameters()]
