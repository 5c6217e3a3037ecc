"""`%%trace`: a cell under a trace, with the report and the pictures."""

import ast
from typing import Any

from IPython.core.error import UsageError
from IPython.core.getipython import get_ipython
from IPython.display import display

from .course.outcome import Observer
from .render import style
from .render.graph import pictures
from .render.report import conflict_html
from .render.timeline import conflict_timeline


def trace_cell(line: str, cell: str) -> Any:
    """Run the cell under `gradclinic.trace()`, and show what it finds.

    `%%trace --strict` raises at the write itself.
    """
    __tracebackhide__ = True
    if line.split() not in ([], ["--strict"]):
        raise UsageError(f"%%trace takes only --strict, but got {line.strip()!r}.")
    shell: Any = get_ipython()
    source = "\n" + shell.transform_cell(cell)  # the first line stands for `%%trace`
    file = shell.compile.cache(source, shell.execution_count)
    tree = ast.parse(source, file)
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    observer, finished = Observer(strict=bool(line.strip())), False
    try:
        with observer:
            exec(compile(tree, file, "exec"), shell.user_ns)
            value = None
            if isinstance(last, ast.Expr):
                value = eval(compile(ast.Expression(last.value), file, "eval"), shell.user_ns)
        finished = True
        return value
    finally:
        if observer.conflicts or finished:
            display(style.Html(_report(observer), repr(observer)))


def _report(observer: Observer) -> str:
    conflicts = observer.conflicts
    if not conflicts:
        text = "No conflict: the trace saw no write to anything that backward read."
        if not observer.backward_passes:
            return style.box("", "No backward pass ran in this cell, so nothing was checked.")
        return style.box("good", text)
    parts = [*map(conflict_html, conflicts), conflict_timeline(conflicts)._body]
    if graph := observer.graph:
        try:
            parts.append(f"<br>{pictures([(graph, graph.fault())])[0]._body}")
        except (ImportError, RuntimeError) as error:  # must not hide the cell's own error
            parts.append(f'<p class="faint">No graph: {style.escape(error)}</p>')
    return "".join(parts)
