"""Works out which tensor or argument is behind a device error, or an error under DataParallel.

It looks only once something has raised, at the frames that were running.
"""

import contextlib
import linecache
import re
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.parallel.scatter_gather import scatter

from .._torch.patching import MODULE_CALL, replica_of
from .._torch.tensors import quiet, storage_of, tensors_in
from ..explain.labels import listed
from ..places import LIBRARY, USER, is_ours, origins
from ..records import Site
from .attributes import contents, left_behind
from .gpus import device_of
from .step import named_arguments

MISMATCH = re.compile(
    r"same device|should be the same|same GPU|different GPUs|to be on (the )?(same|GPU|CPU|device)"
    r"|expected device|Expected .* device|must have its parameters and buffers on device"
)
Frames = list[FrameType]  # innermost first


class Culprit(NamedTuple):
    what: str
    sites: list[tuple[str, Site]]
    fix: str


class Split(NamedTuple):
    """One DataParallel call's arguments by name: as given, and as each replica got them."""

    given: dict[str, Any]
    shards: list[dict[str, Any]]
    dim: int


def _site(frame: FrameType, line: int | None = None) -> Site:
    return Site(frame.f_code.co_filename, line or frame.f_lineno, "")


def own_frames(frames: Frames) -> Frames:
    return [frame for frame in frames if origins[frame.f_code.co_filename] in (USER, LIBRARY)]


def refused_at(frames: Frames) -> list[tuple[str, Site]]:
    replica = next(filter(None, map(replica_of, frames)), None)
    return [("raised", _site(each)._replace(replica=replica)) for each in own_frames(frames)[:1]]


def _memory(tensor: Tensor) -> Any:
    with quiet():
        return storage_of(tensor)


def _holds(value: Any, tensor: Tensor) -> bool:
    if isinstance(value, nn.Module):
        return any(_holds(each, tensor) for each in (*value.parameters(), *value.buffers()))
    return isinstance(value, Tensor) and (
        value is tensor or _memory(value) is (_memory(tensor) or 0)
    )


