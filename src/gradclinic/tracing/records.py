"""What a trace keeps: plain data that holds no tensor, graph or frame."""

import enum
from dataclasses import dataclass
from typing import Literal, NamedTuple

from .._torch.tensors import Layout
from .sites import Site, unseen

BUFFER_SYNC = "_broadcast_coalesced"  # the call with which DDP copies rank 0's buffers
Route = Literal["call", "inplace flag", "out", "data alias", "data swap", "outside torch"]
Lane = tuple[int, int, int] | None  # stands for a version counter: see `place_of`


class Keeping(enum.Enum):
    """How a tensor is kept for backward, which decides who can notice a write to it."""

    CHECKED = "saved by a node, with its version"
    UNUSED = "checked, but no gradient depends on its values"
    POSSIBLE = "an argument of a node that hides what it saved"
    CONTEXT = "a plain attribute of ctx"
    HOOKED = "packed by saved-tensor hooks"
    RECOMPUTED = "read again when a checkpoint recomputes"
    GRADIENT = "a gradient on its way to a node"


class Save(NamedTuple):
    """One tensor, kept for backward by one call."""

    site: Site
    slot: str
    keeping: Keeping
    shape: tuple[int, ...]
    version: int | None
    inner: bool = False  # saved by a step inside a composite call
    layout: Layout | None = None


class Write(NamedTuple):
    """One call that wrote one tensor."""

    site: Site
    name: str | None = None
    layout: Layout | None = None
    optimizer: str | None = None  # its class, if the call was inside a step()
    is_parameter: bool = False
    in_graph: bool = False  # the tensor is the result of a recorded operation
    route: Route = "call"
    event: "Event | None" = None


UNSEEN_WRITE = Write(unseen())
FOREIGN_WRITE = Write(unseen(), route="outside torch")


class Event(NamedTuple):
    """One mark on the timeline."""

    clock: int
    kind: Literal["save", "write", "read", "failed read", "wrong read"]
    site: Site
    lane: Lane
    version: int | None  # the counter after the event; None for a write that did not move it
    save: Save | None = None  # what was saved or read
    name: str | None = None  # what was written


@dataclass(frozen=True, repr=False)
class Conflict:
    """A tensor that was written after it was saved and before backward read it."""

    silent: bool  # autograd did not notice
    values_changed: bool | None  # None where the write was not seen
    _save: Save
    _write: Write
    _version: int | None = None
    _carried: bool = False  # the saving line has run again since: the graph spans iterations
    _events: tuple[Event, ...] = ()
    _clocks: tuple[int, int] = (0, 0)  # which of those are this save and this write
    _others: tuple[str, ...] = ()  # more tensors that the same write spoiled

    @property
    def saved(self) -> Site:
        return self._save.site

    @property
    def written(self) -> Site:
        return self._write.site

    def __repr__(self) -> str:
        from .report import describe

        return describe(self)
