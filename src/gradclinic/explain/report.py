"""Words a conflict: what happened, on which two lines, and what to do about it."""

import linecache
import re
import textwrap

from ..places import place_label
from ..records import Conflict, Keeping, Site
from .advice import advice
from .labels import listed, percent
from .roles import operation, quoted, role, subject

WIDTH = 96
Row = tuple[str, str, str, str]  # label, place, source and module


def paragraph(text: str) -> str:
    """Wrapped, but never inside a piece of code."""
    glued = re.sub(r"`[^`]*`", lambda code: code[0].replace(" ", "\0"), text)
    lines = textwrap.wrap(glued, WIDTH, break_long_words=False, break_on_hyphens=False)
    return "\n".join(lines).replace("\0", " ")


def rows(sites: list[tuple[str, Site]]) -> list[Row]:
    """A row for each site, and for the user's line behind it."""
    found = []
    for label, site in sites:
        found.append((label, site.place, site.source, site.owner))
        if site.caller:
            file, line = site.caller
            source = linecache.getline(file, line).strip()
            found.append(("  from", place_label(file, line), source, ""))
    return found


def table(found: list[Row]) -> str:
    cells = [(a, b, c if len(c) <= 72 else f"{c[:68]} ...", d) for a, b, c, d in found]
    widths = [max(map(len, column)) for column in zip(*cells)]
    lines = ("  ".join(map(str.ljust, row, widths)) for row in cells)
    return "\n".join(f"  {line}".rstrip() for line in lines)


def only_shares_a_counter(conflict: Conflict) -> bool:
    saved, written = conflict.save.layout, conflict.write.layout
    return bool(not conflict.silent and saved and written and not saved.overlaps(written))


def headline(conflict: Conflict) -> str:
    save, write = conflict.save, conflict.write
    what = subject(save)
    versions = f"(version {save.version}, now {conflict.version})"
    if only_shares_a_counter(conflict):
        if save.site.module and role(save).startswith(("running_", "weight")):
            what = f"`{save.site.module}.{role(save)}`"
        return (
            f"{quoted(write.name, 'The written tensor')} shares a counter with {what}, which "
            f"backward needs {versions}. They have no element in common, so no value was harmed."
        )
    if write.name:
        what += f" (`{write.name}`)"
    if conflict.silent:
        return _silent_headline(conflict, what) + _others(conflict)
    if conflict.values_changed is False:
        return (
            f"{what} was written in place before backward could read it {versions}. No value "
            "changed, but autograd counts writes and does not compare values."
        )
    return f"{what} was overwritten before backward could read it {versions}.{_others(conflict)}"


def _silent_headline(conflict: Conflict, what: str) -> str:
    error = conflict.gradient_error
    if conflict.save.keeping is Keeping.GRADIENT:
        size = f" It is now {percent(error)} off." if error else ""
        return (
            "Silently wrong: a gradient was overwritten during backward while another node still "
            f"waited for it. The backward of {operation(conflict.saved)} had handed it on.{size}"
        )
    seen = f"{what} changed after it was saved, and autograd does not notice."
    if error is None:
        read = "Backward read the new values. " * bool(conflict.read)
        return f"Possibly wrong: {seen} {read}What that does to the gradient was not measured."
    if conflict.read is None:
        stopped = "Backward stopped before this node, whose gradient depends on it."
        return f"Silently wrong: {seen} {stopped}"
    return f"Silently wrong: {seen} The gradient that leaves this node is {percent(error)} off."


def _others(conflict: Conflict) -> str:
    names = listed([f"`{name}`" for name in conflict.others], 4)
    return f" The same line wrote {len(conflict.others)} more: {names}." if names else ""


def rows_of(conflict: Conflict) -> list[Row]:
    first = "shared" if conflict.save.keeping is Keeping.GRADIENT else "saved"
    found = rows([(first, conflict.saved), ("written", conflict.written)])
    if read := conflict.read:
        found.append(("read", read.place, read.source, f"backward pass {conflict.backward_pass}"))
    return found


def remedy(conflict: Conflict) -> str:
    return advice(conflict, only_shares_a_counter(conflict))


def describe(conflict: Conflict) -> str:
    parts = paragraph(headline(conflict)), table(rows_of(conflict)), paragraph(remedy(conflict))
    return "\n\n".join(parts)


def describe_all(conflicts: list[Conflict]) -> str:
    """The one for which autograd raised, and those that the same backward had still to reach."""
    first, *more = map(repr, conflicts)
    title = f"This backward would have reached {len(more)} more:"
    return "\n\n".join([first, *[title] * bool(more), *more])


def incomplete(gaps: list[str]) -> str:
    return f"This trace is incomplete: {'; '.join(gaps)}." if gaps else ""
