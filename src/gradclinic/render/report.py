"""A conflict's report, and an exception, as HTML."""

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


def error_html(text: str) -> str:
    return f"<pre>{escape(text)}</pre>"


def lines_html(text: str) -> str:
    """Text whose lines must not wrap: a report, or code."""
    return f'<pre class="lines">{escape(text)}</pre>'
