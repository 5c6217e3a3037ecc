"""Numbered lines of code, some of them marked."""

from collections.abc import Iterable

from .style import MONO, escape

CSS = f"""
.gc .code {{ font: 12px/1.5 {MONO}; background: #8881; border-radius: 4px; padding: 4px 0;
  margin: 2px 0 6px; }}
.gc .code > div {{ display: flex; }}
.gc .code span {{ white-space: pre-wrap; overflow-wrap: anywhere; padding: 0 4px 0 6ch;
  text-indent: -6ch; }}
.gc .code i {{ flex: none; width: 4.2ch; margin-right: 1ch; text-align: right; font-style: normal;
  opacity: .7; user-select: none; white-space: pre; }}
.gc .code .current {{ background: #3b82f640; font-weight: 700; }}
.gc .code .raised {{ background: #e5484d40; font-weight: 700; }}
.gc .code .added {{ background: #f59e0b48; font-weight: 700; }}
.gc .code .removed span {{ text-decoration: line-through; opacity: .7; }}
"""
_SIGNS = {"current": "▶", "raised": "✕", "added": "+", "removed": "−"}


def code_html(lines: Iterable[tuple[int | None, str, str]]) -> str:
    """Each line is its number, its text, and a key of `_SIGNS` or nothing."""
    rows = (
        f'<div class="{mark}"><i>{_SIGNS.get(mark, "")}{number or "":>2}</i>'
        f"<span>{escape(text.rstrip().expandtabs(4)) or ' '}</span></div>"
        for number, text, mark in lines
    )
    return f'<div class="code">{"".join(rows)}</div>'
