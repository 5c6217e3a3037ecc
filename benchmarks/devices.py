"""How often virtual GPUs do what torch's CUDA code does, over torch's own operator samples.

    python tests/mock_cuda/launch.py 2 benchmarks/devices.py

It needs `expecttest`. Each sample runs with all tensors on one GPU, and with each in turn stranded
on the CPU or on another GPU. Numbers are also tried as tensors, as in `arange(lengths.max())`.
"""

import collections
import itertools
import re
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import gradclinic

# Private operators, and those that need a library or a result that the mock GPUs lack.
LEFT_OUT = re.compile(
    r"_|torch\.|linalg|fft|special|sparse|to_sparse|jiterator|signal|masked\.|svd|pca|lu|cholesky"
    r"|i?stft|qr|geqrf|ormqr|triangular|pinverse|logdet|matrix_exp|index_put|.*ctc_loss"
)
SAME, WORDING, MISSED, INVENTED, MISPLACED = VERDICTS = (
    "the same device, or the same error",
    "both raise, in other words",
    "only CUDA raises",
    "only virtual GPUs raise",
    "the result is on another device",
)


def samples(op):
    """Arguments as (leaves, structure), a few for each operator that differ in kind."""
    dtype = torch.float32 if op.supports_dtype(torch.float32, "cpu") else torch.int64
    kinds = {}
    for sample in itertools.islice(op.sample_inputs("cpu", dtype), 40):
        options = {name: value for name, value in sample.kwargs.items() if name != "device"}
        leaves, structure = tree_flatten(((sample.input, *sample.args), options))
        tensors = list(filter(torch.is_tensor, leaves))
        if len(tensors) <= 5 and all(tensor.numel() for tensor in tensors):
            kinds.setdefault(tuple((t.dim() > 0, t.dtype) for t in tensors), (leaves, structure))
    for leaves, structure in list(kinds.values())[:4]:
        yield leaves, structure
        for n in [n for n, leaf in enumerate(leaves) if type(leaf) in (int, float)][:2]:
            yield [*leaves[:n], torch.tensor(leaves[n]), *leaves[n + 1 :]], structure


def placements(count):
    yield ["cuda:1"] * count
    for stranded, other in itertools.product(range(count * (count > 1)), ("cpu", "cuda:1")):
        yield [other if n == stranded else "cuda:0" for n in range(count)]


def outcome(function, leaves, structure, places):
    """The results' devices as a list, or the error as a text."""
    places = iter(places)
    moved = [x.detach().clone().to(next(places)) if torch.is_tensor(x) else x for x in leaves]
    args, kwargs = tree_unflatten(moved, structure)
    try:
        return [x.device for x in tree_leaves(function(*args, **kwargs)) if torch.is_tensor(x)]
    except Exception as error:
        return str(error).partition(" [simulated")[0]


def verdict(real, virtual):
    if real == virtual:
        return SAME
    raised = isinstance(real, str), isinstance(virtual, str)
    return {(1, 1): WORDING, (1, 0): MISSED, (0, 1): INVENTED, (0, 0): MISPLACED}[raised]


def comparisons(op, two):
    for (leaves, structure), function in itertools.product(
        samples(op), (op.op, op.inplace_variant)
    ):
        count, call = sum(map(torch.is_tensor, leaves)), (function, leaves, structure)
        if not count or any(
            isinstance(outcome(*call, [place] * count), str) for place in ("cpu", 0)
        ):
            continue  # it has no kernel for one of them, or it is no valid call
        for places in placements(count):
            real = outcome(*call, places)
            with two:
                virtual = outcome(*call, places)
            yield real, virtual


def main():
    warnings.simplefilter("ignore")
    two, found = gradclinic.gpus(2, virtual=True), collections.defaultdict(list)
    for op in op_db:
        for real, virtual in () if LEFT_OUT.match(op.name) else comparisons(op, two):
            found[verdict(real, virtual)].append(op.name.removeprefix("nn.functional."))
    everything = list(itertools.chain(*found.values()))
    print(f"{len(everything)} calls of {len(set(everything))} operators, torch {torch.__version__}")
    for text in VERDICTS:
        names = sorted(set(found[text])) if text not in (SAME, WORDING) else []
        print(f"{len(found[text]):6}  {text}", *names, sep="  ")


if __name__ == "__main__":
    main()
