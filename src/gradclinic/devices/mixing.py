"""Which calls may mix devices, and what torch says to those that may not."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from .._torch.autograd import running_node
from .._torch.tensors import quiet, tensors_in
from .labels import CPU, Machine, device_name, simulated

# These use only the shape of their other arguments, or copy between devices.
_FOLLOW_THE_FIRST = frozenset(
    """copy_ view_as expand_as reshape_as resize_as_ is_same_size is_set_to result_type
    _has_compatible_shallow_copy_type unflatten_dense_tensors ctc_loss __deepcopy__ module_load
    tensor_split new_tensor new""".split()  # noqa: SIM905
)
_RNNS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_JOINS = ("cat", "concat", "concatenate", "stack", "hstack", "vstack", "dstack")
# The kernel that does the checking, and its arguments: each a position among the call's tensors.
_KERNELS = {
    "linear": ("CUDA_addmm", {2: "self", 0: "mat1", 1: "mat2"}),
    "addmm": ("CUDA_addmm", {0: "self", 1: "mat1", 2: "mat2"}),
    "mm": ("CUDA_mm", {0: "self", 1: "mat2"}),
    "matmul": ("CUDA_mm", {0: "self", 1: "mat2"}),
    "bmm": ("CUDA_bmm", {0: "self", 1: "mat2"}),
    "embedding": ("CUDA__index_select", {1: "self", 0: "index"}),
    "cross_entropy": ("CUDA_nll_loss_forward", {0: "self", 1: "target", 2: "weight"}),
    "nll_loss": ("CUDA_nll_loss_forward", {0: "self", 1: "target", 2: "weight"}),
    "batch_norm": ("CUDA__native_batch_norm", {0: "input", 3: "weight", 1: "running_mean"}),
    "equal": ("CUDA__equal", {0: "self", 1: "other"}),
}
_EXPECTED = "Expected all tensors to be on the same device, but"


def result_devices(
    machine: Machine, name: str, args: Any, tensors: list[Tensor], places: list[int]
) -> list[int]:
    """The device of each result, the last one standing for all that follow.

    Raises where real devices would.
    """
    __tracebackhide__ = True
    if name == "_pack_padded_sequence" and len(places) > 1 and places[-1] != CPU:
        where = device_name(places[-1])
        simulated(
            f"'lengths' argument should be a 1D CPU int64 tensor, but got 1D {where} Long tensor"
        )
    if name in ("_pack_padded_sequence", "_pad_packed_sequence"):
        return [places[0], CPU]  # the lengths stay on the CPU
    if name in ("tensor", "as_tensor", "asarray") and args and not isinstance(args[0], Tensor):
        return [CPU]  # a list of tensors is read as a list of numbers
    if min(places) == max(places) or name in _FOLLOW_THE_FIRST:
        return places[:1]
    if name.startswith(("_foreach_", "_fused_")) and isinstance(args[0], (list, tuple)):
        groups = map(
            tensors_in, zip(*(each for each in args if isinstance(each, (list, tuple)) and each))
        )
        return [_common_device(machine, "foreach", args, group) for group in groups]
    return [_common_device(machine, name, args, tensors)]


def _common_device(machine: Machine, name: str, args: Any, tensors: list[Tensor]) -> int:
    __tracebackhide__ = True
    places, in_backward = [machine.index_of(each) for each in tensors], running_node() is not None
    if in_backward:  # an unlabelled tensor may be a gradient that the engine made
        places = [max(places) if place == CPU else place for place in places]
    with quiet():
        if name in ("__getitem__", "__setitem__"):
            return _indexing(machine, name, args, places[0], in_backward)
        writes_first = name.endswith("_") and not name.endswith("__")
        counted = [
            (position, place)
            for position, (tensor, place) in enumerate(zip(tensors, places))
            if place != CPU
            or name in _JOINS
            or (writes_first and position == 0)
            or not (tensor.dim() == 0 or (name in _RNNS and tensor.dtype == torch.long))
        ]
    if len({place for _, place in counted}) > 1:
        _mismatch(machine, name, tensors, dict(counted))
    return max(places)


def _indexing(machine: Machine, name: str, args: Any, here: int, in_backward: bool) -> int:
    __tracebackhide__ = True
    indices = [index for index in tensors_in(args[1:2]) if index.dim()]
    if name == "__getitem__":
        if not in_backward and any(machine.index_of(i) not in (CPU, here) for i in indices):
            simulated(
                "indices should be either on cpu or on the same device as the indexed tensor "
                f"({device_name(here)})"
            )
    elif indices and isinstance(args[2], Tensor) and args[2].dim() and not in_backward:
        source = machine.index_of(args[2])
        if source != here:
            _two_devices([here, source])
    return here


def _two_devices(places: list[int]) -> NoReturn:
    __tracebackhide__ = True
    first, second = map(device_name, sorted(dict.fromkeys(places), key=lambda p: p == CPU)[:2])
    simulated(f"{_EXPECTED} found at least two devices, {first} and {second}!")


def _mismatch(machine: Machine, name: str, tensors: list[Tensor], places: dict[int, int]) -> None:
    __tracebackhide__ = True
    without_bias = name == "linear" and len(tensors) == 2
    kernel, arguments = _KERNELS.get("mm" if without_bias else name, ("", {}))
    if name in _JOINS:
        kernel, arguments = "CUDA_cat", dict.fromkeys(places, "tensors")
    elif name.startswith("conv") and places.get(0) != places.get(1):
        if CPU in (places.get(0), places.get(1)):
            given, weight = map(machine.type_name, tensors[:2])
            simulated(f"Input type ({given}) and weight type ({weight}) should be the same")
        kernel, arguments = "CUDA__cudnn_convolution", {0: "self", 1: "weight"}
    elif name in _RNNS and places[0] != places[len(tensors) - 1]:
        given, weight = device_name(places[0]), device_name(places[len(tensors) - 1])
        simulated(
            "Input and parameter tensors are not at the same device, found input tensor at "
            f"{given} and parameter tensor at {weight}"
        )
    elif name.startswith("masked_fill") and 1 in places:
        mask, own = device_name(places[1]), device_name(places.get(0, CPU))
        simulated(
            f"expected self and mask to be on the same device, but got mask on {mask} and "
            f"self on {own}"
        )
    checked = [(argument, places[n]) for n, argument in arguments.items() if n in places]
    for argument, place in checked:
        if place != checked[0][1]:
            simulated(
                f"{_EXPECTED} got {argument} is on {device_name(place)}, different from other "
                f"tensors on {device_name(checked[0][1])} (when checking argument in method "
                f"wrapper_{kernel})"
            )
    _two_devices(list(places.values()))
