"""One plain sentence for each step, made from how memory differs from the step before."""

from collections.abc import Sequence
from typing import Any

from .._torch.autograd import parse_stale
from ..explain.labels import listed, percent, slot_label
from .records import Bar, Block, Memory, Saved, Visit

CLAUSES = 3  # at most


def _sentence(clauses: Sequence[str]) -> str:
    text = "; ".join(clauses[:CLAUSES])
    return text and f"{text[0].upper()}{text[1:]}."


def of_line(before: Memory, after: Memory, ran_backward: bool, error: BaseException | None) -> str:
    """Empty if nothing happened to any tensor."""
    if error is not None:
        return _sentence([*_writes(before, after), f"the line raises `{type(error).__name__}`"])
    clauses = [*_writes(before, after), *_new_names(before, after), *_new_saves(before, after)]
    if any(saved.spoiled and _is_new(saved, before) for _, saved in _saves(after).values()):
        clauses.insert(0, clauses.pop())  # as in `h += layer(h)`, the save came before the write
    gone = len(_saves(before).keys() - _saves(after).keys())
    if gone:
        tensors = "1 saved tensor" if gone == 1 else f"{gone} saved tensors"
        clauses.append(
            f"it has freed {tensors}"
            if ran_backward
            else f"{tensors} went with the graph that nothing points at any more"
        )
    if ran_backward:
        return _sentence(["backward is over", *clauses])
    return _sentence(clauses or _lost_names(before, after))


def of_call(function: str, before: Memory, after: Memory) -> str:
    return _sentence(
        [f"`{function}` is called", *_writes(before, after), *_new_names(before, after)]
    )


def of_quiet_line(assigned: dict[str, Any]) -> str:
    plain = [
        f"`{name}` is now {value:.4g}" if type(value) is float else f"`{name}` is now {value}"
        for name, value in assigned.items()
        if type(value) in (bool, float) or (type(value) is int and abs(value) < 10**9)
    ]
    return _sentence([*plain[:2], "nothing in the picture changes"])


def _saves(memory: Memory) -> dict[int, tuple[Block, Saved]]:
    return {bar.saved.serial: (block, bar.saved) for block, bar in memory.bars() if bar.saved}


def _writes(before: Memory, after: Memory) -> list[str]:
    revisions = {block.letter: block.revision for block in before.blocks}
    versions = {bar.counter: bar.version for _, bar in before.bars()}
    written: list[Block] = []
    moved: dict[int | None, int | None] = {}
    for block in after.blocks:
        own = {
            b.counter: b.version
            for b in block.bars
            if versions.get(b.counter, b.version) != b.version
        }
        if own or revisions.get(block.letter, block.revision) != block.revision:
            written.append(block)
            moved |= own
    clauses = []
    if written:
        clauses.append(f"{_overwritten(written, revisions)}, and {_moves(moved)}")
    earlier = _saves(before)
    spoiled = [
        saved
        for serial, (_, saved) in _saves(after).items()
        if saved.spoiled and not (serial in earlier and earlier[serial][1].spoiled)
        if written or serial in earlier or _is_new(saved, before)
    ]
    for saved in sorted(spoiled, key=lambda saved: not saved.stale)[:1]:
        what = f"what `{saved.node}` saved"
        more = f" (the same goes for {len(spoiled) - 1} more)" * (len(spoiled) > 1)
        if saved.stale:
            clauses.append(
                f"{what} at version {saved.expected} is now at version {saved.found}{more}"
            )
        else:
            clauses.append(f"{what} has changed, and autograd will not notice{more}")
    return clauses


def _overwritten(written: list[Block], revisions: dict[str, int | None]) -> str:
    if len(written) > 1:
        return f"blocks {listed([block.letter for block in written])} are written in place"
    (block,) = written
    if block.revision is not None and revisions.get(block.letter) == block.revision:
        return f"no value in memory {block.letter} changes, but it counts as written"
    if block.values is None or not block.changed or block.size == 1:
        return f"memory {block.letter} is written in place"
    count = len(block.changed)
    if count == block.size:
        every = "both" if count == 2 else f"all {count}"
        return f"{every} cells of memory {block.letter} are overwritten"
    verb = "is" if count == 1 else "are"
    return f"{count} of the {block.size} cells of memory {block.letter} {verb} overwritten"


def _moves(moved: dict[int | None, int | None]) -> str:
    if len(moved) == 1:
        ((counter, version),) = moved.items()
        return f"counter #{counter} goes to {version}"
    return f"{len(moved)} counters move" if moved else "none of its counters moves"


