"""Which lines of code set one state of a panel apart from the others."""

import linecache
import re
from collections.abc import Callable
from typing import Any

from .outcome import Line, Outcome

_BRANCH = re.compile(r"(if|elif|else|match|case|for|while|try|except|def|class)\b.*:(\s*#.*)?$")


def differing_lines(
    function: Callable[..., Any], labels: dict[str, str], outcome: Outcome, others: list[Outcome]
) -> list[tuple[Line, str, str]]:
    """The lines that ran here and not in some other state, and those that use a switch's value.

    Each comes with its source and the switches that it names, in the order in which they ran.
    """
    code = getattr(function, "__code__", None)
    own = (code.co_filename, code.co_firstlineno) if code else None
    found = []
    for line, start in outcome.ran.items():
        source = linecache.getline(*line).strip()
        if not source or _BRANCH.match(source):
            continue
        words = re.findall(r"(?<![.\w])\w+\b(?!=[^=])", source) if (line[0], start) == own else []
        used = [f"{name}: {label}" for name, label in labels.items() if name in words]
        if used or any(_skipped(other, line, start) for other in others):
            found.append((line, source, ", ".join(used)))
    return found


def _skipped(outcome: Outcome, line: Line, start: int) -> bool:
    """A state that an error stopped before it could reach a line did not choose to skip it."""
    if line in outcome.ran:
        return False
    stopped_at = outcome.stopped.get((line[0], start))
    if stopped_at is not None:
        return line[1] < stopped_at
    entered = any((file, first) == (line[0], start) for (file, _), first in outcome.ran.items())
    return entered or outcome.error is None or outcome.reached_backward
