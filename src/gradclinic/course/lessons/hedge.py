"""Scenarios for notebook 4."""

from typing import Any

import torch
from torch import Tensor, nn

from ..content import model
from .common import (
    Results,
    changes,
    scenario,
)


@scenario
def repair_hedge(function: Any) -> Results:
    net = model("hedge")["Hedge"](maps=(2, 2)).double().eval()  # no Dropout: any pass is the same
    optimizers = [torch.optim.Adam(head.parameters()) for head in net.heads]
    alpha = torch.tensor([0.3, 0.7]).double()

    def train() -> None:
        function(net, optimizers, alpha, torch.randn(5, 1, 8, 8).double(), torch.randint(10, (5,)))

    changed = changes(net, train)["change"]
    trunk = {name: changed.pop(name) for name in list(changed) if name.startswith("trunk")}
    return {"change": changed, "update": trunk, "new `alpha`": alpha}


@scenario
def step_last(function: Any) -> Results:
    net = nn.Sequential(nn.Linear(3, 2), nn.Tanh(), nn.Linear(2, 3))
    optimizer = torch.optim.SGD(net.parameters(), lr=0.5)
    return changes(net, lambda: function(net, optimizer, torch.randn(5, 3), torch.randn(5, 3)))


class _TwoHeads(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.trunk = nn.Linear(4, 6)
        self.heads = nn.ModuleList(nn.Linear(6, 3) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        features = self.trunk(x).tanh()
        return torch.stack([head(features) for head in self.heads])


@scenario
def hedge_update(function: Any) -> Results:
    net, alpha = _TwoHeads(), torch.rand(2).softmax(0)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.5)
    return changes(
        net, lambda: function(net, optimizer, torch.randn(5, 4), torch.randint(3, (5,)), alpha)
    )


@scenario
def actor_critic(function: Any) -> Results:
    both = nn.ModuleDict({"actor": nn.Linear(3, 2), "critic": nn.Linear(2, 1)})
    given = [*both.values(), *(torch.optim.SGD(net.parameters(), lr=0.3) for net in both.values())]
    return changes(both, lambda: function(*given, torch.randn(6, 3), torch.randn(6, 1)))
