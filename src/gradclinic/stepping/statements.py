"""Which statement a line of the notebook belongs to, and which names it uses."""

import ast
import linecache
from collections.abc import Iterator
from typing import NamedTuple

_BODIES = ("body", "orelse", "finalbody", "handlers", "cases")


class Statement(NamedTuple):
    """A simple statement, or the header of a compound one."""

    lines: tuple[int, int]
    kind: type
    reads: frozenset[str]
    writes: frozenset[str]
    end: int = 0  # the last line, with its body


class Source:
    """One cell."""

    def __init__(self, file: str) -> None:
        lines = linecache.getlines(file)
        tree = ast.parse("".join(lines))
        self.length = len(lines)
        self._statements: dict[int, Statement] = {}
        self._functions: dict[int, tuple[int, int]] = {}
        for node in ast.walk(tree):
            if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)):
                first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
                self._functions.setdefault(first, (first, node.end_lineno or first))
            if isinstance(node, (ast.stmt, ast.ExceptHandler)):
                self._add(_header(node))

    def _add(self, new: Statement) -> None:
        """Statements that share a line are one step."""
        for line in range(new.lines[0], new.lines[1] + 1):
            old = self._statements.get(line, new)
            self._statements[line] = old._replace(
                reads=old.reads | new.reads, writes=old.writes | new.writes
            )

    def statement(self, line: int) -> Statement:
        unknown = Statement((line, line), ast.Pass, frozenset(), frozenset())
        return self._statements.get(line, unknown)

    def function(self, first_line: int) -> tuple[int, int]:
        return self._functions.get(first_line, (first_line, first_line))


def _parts(node: ast.AST) -> Iterator[ast.AST]:
    for field, value in ast.iter_fields(node):
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, ast.AST) and field not in _BODIES:
                yield from ast.walk(child)


def _header(node: ast.stmt | ast.ExceptHandler) -> Statement:
    parts = list(_parts(node))
    first = min([node.lineno, *(getattr(part, "lineno", node.lineno) for part in parts)])
    ends = [getattr(part, "end_lineno", first) for part in parts]
    last = (
        max([node.lineno, *ends])
        if hasattr(node, "body") or hasattr(node, "cases")
        else node.end_lineno
    )
    names = [part for part in parts if isinstance(part, ast.Name)]
    loops = (part.target for part in parts if isinstance(part, ast.comprehension))
    inner = {name.id for loop in loops for name in ast.walk(loop) if isinstance(name, ast.Name)}
    inner |= {part.arg for part in parts if isinstance(part, ast.arg)}
    writes = {name.id for name in names if isinstance(name.ctx, ast.Store)} - inner
    reads = {name.id for name in names if not isinstance(name.ctx, ast.Store)} - inner
    if isinstance(node, ast.AugAssign):
        reads |= writes
    return Statement(
        (first, last or first),
        type(node),
        frozenset(reads),
        frozenset(writes),
        node.end_lineno or 0,
    )
