"""An ordinary FSDP step: weights are freed after forward and gathered again before backward."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def run():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        grads = []
        for sharded in (False, True):
            torch.manual_seed(0)
            model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
            for part in (model[0], model[2], model) if sharded else ():
                fully_shard(part, mesh=init_device_mesh("cpu", (1,)))
            model(torch.randn(3, 4)).square().sum().backward()
            grads.append([p.grad.full_tensor() if sharded else p.grad for p in model.parameters()])
        assert all(map(torch.equal, *grads))
        return grads[1]
    finally:
        dist.destroy_process_group()
