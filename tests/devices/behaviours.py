"""Expressions that must have the same outcome on a virtual GPU as on a real one."""

import copy
import io
import re

import torch
import torch.nn.functional as F
from support import attempt
from torch import nn
from torch.nn.parallel import comm
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

EXPRESSIONS = """\
gpu(2) + cpu(2)
cpu(2) + gpu(2)
cpu(2) + gpu()
gpu(2) + cpu()
cpu() + gpu()
cpu().add_(gpu())
gpu(2).add_(cpu(2))
torch.cat([gpu(2), cpu(2)])
torch.cat([cpu(2), gpu(2)])
torch.stack([gpu(), cpu()])
gpu(2, 2) @ cpu(2, 2)
torch.bmm(gpu(1, 2, 2), cpu(1, 2, 2))
nn.Linear(2, 2).cuda()(cpu(2, 2))
nn.Linear(2, 2)(gpu(2, 2))
nn.Linear(2, 2, bias=False).cuda()(cpu(2, 2))
nn.Conv2d(1, 4, 5, 3).cuda()(cpu(6, 1, 25, 25))
nn.Conv2d(1, 1, 1)(gpu(1, 1, 2, 2))
nn.Embedding(2, 2).cuda()(index(2))
nn.BatchNorm1d(2).cuda()(cpu(2, 2))
nn.LSTM(2, 2).cuda()(cpu(2, 2, 2))
nn.LSTM(2, 2).cuda()(gpu(2, 2, 2))
F.cross_entropy(gpu(2, 2), index(2))
F.mse_loss(gpu(2), cpu(2))
gpu(2)[index(1)]
cpu(2)[index(1).cuda()]
cpu(2)[index(1).cuda()[0]]
gpu(2).__setitem__(slice(2), cpu(2))
cpu(2).__setitem__(slice(2), gpu(2))
gpu(2).__setitem__(index(2), cpu(2))
gpu(2).masked_fill(cpu(2) > 0, 0)
torch.where(gpu(2) > 0, cpu(), gpu(2))
torch.equal(gpu(2), cpu(2))
cpu(2).copy_(gpu(2))
gpu(2).max(0)
gpu(2).numpy()
gpu(2).numpy(force=True).shape
gpu(2).pin_memory()
cpu(2).pin_memory().is_pinned()
torch.zeros(2, pin_memory=True).is_pinned()
next(iter(torch.utils.data.DataLoader(cpu(4), 2, pin_memory=True))).is_pinned()
pack_padded_sequence(gpu(2, 2, 2), torch.tensor([2, 1]).cuda())
pad_packed_sequence(pack_padded_sequence(gpu(2, 2, 2), torch.tensor([1, 2]), enforce_sorted=False))
torch.tensor(gpu(2))
torch.tensor([gpu(), gpu()])
torch.as_tensor(gpu(2))
torch.as_tensor(gpu(2), device="cpu")
gpu(2).new_tensor([1.0])
gpu(2).new_zeros(2, device="cpu")
torch.zeros_like(gpu(2))
torch.arange(3, device=0)
cpu(2).type_as(gpu(2))
cpu(2).to(gpu(2).double())
cpu(2).to(0, torch.float16)
gpu(2).to("meta")
gpu(2).type()
gpu(2).type(torch.FloatTensor)
cpu(2).type("torch.cuda.LongTensor")
torch.cuda.FloatTensor(2)
isinstance(gpu(2), torch.cuda.FloatTensor)
torch.broadcast_tensors(gpu(2), cpu(2))
torch.tensor_split(gpu(4), torch.tensor([1]))
torch._foreach_add([gpu(2), cpu(2)], 1.0)
torch._foreach_add([gpu(2)], [cpu(2)])
torch.func.vmap(torch.sin)(gpu(2))
gpu(2, 2).to_sparse()
copy.deepcopy(nn.BatchNorm1d(2).cuda()).state_dict()["running_mean"]
reloaded(gpu(2))
reloaded(gpu(2), map_location="cpu")
reloaded(cpu(2), map_location="cuda:0")
reloaded(cpu(2), map_location=lambda storage, _: storage.cuda(0))
torch.randn(2, device="cuda", generator=torch.Generator())
setattr(nn.Parameter(gpu(2)), "grad", cpu(2))
torch.autograd.grad((x := gpu(2).requires_grad_()).sum(), x)
repr(torch.ones(2).cuda())
[(piece._is_view(), piece) for piece in comm.scatter(gpu(5, 2), [0, 0])]
[(piece._is_view(), piece) for piece in comm.scatter(cpu(5, 2), [0, 0])]
comm.gather([gpu(2, 2), gpu(1, 2)], 0, "cpu")
comm.gather([gpu(2, 2), gpu(2, 3)], 0, 0)
comm.gather([gpu(2, 2), gpu(2)], 0, 0)
comm.broadcast_coalesced([cpu(2)], [0, 0])
[b._version for a, b in comm.broadcast_coalesced([gpu(2), gpu(3)], [0, 0]) if a.add_(1) is a]
nn.DataParallel(nn.Linear(2, 2).cuda(), [0, 0])(gpu())
""".splitlines()


def reloaded(tensor, **options):
    file = io.BytesIO()
    torch.save(tensor, file)
    file.seek(0)
    return torch.load(file, **options)


NAMES = {
    "cpu": lambda *shape: torch.randn(shape),
    "gpu": lambda *shape: torch.randn(shape).cuda(),
    "index": lambda count: torch.zeros(count, dtype=torch.long),
    "reloaded": reloaded,
    "pack_padded_sequence": pack_padded_sequence,
    "pad_packed_sequence": pad_packed_sequence,
    **{"torch": torch, "nn": nn, "F": F, "comm": comm, "copy": copy},
}


def describe(value):
    if torch.is_tensor(value):
        return f"{value.dtype} {tuple(value.shape)} on {value.device}"
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(describe, value))}]"
    return repr(value)


def outcomes(expressions=EXPRESSIONS):
    """One entry for each expression: its result's type and place, or its error."""
    entries = []
    for expression in expressions:
        result, error = attempt(lambda expression=expression: eval(expression, dict(NAMES)))
        text = f"{type(error).__name__}: {error}" if error else describe(result)
        entries.append(
            f"{expression}\n    {re.sub(r' .simulated by.*', '', text).splitlines()[0]}\n"
        )
    return "".join(entries)
