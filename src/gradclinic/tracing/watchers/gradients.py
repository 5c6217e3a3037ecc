"""Gradients on their way between nodes, which a backward written in Python may overwrite.

A node can hand one tensor to several others: addition does. Writing into it does harm only while
another node still waits for it.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..._torch import autograd
from ..._torch.autograd import Node
from ...records import Keeping, Save, unseen
from ..guard import Guard
from ..ledger import Region, Slot
from ..saves import Saves


class Followed(NamedTuple):
    """One backward pass."""

    waiting: dict[Node, dict[int, Slot | None]]  # for each node, by the position of its input
    handles: list[Any]


class GradientWatch:
    """Owns the gradients that wait for a node, in each pass that is running."""

    def __init__(self, guard: Guard, saves: Saves) -> None:
        self._guard, self._saves = guard, saves
        self._passes: list[Followed] = []

    def follow(self, roots: list[Node]) -> Followed:
        followed = Followed({}, [])
        self._passes.append(followed)
        for node in autograd.walk(roots):
            ran = functools.partial(self._ran, followed.waiting, node)
            followed.handles.append(node.register_hook(ran))
        return followed

    def close(self, followed: Followed) -> None:
        self._passes = [each for each in self._passes if each is not followed]
        for handle in followed.handles:
            handle.remove()
        followed.waiting.clear()

    def waiting_on(self, changed: list[Region]) -> Iterator[Slot]:
        writer = autograd.running_node()
        for node, slots in (pair for each in self._passes for pair in each.waiting.items()):
            for slot in slots.values() if node is not writer else ():
                if slot and slot.region in changed and autograd.will_run(node):
                    yield slot

    def _ran(self, waiting: Any, node: Node, produced: Any, consumed: Any) -> None:
        with self._guard:
            waiting.pop(node, None)
            record = self._saves.record_of(node)
            site = record.site if record else unseen(node.name())
            for gradient, (target, position) in zip(produced, node.next_functions):
                if gradient is None or target is None:
                    continue
                slots = waiting.setdefault(target, {})
                if position in slots:  # the engine sums the two, and needs neither again
                    slots[position] = None
                else:
                    save = Save(site, "gradient", Keeping.GRADIENT, gradient.shape, None)
                    slots[position] = self._saves.track(gradient, save)
