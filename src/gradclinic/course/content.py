"""Reads the course's predictions and exercises, which are kept as TOML."""

import difflib
import functools
import tomllib
from importlib import resources
from typing import Any


@functools.cache
def entries(kind: str) -> dict[str, Any]:
    text = resources.files("gradclinic.course").joinpath(f"{kind}s.toml").read_text("utf-8")
    return tomllib.loads(text)


def entry(kind: str, name: str) -> Any:
    known = entries(kind)
    if not isinstance(name, str):
        raise TypeError(
            f"The {kind}'s name comes first, as a string, but got {type(name).__name__}."
        )
    if name not in known:
        close = difflib.get_close_matches(name, known, n=1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise ValueError(f"There is no {kind} {name!r}.{hint}")
    return known[name]
