"""Scenarios for notebooks 01 to 05."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...tracing.writes import may_write
from .common import Results, backward_from, leaf, leaves_untouched, require, scenario, tensor_from


def _saved_by(result: Any) -> tuple[Tensor, ...]:
    node: Any = tensor_from(result).grad_fn
    stashed = any(isinstance(value, Tensor) for value in vars(node).values())
    require(not stashed, "Keep tensors with `ctx.save_for_backward`, not as attributes of `ctx`.")
    return tuple(node.saved_tensors)


@scenario
def sigmoid_function(function: Any) -> Results:
    x = leaf(4, 5)
    y = function.apply(x)
    kept = _saved_by(y)
    only_output = len(kept) == 1 and kept[0].data_ptr() == y.data_ptr()
    require(only_output, "Save one tensor: the output itself, which is in memory anyway.")
    return backward_from(y, x)


@scenario
def lean_relu(function: Any) -> Results:
    x = leaf(4, 25)
    y = leaves_untouched(function.apply, x)
    kept = sum(tensor.nbytes for tensor in _saved_by(y))
    require(kept <= x.numel(), f"It keeps {kept} bytes for {x.numel()} numbers. One each will do.")
    return backward_from(y, x)


@scenario
def repair_gate(function: Any) -> Results:
    a, b = leaf(3, 4), leaf(3, 4)
    return backward_from(function(a, b), a, b)


class _CountWrites(TorchFunctionMode):
    count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += may_write(func.__name__, func, kwargs)
        return func(*args, **(kwargs or {}))


@scenario
def keep_safe_writes(function: Any) -> Results:
    q, k, v = leaf(5, 4), leaf(5, 4), leaf(5, 3)
    future, keep = torch.ones(5, 5).triu(1).bool(), (torch.rand(5, 5) < 0.7).float()
    with _CountWrites() as writes:
        result = function(q, k, v, future, keep)
    results = backward_from(result, q, k, v)
    require(writes.count >= 3, "It works, but three of the four writes were safe. Keep those.")
    return results


@scenario
def copying_flip(function: Any) -> Results:
    x = leaf(2, 4, 3, 2, 2)
    return backward_from(leaves_untouched(function, x.relu()), x)


def _flip(clips: Tensor, into: Tensor) -> Tensor:
    into[:, 1::2] = clips[:, 1::2].flip(2)
    return into


def _flip_through_data(clips: Tensor) -> Tensor:
    _flip(clips.data, clips.data)
    return clips


_FLIPS = {
    "a good flip": lambda clips: _flip(clips, clips.clone()),
    "a flip that overwrites its input": lambda clips: _flip(clips, clips),
    "a flip through `.data`": _flip_through_data,
    "a flip that flips nothing": lambda clips: clips.clone(),
    "a flip with the right values and the wrong gradient": lambda c: _flip_through_data(c.clone()),
}


@scenario
def real_test(test: Any) -> Results:
    for name, flip in _FLIPS.items():
        try:
            passed = test(flip) is not False
        except (AssertionError, RuntimeError) as error:
            require(name != "a good flip", f"Your test rejects a good flip: {error!r}")
            passed = False
        require(passed == (name == "a good flip"), f"Your test gives the wrong verdict on {name}.")
    return {}


def _changes(model: nn.Module, before: list[Tensor]) -> Results:
    return {"weight changes": [new - old for new, old in zip(model.parameters(), before)]}


def _copy(model: nn.Module) -> list[Tensor]:
    return [parameter.detach().clone() for parameter in model.parameters()]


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
    optimizer, before = torch.optim.SGD(net.parameters(), lr=0.5), _copy(net)
    for _ in range(2):
        function(net, optimizer, torch.randn(5, 4), torch.randint(3, (5,)), alpha)
    return _changes(net, before)


@scenario
def actor_critic(function: Any) -> Results:
    both = nn.ModuleList([nn.Linear(3, 2), nn.Linear(2, 1)])
    optimizers = [torch.optim.SGD(net.parameters(), lr=0.3) for net in both]
    before = _copy(both)
    for _ in range(2):
        function(*both, *optimizers, torch.randn(6, 3), torch.randn(6, 1))
    return _changes(both, before)


@scenario
def straight_through(function: Any) -> Results:
    x = leaf(4, 6)
    return backward_from(leaves_untouched(function, x.sigmoid()), x)


@scenario
def safe_function(function: Any) -> Results:
    x = leaf(3, 4)
    hidden = x * 2
    result = function.apply(hidden)
    require(_saved_by(result), "Backward needs the input, so save it.")
    return backward_from(result + hidden, x)
