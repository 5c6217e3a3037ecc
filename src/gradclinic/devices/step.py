"""One forward pass of `nn.DataParallel`, taken apart and recorded as plain data."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import parallel_apply

from .gpus import kind_in_use

_MODULE_INTERNALS = frozenset(vars(nn.Module()))


class LeftBehind(NamedTuple):
    path: str
    device: str
    advice: str


@dataclass
class Column:
    device: str
    used: bool = False
    shard: list[str] = field(default_factory=list)
    output: list[str] = field(default_factory=list)
    error: str | None = None


@dataclass
class Step:
    kind: str
    inputs: list[str]
    columns: list[Column]
    parameters: tuple[int, int]  # how many tensors, how many bytes
    buffers: tuple[int, int]
    left_behind: list[LeftBehind]
    output: list[str] = field(default_factory=list)
    error: str | None = None


def run_step(model: Any, args: Any, kwargs: Any, word: Callable[[Exception], str]) -> Step:
    wrapper = _wrapper(model)
    module, devices = wrapper.module, wrapper.device_ids
    step = Step(
        kind_in_use(),
        _arguments(module, args, kwargs),
        [Column(f"cuda:{device}") for device in devices],
        _count(module.parameters()),
        _count(module.buffers()),
        list(_left_behind(module)),
    )
    shards, keywords = wrapper.scatter(args, kwargs, devices)
    if not shards:
        shards, keywords = ((),), ({},)
    outputs = []
    with _undoing(module, devices):
        replicas = wrapper.replicate(module, devices[: len(shards)]) if devices[1:] else [module]
        for column, device, replica, shard, named in zip(
            step.columns, devices, replicas, shards, keywords
        ):
            column.used, column.shard = True, _arguments(module, shard, named)
            try:
                outputs += parallel_apply([replica], [shard], [named], [device])
                column.output = list(_describe("", outputs[-1]))
            except Exception as error:
                column.error = word(error).rpartition("\n")[2]
    if len(outputs) < len(replicas):
        step.error = "not reached: a replica failed"
        return step
    try:
        gathered = wrapper.gather(outputs, wrapper.output_device) if devices[1:] else outputs[0]
        step.output = list(_describe("", gathered))
    except Exception as error:
        step.error = word(error)
    return step


def _wrapper(model: Any) -> Any:
    if not isinstance(model, nn.Module):
        raise TypeError(f"device_map() needs a module first, but got {type(model).__name__}.")
    if not torch.cuda.is_available() or getattr(model, "device_ids", None) == []:
        raise RuntimeError(
            "device_map() needs GPUs. Build and map the model in `with gradclinic.gpus(2):`."
        )
    wrapper = model if isinstance(model, nn.DataParallel) else nn.DataParallel(model)
    for name, tensor in (*wrapper.module.named_parameters(), *wrapper.module.named_buffers()):
        if tensor.device != wrapper.src_device_obj:
            raise RuntimeError(
                f"DataParallel needs the model on {wrapper.src_device_obj} (device_ids[0]), but "
                f"{name} is on {tensor.device}. Call `.to('{wrapper.src_device_obj}')` on it first."
            )
    return wrapper


@contextlib.contextmanager
def _undoing(module: nn.Module, devices: list[int]) -> Iterator[None]:
    """The first replica works on the model's own buffers, and a picture should not train them."""
    before = [(buffer, buffer.detach().clone()) for buffer in module.buffers()]
    try:
        with torch.random.fork_rng(devices=sorted(set(devices))):
            yield
    finally:
        for buffer, values in before:
            buffer.data.copy_(values)


def _count(tensors: Iterable[Tensor]) -> tuple[int, int]:
    sizes = [tensor.numel() * tensor.element_size() for tensor in tensors]
    return len(sizes), sum(sizes)


def _arguments(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> list[str]:
    parameters = inspect.signature(module.forward).parameters.values()
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    names += [f"argument {n}" for n in range(len(names), len(args))]
    named = [*zip(names, args), *kwargs.items()]
    return [line for name, value in named for line in _describe(name, value)]


def _items(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, dict):
        return [(f"[{key!r}]", item) for key, item in value.items()]
    if isinstance(value, (list, tuple, set)):
        return [(f"[{n}]", item) for n, item in enumerate(value)]
    return []


def _contents(path: str, value: Any, depth: int = 4) -> Iterator[tuple[str, Any]]:
    items = _items(value) if depth else []
    if not items:
        yield path, value
    for key, item in items:
        yield from _contents(path + key, item, depth - 1)


def _describe(name: str, value: Any) -> Iterator[str]:
    contents = list(_contents(name, value))
    if not any(isinstance(item, Tensor) for _, item in contents):
        contents = [(name, value)]
    for path, item in contents:
        label = f"`{path}` " if path else ""
        if isinstance(item, Tensor):
            yield f"{label}{tuple(item.shape)} on {item.device}"
        else:
            yield f"{label}{type(item).__name__}, not split"


def _left_behind(model: nn.Module) -> Iterator[LeftBehind]:
    """What a replica shares with the original, because replication copies attributes shallowly."""
    for prefix, module in model.named_modules():
        for name, value in vars(module).items():
            rebuilt = isinstance(module, nn.RNNBase) and name.startswith("_flat_weight")
            if name not in _MODULE_INTERNALS and not rebuilt:
                for path, item in _contents(f"{prefix}.{name}".lstrip("."), value):
                    if found := _diagnose(path, item, model):
                        yield found


def _diagnose(path: str, item: Any, model: nn.Module) -> LeftBehind | None:
    if isinstance(item, Tensor):
        fix = (
            "Keep it in an `nn.ParameterList`."
            if isinstance(item, nn.Parameter)
            else ("Use `register_buffer`, or move it with `.to(x.device)` where it is used.")
        )
        return LeftBehind(path, str(item.device), f"is a plain tensor attribute. {fix}")
    if isinstance(item, nn.Module):
        fix = "is a module in a plain container. Use `nn.ModuleList` or `nn.ModuleDict`."
        return LeftBehind(path, _home(item, model), fix)
    if (owner := _bound_to(item)) is not None:
        fix = (
            "is a stored method or closure, bound to the original module, so every replica uses "
            "the original's weights. Store a name or a flag, and look the method up in `forward`."
        )
        return LeftBehind(path, _home(owner, model), fix)
    return None


def _bound_to(item: Any) -> nn.Module | None:
    if isinstance(item, functools.partial):
        candidates = [_bound_to(item.func), item.func, *item.args]
    elif inspect.isfunction(item):
        candidates = list(inspect.getclosurevars(item).nonlocals.values())
    else:
        candidates = [item.__self__] if inspect.ismethod(item) else []
    return next((each for each in candidates if isinstance(each, nn.Module)), None)


def _home(module: nn.Module, model: nn.Module) -> str:
    tensors = (*module.parameters(), *module.buffers(), *model.parameters())
    return str(tensors[0].device) if tensors else "the original"
