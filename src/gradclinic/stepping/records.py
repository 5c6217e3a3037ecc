"""What the stepper keeps: plain data that holds no tensor, graph or frame."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ..records import Graph

Number = bool | int | float | complex
Kind = Literal["name", "view", "parameter", "buffer", "gradient", "array", "saved"]


class Numbers(NamedTuple):
    """A tensor's shape, and its first values in reading order."""

    shape: tuple[int, ...]
    first: tuple[Number, ...]


class Saved(NamedTuple):
    """A tensor that a node keeps for backward."""

    serial: int
    node: str
    slot: str
    expected: int | None  # None where autograd does not check it
    found: int | None
    changed: bool | None  # None where the values are not known
    then: Numbers | None
    now: Numbers
    unused: bool  # no gradient is computed from its values

    @property
    def stale(self) -> bool:
        return self.expected is not None and self.expected != self.found

    @property
    def spoiled(self) -> bool:
        return self.stale or bool(self.changed and not self.unused)


class Bar(NamedTuple):
    """One way to reach some of a block's cells."""

    name: str
    scope: str  # the function whose variable it is; "" for the notebook's own
    kind: Kind
    identity: int  # the same for two names of one tensor
    shape: tuple[int, ...]
    cells: tuple[int, ...] | None  # the cell of each element, in reading order; None if large
    span: tuple[int, int]  # the first cell, and one past the last
    counter: int | None = None
    version: int | None = None
    saved: Saved | None = None


class Block(NamedTuple):
    """One storage."""

    letter: str
    device: str
    dtype: str
    size: int
    values: tuple[Number, ...] | None  # None if it is large, or has no data
    changed: tuple[
        int, ...
    ]  # the cells that differ from the last look; the first and last if large
    revision: int | None  # how often it was seen to change; None if it is too large to compare
    bars: tuple[Bar, ...]


class Memory(NamedTuple):
    blocks: tuple[Block, ...] = ()
    undrawn: tuple[str, ...] = ()  # names of tensors that have no ordinary storage

    def bars(self) -> list[tuple[Block, Bar]]:
        return [(block, bar) for block in self.blocks for bar in block.bars]


class Outgoing(NamedTuple):
    """A gradient that a node hands on, or would have."""

    target: str
    got: Numbers | None  # None if the node raised, and could not be run on the new values
    right: Numbers | None = None  # known only at or behind a spoiled tensor
    error: float | None = None  # how far `got` is from `right`


class Visit(NamedTuple):
    """One node's turn in backward."""

    node: str
    is_leaf: bool
    is_custom: bool
    arrives: tuple[Numbers, ...]
    reads: tuple[Saved, ...]
    hidden: bool  # it has also saved tensors that torch does not show
    leaves: tuple[Outgoing, ...]
    graph: Graph
    position: int  # in the graph


class Place(NamedTuple):
    """A statement, or a compound statement's header, within the code that is shown round it."""

    file: str
    lines: tuple[int, int]
    listing: tuple[int, int]
    function: str  # "" at the top of the cell


class Step(NamedTuple):
    place: Place
    replica: str
    memory: Memory
    sentence: str
    visit: Visit | None = None
    error: str | None = None


@dataclass
class Run:
    steps: list[Step] = field(default_factory=list)
    stopped: str = ""  # why the steps end before the cell did
