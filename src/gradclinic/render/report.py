"""A conflict's report, and an exception, as HTML."""

import re

from ..tracing import report
from ..tracing.records import Conflict
from . import style
from .style import escape, prose


def conflict_html(conflict: Conflict) -> str:
    rows = [
        (
            f"<b>{escape(label)}</b>",
            escape(place),
            source and f"<code>{escape(source)}</code>",
            escape(owner),
        )
        for label, place, source, owner in report.rows(report.sites(conflict))
    ]
    body = f"{style.table((), rows)}<p>{prose(report.remedy(conflict))}</p>"
    return style.box("warn" if conflict.silent else "", report.headline(conflict), body)


def error_text(error: BaseException) -> str:
    """The message, less the traceback that DataParallel folds into a replica's error."""
    text = re.sub(r"Original Traceback \(most recent call last\):\n( .*\n)*", "", str(error))
    return f"{type(error).__name__}: {text.strip()}"


def error_html(text: str) -> str:
    return f"<pre>{escape(text)}</pre>"


def lines_html(text: str) -> str:
    """Text whose lines must not wrap: a report, or code."""
    return f'<pre class="lines">{escape(text)}</pre>'
