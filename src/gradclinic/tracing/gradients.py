"""Gradients on their way between nodes, which a backward written in Python may overwrite.

A node can hand one tensor to several others: addition does. Writing into it does harm only while
another node still waits for it.
"""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from .._torch import autograd
from .._torch.autograd import Node
from .memory import Region, Slot
from .records import Keeping, Save
from .sites import unseen

if TYPE_CHECKING:
    from .recorder import Recorder


class GradientWatch:
    """Follows one backward pass."""

    def __init__(self, recorder: "Recorder", roots: list[Node]) -> None:
        self._recorder = recorder
        self._waiting: dict[Node, dict[int, Slot | None]] = {}
        self._handles = [
            node.register_hook(functools.partial(self._ran, node)) for node in autograd.walk(roots)
        ]

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._waiting.clear()

    def victims(self, changed: list[Region]) -> Iterator[Slot]:
        writer = autograd.running_node()
        for node, slots in self._waiting.items():
            for slot in slots.values() if node is not writer else ():
                if slot and slot.region in changed and autograd.will_run(node):
                    yield slot

    def _ran(self, node: Node, produced: Any, consumed: Any) -> None:
        with self._recorder.bookkeeping():
            self._waiting.pop(node, None)
            record = self._recorder.nodes.record_of(node)
            site = record.site if record else unseen(node.name())
            for gradient, (target, position) in zip(produced, node.next_functions):
                if gradient is None or target is None:
                    continue
                slots = self._waiting.setdefault(target, {})
                if position in slots:  # the engine sums the two, and needs neither again
                    slots[position] = None
                else:
                    save = Save(site, "gradient", Keeping.GRADIENT, gradient.shape, None)
                    slots[position] = self._recorder.ledger.add(gradient, save)
