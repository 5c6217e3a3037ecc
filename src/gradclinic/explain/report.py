"""Words a conflict: what happened, on which two lines, and what to do about it."""

import linecache
import re
import textwrap

from ..places import place_label
from ..records import Conflict, Keeping, Save, Site
from .advice import advice, quoted

WIDTH = 96
_OPERANDS = ("self", "input", "other", "mat1", "mat2", "tensor1", "tensor2", "exponent", "vec")
_OPERATORS = {"truediv": "div", "getitem": "indexing", "setitem": "assignment", "rdiv": "div"}


def paragraph(text: str) -> str:
    """Wrapped, but never inside a piece of code."""
    glued = re.sub(r"`[^`]*`", lambda code: code[0].replace(" ", "\0"), text)
    lines = textwrap.wrap(glued, WIDTH, break_long_words=False, break_on_hyphens=False)
    return "\n".join(lines).replace("\0", " ")


def rows(sites: list[tuple[str, Site]]) -> list[tuple[str, str, str, str]]:
    """Label, place, source and module for each site, and for the user's line behind it."""
    found = []
    for label, site in sites:
        found.append((label, site.place, site.source, site.owner))
        if site.caller:
            file, line = site.caller
            source = linecache.getline(file, line).strip()
            found.append(("  from", place_label(file, line), source, ""))
    return found


def table(sites: list[tuple[str, Site]]) -> str:
    cells = [(a, b, textwrap.shorten(c, 72, placeholder=" ..."), d) for a, b, c, d in rows(sites)]
    widths = [max(map(len, column)) for column in zip(*cells)]
    lines = ("  ".join(map(str.ljust, row, widths)) for row in cells)
    return "\n".join(f"  {line}".rstrip() for line in lines)


def operation(site: Site) -> str:
    """The call's name as a reader knows it: `ReLU` for the module, `sigmoid` for the function."""
    op = site.op.removesuffix(".apply").removesuffix(".default")
    plain = op.replace("_", "")
    if plain and (site.module_type or "").lower().startswith(plain):
        return str(site.module_type)
    return _OPERATORS.get(plain, plain) if op.startswith("__") else op or "an operation"


def role(save: Save) -> str:
    """What the saved tensor is to the call that saved it."""
    slot = save.slot.partition("[")[0]
    if save.site.op == "linear" and slot in _OPERANDS:
        return "weight" if slot == "mat2" else "input"
    if slot in ("result", "output") and not save.inner:
        return "output"
    if slot in _OPERANDS and not (save.inner and save.site.op not in ("matmul", "einsum")):
        return "input"
    if slot in _OPERANDS or slot.startswith(("result", "tensor")):
        return "saved tensor"
    return slot


def subject(save: Save) -> str:
    return f"{operation(save.site)}'s {role(save)}"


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
    if save.keeping is Keeping.GRADIENT:
        return (
            "Silently wrong: a gradient was overwritten during backward while another node still "
            f"waited for it. The backward of {operation(save.site)} had handed it on."
        )
    if conflict.silent:
        more = len(conflict.others)
        others = f" The same line changed {more} more: {_some(conflict.others)}." if more else ""
        return (
            f"Silently wrong: {what} changed after it was saved, and autograd does not notice. "
            f"Backward uses the new values.{others}"
        )
    if conflict.values_changed is False:
        return (
            f"{what} was written in place before backward could read it {versions}. No value "
            "changed, but autograd counts writes and does not compare values."
        )
    return f"{what} was overwritten before backward could read it {versions}."


def _some(names: tuple[str, ...]) -> str:
    return ", ".join(f"`{name}`" for name in names[:3]) + (", ..." if len(names) > 3 else "")


def sites(conflict: Conflict) -> list[tuple[str, Site]]:
    first = "shared" if conflict.save.keeping is Keeping.GRADIENT else "saved"
    return [(first, conflict.saved), ("written", conflict.written)]


def remedy(conflict: Conflict) -> str:
    return advice(conflict, only_shares_a_counter(conflict))


def describe(conflict: Conflict) -> str:
    parts = paragraph(headline(conflict)), table(sites(conflict)), paragraph(remedy(conflict))
    return "\n\n".join(parts)
