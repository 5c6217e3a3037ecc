"""Scenarios for notebook 9."""

import contextlib
import io
from typing import Any

import torch
from torch import Tensor, nn

from ..processes import one_rank
from ..recreations import old_ddp
from .common import (
    Results,
    backward_from,
    leaf,
    require,
    scenario,
    tensor_from,
)


@scenario
def rank_loss(function: Any) -> Results:
    weight, x = leaf(4), torch.randn(10, 4)
    shards = x.split([5, 3, 2])
    losses = [tensor_from(function((shard @ weight).square(), len(x), 3)) for shard in shards]
    return backward_from(sum(losses) / len(losses), weight=weight)


@scenario
def two_views(function: Any) -> Results:
    net, exchanges = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)), []

    def exchange(state: Any, bucket: torch.distributed.GradBucket) -> torch.futures.Future[Tensor]:
        exchanges.append(bucket.index())
        done: torch.futures.Future[Tensor] = torch.futures.Future()
        done.set_result(bucket.buffer())
        return done

    with one_rank():
        with contextlib.redirect_stdout(io.StringIO()):  # the lesson says which DDP this is
            wrapped = old_ddp(net)
        wrapped.register_comm_hook(None, exchange)
        results = backward_from(function(wrapped, torch.randn(5, 4), torch.randn(5, 4)), net)
    require(net[1].training, "Keep the model in training mode.")
    require(wrapped.broadcast_buffers, "The task is to leave DDP's settings as they are.")
    require(exchanges, "It runs, but DDP would not average these gradients with the other ranks'.")
    return results
