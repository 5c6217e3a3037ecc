"""An autograd graph as plain data, whether it is intact, stale or freed."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from .._torch import autograd
from .._torch.autograd import Node
from .._torch.tensors import base_of, place_of, quiet, serial_of, storage_of, version_of
from .memory import Slot
from .names import Namer
from .nodes import NodeRecord, node_of
from .recorder import Recorder
from .records import Write
from .sites import Locator, Site


class Kept(NamedTuple):
    """One saved tensor. Only `slot` is known of one that hooks have packed or backward freed."""

    slot: str
    shape: tuple[int, ...] | None = None
    version: int | None = None
    expected: int | None = None  # set if the counter has moved since the save
    changed: bool = False  # the values changed and autograd does not notice
    written: Site | None = None
    storage: int | None = None
    nbytes: int = 0  # of the whole storage, since all of it stays alive
    is_parameter: bool = False
    neighbour: str | None = None  # what was written, if that shares only the counter

    @property
    def spoiled(self) -> bool:
        return self.changed or self.expected is not None


@dataclass
class Op:
    """One node. A leaf has a shape, and its name is the tensor's."""

    name: str
    order: int = 0
    inputs: list[int] = field(default_factory=list)
    leaf_shape: tuple[int, ...] | None = None
    kept: list[Kept] = field(default_factory=list)
    freed: bool = False
    site: Site | None = None
    blamed: bool = False  # a trace found a conflict here


class Graph(NamedTuple):
    ops: list[Op]  # the output's own node is first
    output_shape: tuple[int, ...]

    def fault(self) -> int | None:
        """The node that a trace blamed, or else the spoiled one that backward reaches first."""
        spoiled = [n for n, op in enumerate(self.ops) if any(kept.spoiled for kept in op.kept)]
        return max(spoiled, key=lambda n: (self.ops[n].blamed, self.ops[n].order), default=None)


def require_graph(output: Any, caller: str) -> Tensor:
    if not isinstance(output, Tensor):
        hint = " Pick one of its tensors." if isinstance(output, (tuple, list, dict)) else ""
        raise TypeError(
            f"{caller} needs a tensor that your model computed, such as the loss, "
            f"but got {type(output).__name__}.{hint}"
        )
    if output.grad_fn is None:
        raise ValueError(
            f"{caller} needs a tensor with a graph, but this one has no grad_fn. Pass a result "
            "computed from something that requires grad, such as the loss, outside `no_grad` and "
            "before any `.detach()`."
        )
    return output


def snapshot(output: Tensor, recorder: Recorder | None = None) -> Graph:
    autograd.require_supported_torch()
    with quiet():
        root = node_of(output)
        if recorder is not None and recorder.active:
            recorder.nodes.settle([root])
        names = Namer(recorder.locator if recorder else Locator()).all_names()
        nodes = {node: number for number, node in enumerate(autograd.walk([root]))}
        ops = []
        for node in nodes:
            if autograd.is_leaf_node(node):
                leaf = node.variable
                ops.append(Op(names.get(place_of(leaf), "leaf"), leaf_shape=tuple(leaf.shape)))
                continue
            record = recorder.nodes.record_of(node) if recorder else None
            op = Op(type(node).__name__, autograd.sequence_number(node))
            op.inputs = [nodes[source] for source in autograd.inputs_of(node)]
            op.kept, op.freed = _kept(node, record), autograd.is_freed(node)
            if record is not None:
                op.site, op.blamed = record.site, bool(record.conflicts)
            ops.append(op)
        return Graph(ops, tuple(output.shape))


def _kept(node: Node, record: NodeRecord | None) -> list[Kept]:
    slots = {slot.save.slot: slot for slot in record.slots} if record else {}
    tensors = autograd.saved_tensors(node)
    if autograd.custom_function(node):
        tensors += autograd.context_tensors(node)
    kept = {}
    for name, tensor in tensors:
        if tensor is None:
            kept[name] = Kept(name)
            continue
        checked = not name.startswith("ctx.")
        expected = autograd.expected_version(node, name, tensor) if checked else None
        slot, storage, base = slots.get(name), storage_of(tensor), base_of(tensor)
        write = slot and (slot.changed_by if expected is None else slot.bumped_by)
        kept[name] = Kept(
            name,
            () if tensor.is_nested else tuple(tensor.shape),
            version_of(tensor),
            expected,
            bool(write and expected is None and not autograd.saved_but_unused(node, name)),
            write.site if write else None,
            None if storage is None else serial_of(storage),
            0 if storage is None else storage.nbytes(),
            base.is_leaf and base.requires_grad,
            _neighbour(slot, write) if slot and write and expected is not None else None,
        )
    for conflict in record.conflicts if record else ():  # still known once the node is freed
        save = conflict._save
        if save.slot not in kept or not kept[save.slot].spoiled:
            expected = None if conflict.silent else save.version
            kept[save.slot] = Kept(
                save.slot,
                tuple(save.shape),
                conflict._version,
                expected,
                conflict.silent,
                conflict.written,
            )
    return list(kept.values())


def _neighbour(slot: Slot, write: Write) -> str | None:
    saved, written = slot.save.layout, write.layout
    if saved and written and not saved.overlaps(written) and not slot.changed_by:
        return write.name or "another part of its memory"
    return None
