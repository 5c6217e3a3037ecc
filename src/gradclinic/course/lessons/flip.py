"""Scenarios for notebook 3."""

import inspect
from typing import Any

import torch
from torch import Tensor

from ..content import model
from .common import (
    Results,
    Wrong,
    backward_from,
    leaf,
    require,
    scenario,
)


@scenario
def copying_flip(function: Any) -> Results:
    x = leaf(2, 4, 3, 2, 2)
    given = x.relu()
    before, result = given.detach().clone(), function(given)
    results = backward_from(result, x=x)
    require(torch.equal(given, before), "It writes into its input, which belongs to the caller.")
    return results


@scenario
def repair_flip(kind: Any) -> Results:
    results: Results = {}
    has_flag = "inplace" in inspect.signature(kind).parameters
    for case, frames, flags in (
        ("", 4, {}),
        (" (with `inplace=False`)", 4, {"inplace": False}),
        (" (with 3 frames)", 3, {}),
    ):
        flip = kind(frames, **(flags if has_flag else {}))
        net = model("flip")["resnet"](flip, blocks=(1, 1)).double()
        output = net(torch.randn(12, 3, 16, 16).double())
        results |= {what + case: each for what, each in backward_from(output, net).items()}
    return results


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
            said = test(flip)
            passed = said is None or bool(said)
        except Exception as error:
            if name == "a good flip":
                raise Wrong("Your test rejects a good flip.") from error
            passed = False
        verb = "accepts" if passed else "rejects"
        require(passed == (name == "a good flip"), f"Your test {verb} {name}.")
    return {}
