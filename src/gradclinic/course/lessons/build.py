"""Scenarios for notebook 12. Each holds the learner's model of autograd against torch."""

import functools
import itertools
from typing import Any

import numpy
import torch
from torch import Tensor

from ..content import define, source_of
from .common import (
    Results,
    Wrong,
    leaf,
    require,
    scenario,
)

_ALIASES = {"slice": "{}[:2]", "detach": "{}.detach()", "data": "{}.data", "clone": "{}.clone()"}
_OPERATIONS = {"double": "x * 2", "exp": "x.exp()", "sin": "x.sin()"}


@functools.cache
def _solved(name: str) -> Any:
    return define(name, source_of(name))


def _same(program: str, ours: Any, theirs: Tensor) -> None:
    text = f"After `{program}`, torch has "
    version = ours.version()
    require(version == theirs._version, f"{text}version {theirs._version}, and you have {version}.")
    right, got = (numpy.round(each, 2).tolist() for each in (theirs.numpy(), ours.values))
    require(numpy.allclose(ours.values, theirs.numpy()), f"{text}{right}, and you have {got}.")


@scenario
def build_counter(kind: Any) -> Results:
    theirs = torch.randn(3).double()
    memory = theirs.numpy().copy()
    ours, other = kind(memory), kind(memory.copy())
    for number in (1, 0, 2):
        ours.add_(number)
        _same(f"t.add_({number})", ours, theirs.add_(number))
    require(numpy.array_equal(memory, ours.values), "`add_` should write into the old array.")
    require(other.version() == 0, "A write to one tensor moved the counter of an unrelated one.")
    shared = kind(memory, ours.counter)
    ours.add_(1)
    require(shared.version() == 4, "Two tensors that are given one counter do not count together.")
    return {}


@scenario
def build_aliases(function: Any) -> Results:
    for kind, code in _ALIASES.items():
        t = torch.randn(3).double()
        ours = _solved("build-counter")(t.numpy().copy())
        ours.add_(1)
        alias, theirs = function(ours, kind), eval(code.format("t"), {"t": t.add_(1)})
        require(hasattr(alias, "add_"), f'For "{kind}", it should return a `Tensor`.')
        try:
            build_counter(type(alias))
        except Wrong:
            raise Wrong("This builds on your `Tensor`, so solve that exercise first.") from None
        alias.add_(1)
        program = f"t.add_(1); a = {code.format('t')}; a.add_(1)"
        _same(f"{program}; a", alias, theirs.add_(1))
        _same(f"{program}; t", ours, t)
    return {}


@scenario
def build_saved(kind: Any) -> Results:
    for before, after in itertools.product((0, 1), repeat=2):
        tensor = _solved("build-counter")(numpy.ones(3))
        for _ in range(before):
            tensor.add_(1)
        kept = kind(tensor)
        for _ in range(after):
            tensor.add_(0)
        try:
            values = kept.read()
        except RuntimeError as error:
            if not after:
                raise Wrong("It raises, though nothing was written after the save.") from error
            continue
        require(not after, "After a later `add_(0)`, torch raises. Your `read` does not.")
        shares = isinstance(values, numpy.ndarray) and numpy.shares_memory(values, tensor.values)
        require(shares, "`read` should return the tensor's own array, and not a copy.")
    return {}


def _outcome(backward: Any) -> list[float] | str:
    try:
        return [round(float(each), 4) for each in backward()]
    except RuntimeError:
        return "an error"


def _compare_backward(function: Any, name: str, kind: str, target: str) -> None:
    source, arrives = leaf(3).double(), torch.randn(3).double()
    program = f"y = {_OPERATIONS[name]}; {_ALIASES[kind].format(target)}.add_(1)"
    theirs: dict[str, Any] = {"x": source.clone()}
    exec(program, theirs)
    right = _outcome(lambda: torch.autograd.grad(theirs["y"], source, arrives)[0])
    x = _solved("build-counter")(source.detach().numpy().copy())
    y, backward = function(name, x)
    _solved("build-aliases")({"x": x, "y": y}[target], kind).add_(1)
    got = _outcome(lambda: backward(arrives.numpy()))
    require(got == right, f"After `{program}`, torch's backward gives {right}, and yours {got}.")


@scenario
def build_nodes(function: Any) -> Results:
    for name, kind, target in itertools.product(_OPERATIONS, reversed(_ALIASES), "xy"):
        _compare_backward(function, name, kind, target)
    return {}
