"""The wrapper's state_dict, whose keys start with "module.", is loaded into a bare model."""

import torch
from torch import nn

EXPECT = r"Unexpected key\(s\) in state_dict: \"module\."


def setup():
    torch.manual_seed(0)
    return nn.DataParallel(nn.Linear(4, 3).cuda(), device_ids=[0, 1]), nn.Linear(4, 3)


def broken():
    trained, fresh = setup()
    fresh.load_state_dict(trained.state_dict())
    return [fresh.weight.detach()]


def fixed():
    trained, fresh = setup()
    fresh.load_state_dict(trained.module.state_dict())
    return [fresh.weight.detach()]
