"""What a replica shares with the original, because replication copies attributes shallowly."""

import functools
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._torch.tensors import state_of
from .gpus import device_of


class LeftBehind(NamedTuple):
    path: str
    device: str
    advice: str


def _items(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, dict):
        return [(f"[{key!r}]", item) for key, item in value.items()]
    if isinstance(value, (list, tuple, set)):
        return [(f"[{n}]", item) for n, item in enumerate(value)]
    return []


def contents(path: str, value: Any, depth: int = 4) -> Iterator[tuple[str, Any]]:
    items = _items(value) if depth else []
    if not items:
        yield path, value
    for key, item in items:
        yield from contents(path + key, item, depth - 1)


def left_behind(model: nn.Module) -> Iterator[LeftBehind]:
    for prefix, module in model.named_modules():
        for name, value in state_of(module)[-1].items():
            for path, item in contents(f"{prefix}.{name}".lstrip("."), value):
                if found := _diagnose(path, item, model):
                    yield found


def _diagnose(path: str, item: Any, model: nn.Module) -> LeftBehind | None:
    if isinstance(item, Tensor):
        fix = (
            "Keep it in an `nn.ParameterList`."
            if isinstance(item, nn.Parameter)
            else ("Use `register_buffer`, or move it with `.to(x.device)` where it is used.")
        )
        return LeftBehind(path, device_of(item), f"is a plain tensor attribute. {fix}")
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
    return device_of(tensors[0]) if tensors else "the original"