def _new_names(before: Memory, after: Memory) -> list[str]:
    known = {(bar.scope, bar.name, bar.identity, block.letter) for block, bar in before.bars()}
    old_blocks = {block.letter for block in before.blocks}
    fresh: list[tuple[Block, Bar]] = []
    clauses = []
    for block in after.blocks:
        bars = [bar for bar in block.bars if not bar.saved]
        new = [
            bar for bar in bars if (bar.scope, bar.name, bar.identity, block.letter) not in known
        ]
        others = [bar for bar in bars if bar not in new]
        if block.letter not in old_blocks:  # an array is drawn only once a tensor is on it
            others += [bar for bar in new if bar.kind == "array"]
            new = [bar for bar in new if bar.kind != "array"]
        if new and not others:
            first = min(new, key=lambda bar: bar.kind == "array")
            if block.letter in old_blocks:
                clauses.append(f"{_name(first)} now points at memory {block.letter}")
            else:
                fresh.append((block, first))
            new.remove(first)
            others = [first]
        if len(new) > 2:
            clauses.append(f"{listed(list(map(_name, new)))} lie on memory {block.letter} too")
        else:
            clauses += [_relation(bar, others, block) for bar in new]
    if len(fresh) == 1:
        block, bar = fresh[0]
        clauses.insert(0, f"{_name(bar)} gets new memory {block.letter}")
    elif fresh:
        clauses.insert(0, f"{listed([_name(bar) for _, bar in fresh])} get new memory")
    return clauses


def _name(bar: Bar) -> str:
    return bar.name if bar.name == "the result" else f"`{bar.name}`"


def _relation(bar: Bar, others: list[Bar], block: Block) -> str:
    other = min(others, key=lambda o: (o.identity != bar.identity, o.counter != bar.counter))
    name, its = _name(bar), _name(other)
    if other.name == bar.name:
        its = f"the {its} of `{other.scope}`" if other.scope else f"the notebook's {its}"
    if other.identity == bar.identity:
        return f"{name} is the same tensor as {its}, not a copy"
    if "array" in (bar.kind, other.kind):
        return f"{name} shares memory {block.letter} with {its}, and NumPy moves no counter"
    if bar.counter is None or bar.counter != other.counter:
        own = "no counter" if bar.counter is None else "a counter of its own"
        return f"{name} shares memory {block.letter} with {its}, but has {own}"
    how = "is a view that shares" if bar.kind == "view" else "shares"
    return f"{name} {how} memory {block.letter} and counter #{bar.counter} with {its}"


def _is_new(saved: Saved, before: Memory) -> bool:
    return saved.serial > max(_saves(before), default=-1)


def _new_saves(before: Memory, after: Memory) -> list[str]:
    new = [pair for pair in _saves(after).values() if _is_new(pair[1], before)]
    nodes = list(dict.fromkeys(saved.node for _, saved in new))
    if len(new) == 1:
        block, saved = new[0]
        version = "" if saved.expected is None else f" at version {saved.expected}"
        what = f"its {slot_label(saved.node, saved.slot)} (memory {block.letter})"
        return [f"`{saved.node}` saves {what}{version}"]
    if len(nodes) == 1:
        letters = listed(list(dict.fromkeys(block.letter for block, _ in new)))
        return [f"`{nodes[0]}` saves {len(new)} tensors, on memory {letters}"]
    return [f"{len(new)} tensors are saved for backward"] if new else []


def _lost_names(before: Memory, after: Memory) -> list[str]:
    left = {(bar.scope, bar.name) for _, bar in after.bars()}
    scopes = {scope for scope, _ in left} | {""}
    lost = [b for _, b in before.bars() if b.scope in scopes and (b.scope, b.name) not in left]
    named = [_name(bar) for bar in lost if bar.name != "the result"]
    return (
        [f"{listed(named)} {'leaves' if len(named) == 1 else 'leave'} the picture"] if named else []
    )


def of_visit(visit: Visit, error: Exception | None) -> str:
    node = f"`{visit.node}`"
    stale = [read for read in visit.reads if read.stale]
    errors = [each.error for each in visit.leaves if each.error is not None]
    off = max(errors, default=0.0)
    if error is not None:
        if not (quoted := parse_stale(error)):
            return f"{node} raises `{type(error).__name__}`."
        found = f"{node} expects version {quoted.expected} and finds {quoted.version}, so it raises"
        if errors:
            harm = f"have been {percent(off)} off" if off else "still have been right"
            return f"{found}; without the check, its gradient would {harm}."
        return f"{found}."
    if visit.is_leaf:
        whose = f"`{visit.node}`" if visit.node else "a leaf with no name"
        return f"The gradient reaches {whose}" + (f", and is {percent(off)} off." if off else ".")
    changed = [read for read in visit.reads if read.spoiled and read not in stale]
    if changed:
        what = f"{node} finds its {slot_label(visit.node, changed[0].slot)} changed"
        if not errors:
            return f"{what}, and raises no error."
        if off:
            return f"{what}, raises no error, and hands on a gradient that is {percent(off)} off."
        return f"{what}, but on this run that makes no difference to the gradient."
    if off:
        return f"{node} is given a wrong gradient, and hands on one that is {percent(off)} off."
    if stale:
        return f"{node} hands the gradient on without reading the tensor that was written."
    if visit.hidden:
        return f"{node} hands the gradient on; torch does not show all that it has saved."
    if not visit.reads:
        return f"{node} needs no saved tensor to hand the gradient on."
    slots = listed(list(dict.fromkeys(slot_label(visit.node, read.slot) for read in visit.reads)))
    return f"{node} reads its saved {slots}, finds nothing wrong, and hands the gradient on."
