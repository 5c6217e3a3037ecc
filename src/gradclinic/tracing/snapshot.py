"""An autograd graph as plain data, whether it is intact, stale or freed."""

from typing import Any

from torch import Tensor

from .._torch import autograd
from .._torch.autograd import Node, node_of
from .._torch.tensors import base_of, place_of, quiet, serial_of, storage_of, version_of
from ..records import Graph, Kept, Op, Write
from .ledger import Slot
from .names import Namer
from .saves import NodeRecord, Saves
from .sites import Locator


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


def snapshot(output: Tensor, saves: Saves | None = None, locator: Locator | None = None) -> Graph:
    """A trace's `saves` and `locator` add its lines and names."""
    autograd.require_supported_torch()
    with quiet():
        root = node_of(output)
        names = Namer(locator or Locator()).all_names()
        nodes = {node: number for number, node in enumerate(autograd.walk([root]))}
        ops = []
        for node in nodes:
            if autograd.is_leaf_node(node):
                leaf = node.variable
                ops.append(Op(names.get(place_of(leaf), "leaf"), leaf_shape=tuple(leaf.shape)))
                continue
            record = saves.record_of(node) if saves else None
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
        save = conflict.save
        if save.slot not in kept or not kept[save.slot].spoiled:
            expected = None if conflict.silent else save.version
            kept[save.slot] = Kept(
                save.slot,
                tuple(save.shape),
                conflict.version,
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