def _inside(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Also the attributes of an ordinary object, into which scatter does not look."""
    for path, item in contents(name, value):
        yield path, item
        if not isinstance(item, (Tensor, nn.Module, type)) and not callable(item):
            for key, attribute in list(getattr(item, "__dict__", {}).items())[:32]:
                yield from contents(f"{path}.{key}", attribute, 2)


def _name(tensor: Tensor, frames: Frames) -> tuple[str, Tensor, FrameType] | None:
    """The user's name for it. For one that has none, a tensor on its line and its device."""
    for frame in own_frames(frames)[:1]:
        words = re.findall(r"\w+", _site(frame).source)
        scope = frame.f_globals | dict(frame.f_locals)
        names = [name for name in dict.fromkeys((*words, *frame.f_locals)) if name in scope]
        found = [
            (path, item, name in words)
            for name in names
            if not name.startswith("_") and not isinstance(scope[name], ModuleType)
            for path, item in _inside(name, scope[name])
            if isinstance(item, Tensor)
        ]
        same = [each for each in found if _holds(each[1], tensor)]
        near = [each for each in found if each[2] and device_of(each[1]) == device_of(tensor)]
        for path, item, _ in same + near * (len(near) == 1):
            return path, item, frame
    return None


def _assigned(name: str, frame: FrameType) -> list[tuple[str, Site]]:
    code, variable = frame.f_code, re.split(r"\W", name)[0]
    for line in range(frame.f_lineno - 1, code.co_firstlineno - 1, -1):
        text = linecache.getline(code.co_filename, line)
        if re.match(rf"\s*(for\s+)?[\w, ()]*\b{variable}\b[\w, ()]*(=[^=]|\bin\b)", text):
            return [("assigned", _site(frame, line))]
    return []


def of_mismatch(frames: Frames, made_at: Callable[[Tensor], Site | None]) -> Culprit | None:
    calls = [
        each for each in frames if is_ours(each) and each.f_code.co_name == "__torch_function__"
    ]
    if not calls:
        return _misplaced_model(frames)
    variables, frames = calls[0].f_locals, frames[frames.index(calls[0]) :]
    operands = tensors_in((*variables["args"], *(variables["kwargs"] or {}).values()))
    places = [device_of(each) for each in operands]
    if len(set(places)) < 2:
        return None
    replica = next(filter(None, map(replica_of, frames)), None)
    home = replica.rpartition(" ")[2] if replica else min(p for p in places if p != "cpu")
    with quiet():
        strays = [each for each, place in zip(operands, places) if place != home]
        stray = max(strays, key=lambda each: each.dim() > 0)
    there, named, sites = device_of(stray), _name(stray, frames), refused_at(frames)
    models = [each.f_locals["self"] for each in frames if each.f_code is MODULE_CALL]
    label = f"`{named[0]}`" if named else "A tensor on this line"
    facts = f"is on {there}, and meets a tensor on {home}"
    if replica and models and (found := _left_behind(stray, models[-1], frames, home)):
        return Culprit(
            f"`{found.path}` {facts}. Replication has left it behind.",
            sites,
            f"`{found.path}` {found.advice}",
        )
    for path, each in (
        pair for model in models[-1:] for pair in model.state_dict(keep_vars=True).items()
    ):
        if _holds(each, stray):
            fix = f'Move the whole model, after all of its layers exist: `model.to("{home}")`.'
            return Culprit(f"The model's `{path}` {facts}.", sites, fix)
    if models and (found := _left_behind(stray, models[-1], frames, home)):
        return Culprit(
            f"`{found.path}` {facts}. Moving the model does not move it.",
            sites,
            f"`{found.path}` {found.advice}",
        )
    made = made_at(named[1] if named else stray)
    if made and made.replica and not replica:
        what = f"{label} {facts}. It was made in {made.replica}, and did not come through gather"
        fix = (
            "Return it from `forward`, so that it is gathered. Moving it would end the error, but "
            "it holds only that replica's part of the batch."
        )
        return Culprit(f"{what}: a hook or an attribute kept it.", [("made", made), *sites], fix)
    origin = [("made", made)] if made else _assigned(named[0], named[2]) if named else []
    fix = (
        "Make it with `device=x.device`, or move it with `.to(x.device)` and keep the result, "
        "where `x` is the tensor that it meets."
    )
    return Culprit(f"{label} {facts}.", origin + sites, fix)


def _left_behind(stray: Tensor, model: nn.Module, frames: Frames, home: str) -> Any:
    """The attribute that is the tensor, or else one that the running code has used."""
    candidates = [each for each in left_behind(model) if each.device != home]
    used = {name for frame in own_frames(frames) for name in frame.f_code.co_names}
    exact = (each for each in candidates if _holds(each.item, stray))
    near = (each for each in candidates if each.attribute in used)
    return next(exact, None) or next((e for e in near if e.device == device_of(stray)), None)


def _misplaced_model(frames: Frames) -> Culprit | None:
    wrapper = frames[0].f_locals.get("self")
    if isinstance(wrapper, nn.DataParallel):
        home = str(wrapper.src_device_obj)
        for path, each in wrapper.module.state_dict(keep_vars=True).items():
            if device_of(each) != home:
                what = f"`{path}` is on {device_of(each)}, and DataParallel copies from {home}."
                fix = f'Call `.to("{home}")` on the model, or put its device first in `device_ids`.'
                return Culprit(what, refused_at(frames), fix)
    return None


def of_split(split: Split, replica: int, error: Exception) -> list[tuple[str, str]]:
    """What scatter did to this replica's arguments that may be to blame, each with its fix."""
    shard, found = split.shards[replica], []
    if missing := [f"`{name}`" for name in split.given if name not in shard]:
        kept = ", ".join(f"`{name}`" for name in shard)
        what = (
            f"The batch has fewer rows than there are devices, so this replica got no "
            f"{', '.join(missing)}. It ran because {kept} was copied to every device."
        )
        return [(what, "Pass all arguments by position, or drop the short batch (`drop_last`).")]
    whole = {
        path: item for name, value in split.given.items() for path, item in contents(name, value)
    }
    sizes = [_rows(item, split.dim) for item in whole.values() if _rows(item, split.dim)]
    for path, item in (pair for name, value in shard.items() for pair in contents(name, value)):
        before = whole.get(path)
        if isinstance(item, Tensor) and isinstance(before, Tensor):
            if _rows(before, split.dim) != sizes[0]:
                what = f"Scatter cut `{path}` from {tuple(before.shape)} to {tuple(item.shape)}"
                fix = "Make it a buffer, build it inside `forward`, or give it a batch dimension."
                found.append((f"{what}, though it has not the batch's {sizes[0]} rows.", fix))
            elif device_of(before) == "cpu" and _wanted_on_cpu(path, item, str(error)):
                what = f"Scatter moved `{path}` from the CPU to {device_of(item)}."
                found.append((what, "Call `.cpu()` on it inside `forward`."))
        elif any(isinstance(each, Tensor) for _, each in _inside(path, item)):
            what = f"`{path}` is a {type(item).__name__}, into which scatter does not look."
            fix = "Pass its tensors as arguments, or in a dict, a list or a named tuple."
            found.append((f"{what} Every replica got all of it, where it was.", fix))
    return found


def _wanted_on_cpu(path: str, tensor: Tensor, message: str) -> bool:
    if "'lengths' argument should be a 1D CPU" in message:
        return tensor.dim() == 1 and not tensor.is_floating_point()
    return bool(re.search(rf"\b{re.escape(path)}\b.*CPU", message))


def summary(split: Split, replica: int) -> str:
    pairs = (
        pair for name, value in split.shards[replica].items() for pair in contents(name, value)
    )
    shapes = [f"`{path}` {tuple(item.shape)}" for path, item in pairs if isinstance(item, Tensor)]
    given = listed(shapes, 5) or "no tensor"
    return f"Scatter cuts along dimension {split.dim}, and gave this replica {given}."


def _rows(item: Any, dim: int) -> int:
    return item.size(dim) if isinstance(item, Tensor) and -item.dim() <= dim < item.dim() else 0


def of_scatter(module: nn.Module, args: Any, kwargs: Any, devices: Any, dim: int) -> Culprit | None:
    for name, value in named_arguments(module, args, kwargs).items():
        with contextlib.suppress(Exception):
            scatter(value, devices, dim)
            continue
        kind = type(value).__name__
        fix = f"Give it a dimension {dim} of the batch's size, or pass a Python number."
        if not isinstance(value, Tensor):
            fix = "Pass plain tensors, such as a padded batch, and build it inside `forward`."
        return Culprit(f"Scatter cannot split `{name}`, a {kind}, along dimension {dim}.", [], fix)
    return None


def of_gather(outputs: list[Any], dim: int) -> Culprit | None:
    parts = [dict(contents("output", output)) for output in outputs]
    for path, first in parts[0].items():
        each = [part.get(path) for part in parts]
        if first is not None and not isinstance(first, Tensor):
            what = f"`{path}` is a {type(first).__name__}, and gather can join only tensors."
            return Culprit(
                what, [], "Return it as a tensor on the replica's device, or leave it out."
            )
        shapes = [tuple(item.shape) if isinstance(item, Tensor) else None for item in each]
        if len({shape and shape[:dim] + shape[dim + 1 :] for shape in shapes}) > 1:
            what = f"`{path}` has the shapes {listed(list(map(str, shapes)), 4)} in the replicas."
            fix = (
                f"Only dimension {dim} may differ. Pad each to a size that the batch decides, "
                "as `total_length=` does in `pad_packed_sequence`."
            )
            return Culprit(f"{what} Gather cannot join them.", [], fix)
    return None
