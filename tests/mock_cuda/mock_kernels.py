"""Arithmetic for the mock GPUs.

Each operation runs twice. Torch's CUDA kernel checks the arguments and makes the results, but its
launches do nothing. The CPU kernel then finds the values, in the same memory.
"""

import functools
import threading
import warnings
from numbers import Number

import torch
from cuda_only import CUDA_ONLY
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

library = torch.library.Library("aten", "IMPL")
thread, one_at_a_time = threading.local(), threading.RLock()

NO_ARITHMETIC = {"empty", "empty_strided", "set_", "resize_", "record_stream", "is_set_to"}
NO_ARITHMETIC |= {"_local_scalar_dense", "_efficientzerotensor", "_cudnn_rnn_flatten_weight"}
# The CUDA kernels of these read their own results back, or need a compiler or an algorithm.
# They are run only to let them raise about mixed devices.
CPU_ALONE = tuple(
    """convolution nonzero masked_select unique _unique bincount equal repeat_interleave prod
    embedding_dense_backward linalg_ _linalg_ pow.Scalar normal.Tensor _to_sparse _cudnn_rnn
    """.split()  # noqa: SIM905
)


def on_cpu(thing):
    """A CPU tensor in the same memory."""
    if isinstance(thing, torch.device) and thing.type == "cuda":
        return torch.device("cpu")
    if not isinstance(thing, torch.Tensor) or not thing.is_cuda:
        return None if isinstance(thing, torch._C.Generator) else thing
    memory = thing.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), torch.device("cpu"), memory.nbytes()
    )
    alias = torch.empty(0, dtype=thing.dtype, device="cpu")
    return alias.set_(memory, thing.storage_offset(), thing.shape, thing.stride())


def tensors(*things):
    return [thing for thing in tree_leaves(things) if isinstance(thing, torch.Tensor)]


def on_the_cpu(op, device, args, kwargs):
    function = CUDA_ONLY.get(op.overloadpacket.__name__, op)
    random = torch.Tag.nondeterministic_seeded in op.tags
    with torch.random.fork_rng([], enabled=random):
        if random:  # seeded from the device's own generator, so the CPU's does not move
            generator = kwargs.get("generator") or torch.cuda.default_generators[device.index or 0]
            generator.set_offset(generator.get_offset() + 4)
            seed = hash((generator.initial_seed(), generator.get_offset()))
            torch.default_generator.manual_seed(seed % 2**32)
        return function(*tree_map(on_cpu, args), **tree_map(on_cpu, kwargs))


def run(op, real, targets, args, kwargs):
    devices = {tensor.device for tensor in tensors(args, kwargs)}
    device = next((each for each in devices if each.type == "cuda"), kwargs.get("device"))
    if op.__name__.startswith(CPU_ALONE) and not targets:
        if len(devices) > 1:
            real()
        values = on_the_cpu(op, device, args, kwargs)
        return tree_map_only(torch.Tensor, lambda value: value.to(device), values)

    before = [on_cpu(target).clone() for target in targets]
    thread.in_cuda_kernel = True
    try:
        results = real()
    finally:
        thread.in_cuda_kernel = False
    for target, old in zip(targets, before):  # the kernel's plain copies did happen
        if target.shape == old.shape and 0 not in target.stride():
            on_cpu(target).copy_(old)
    for result, value in zip(
        tree_leaves(results), tree_leaves(on_the_cpu(op, device, args, kwargs))
    ):
        made = isinstance(result, torch.Tensor) and not any(result is each for each in targets)
        if made and value is not None and value.numel() and result.numel():
            on_cpu(result).copy_(value)
    return results


def kernel_for(op):
    arguments, original = op._schema.arguments, torch.library.get_kernel(op, "CUDA")
    written = [each.name for each in arguments if each.alias_info and each.alias_info.is_write]

    def call_original(keys, args, kwargs):
        """Python is handed the 2 of `x * 2` as a number, and must hand it back as a tensor."""
        args = list(args)
        for n, (argument, value) in enumerate(zip(arguments, args)):
            if isinstance(value, Number) and isinstance(argument.type, torch.TensorType):
                kind = torch.result_type(tensors(args)[0], value)
                args[n] = torch.ones((), dtype=kind, device="cpu")
        return original.call_boxed(keys, *args, **kwargs)

    def kernel(keys, *args, **kwargs):
        real = functools.partial(call_original, keys, args, kwargs)
        with torch._C.DisableTorchFunction(), one_at_a_time:
            if getattr(thread, "in_cuda_kernel", False) and not op.__name__.startswith(CPU_ALONE):
                return real()
            given = {each.name: value for each, value in zip(arguments, args)} | kwargs
            return run(op, real, tensors([given.get(name) for name in written]), args, kwargs)

    return kernel


def override_kernels():
    names = torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")
    with warnings.catch_warnings(action="ignore"):  # about overriding
        for full in {*names, "aten::copy_", "aten::convolution"}:
            space, _, name = full.partition("::")
            name, _, overload = name.partition(".")
            if space == "aten" and name not in NO_ARITHMETIC:
                op = getattr(getattr(torch.ops.aten, name), overload or "default")
                if not op.is_view:
                    library.impl(op, kernel_for(op), "CUDA", with_keyset=True)


def install():
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)
    override_kernels()
