"""One set of colours and marks for every picture, and the HTML that frames them."""

import base64
import html
import os
import re
from collections.abc import Iterable
from pathlib import Path

from .behaviour import KEEP_KEYS, on

MONO = "'DejaVu Sans Mono', Menlo, Consolas, 'Liberation Mono', monospace"
SANS = "system-ui, 'Segoe UI', 'DejaVu Sans', Arial, sans-serif"
PAPER, INK, FAINT, RULE = "#ffffff", "#1f2328", "#59636e", "#c4cad1"
OPERATION, LEAF, OUTPUT = "#e9ecef", "#d3e8f8", "#dcf3c8"
SAVED, SAVED_INK = "#ffe3b3", "#9a5b00"
SPOILED, SPOILED_INK = "#ffd9d6", "#b3261e"
FINE_INK, RUNNING = "#1a7f37", "#2563eb"
_DARK = "filter: invert(.9) hue-rotate(180deg);"

# Text inherits the page's colour and fills are translucent, so any theme suits them.
CSS = f"""<style>
.gc {{ font: 14px/1.5 {SANS}; text-align: left; --mono: {MONO}; width: 100%; }}
.gc [hidden], .gc .untrusted {{ display: none !important; }}
.gc p {{ margin: .45em 0; }}
.gc code, .gc pre {{ font: 12.5px/1.45 {MONO} !important; color: inherit !important; }}
.gc code {{ background: #8882 !important; padding: 1px 4px; border-radius: 3px; border: 0; }}
.gc pre {{ background: #8881 !important; margin: .4em 0 !important; padding: 7px 10px !important;
  border-radius: 4px; white-space: pre-wrap; overflow-wrap: anywhere;
  word-break: normal !important; }}
.gc pre small {{ font-size: inherit; opacity: .7; }}
.gc pre.lines {{ white-space: pre; overflow-x: auto; }}
.gc table {{ border-collapse: collapse; margin: .4em 0 !important; font-size: 13px !important;
  color: inherit !important; table-layout: auto !important; }}
.gc tr {{ background: none !important; }}
.gc th, .gc td {{ text-align: left !important; vertical-align: top !important;
  padding: 3px 14px 3px 6px !important; border-bottom: 1px solid #8884; max-width: none; }}
.gc summary {{ cursor: pointer; font-weight: 600; padding: 2px 0; }}
.gc details details {{ margin-top: .3em; }}
.gc .box {{ border-left: 4px solid #888; background: #8881; padding: 5px 14px; margin: .5em 0;
  border-radius: 0 6px 6px 0; }}
.gc .good {{ border-color: #2da44e; background: #2da44e1c; }}
.gc .bad {{ border-color: #e5484d; background: #e5484d1c; }}
.gc .warn {{ border-color: #d98e04; background: #d98e0424; }}
.gc .ask {{ border-color: #3b82f6; background: #3b82f614; }}
.gc .faint {{ opacity: .75; font-size: 12.5px; }}
.gc img {{ max-width: 100%; height: auto; border-radius: 6px; margin: .3em 0; }}
.gc label {{ cursor: pointer; }}
.gc button {{ font: inherit; color: inherit; background: #8882; border: 1px solid #8888;
  border-radius: 4px; padding: 3px 14px; cursor: pointer; }}
.gc button[aria-disabled=true] {{ opacity: .5; cursor: default; }}
.gc :focus-visible {{ outline: 2px solid #3b82f6 !important; outline-offset: 1px; }}
.gc .sides {{ display: flex; flex-wrap: wrap; gap: 0 14px; }}
.gc .sides > div {{ flex: 1 1 340px; min-width: 0; }}
.gc .scrolls {{ overflow-x: auto; }}
body[data-jp-theme-light="false"] .gc img, body[data-theme="dark"] .gc img,
html[theme="dark"] .gc img {{ {_DARK} }}
@media (prefers-color-scheme: dark) {{ body[data-theme="auto"] .gc img {{ {_DARK} }} }}
</style>"""
# Jupyter strips an untrusted notebook's styles, and with them the rule that hides this.
UNTRUSTED = '<p class="untrusted"><b>Run this cell again to get its picture and buttons.</b></p>'


def escape(text: object) -> str:
    """As text in HTML or XML, which have no place for control characters."""
    return html.escape("".join(c if c.isprintable() or c == "\n" else " " for c in str(text)))


def prose(text: str) -> str:
    """Escaped, with `backticks` as code."""
    parts = escape(text).split("`")
    return "".join(f"<code>{part}</code>" if n % 2 else part for n, part in enumerate(parts))


def shorten(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 1] + "…"


def box(kind: str, title: str, body: str = "") -> str:
    return f'<div class="box {kind}"><p><b>{prose(title)}</b></p>{body}</div>'


def table(head: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    """The cells are HTML already."""
    titles = "".join(f"<th>{cell}</th>" for cell in head)
    body = "".join("<tr>" + "".join(f"<td>{c}</td>" for c in row) + "</tr>" for row in rows)
    first = f"<tr>{titles}</tr>" if titles else ""
    return f'<div class="scrolls"><table>{first}{body}</table></div>'


def sides(left: str, right: str) -> str:
    """Two columns, or one above the other where there is no room."""
    return f'<div class="sides"><div>{left}</div><div>{right}</div></div>'


def page(body: str) -> str:
    """A whole cell output. The extra classes keep MathJax away from dollar signs in code."""
    keys = on("keydown", KEEP_KEYS)
    return f'{CSS}<div class="gc tex2jax_ignore mathjax_ignore" {keys}>{body}</div>'


class Html:
    """Something that shows itself in a notebook, and as text elsewhere."""

    def __init__(self, body: str, text: str) -> None:
        self.body, self._text = body, text

    def __repr__(self) -> str:
        return self._text

    def _repr_html_(self) -> str:
        return page(self.body)


class Picture(Html):
    """An SVG drawing. It is shown as an image, which even an untrusted notebook keeps."""

    def __init__(self, svg: str, description: str) -> None:
        data = base64.b64encode(svg.encode()).decode()
        width = re.search(r'width="(\d+)(pt)?', svg)
        least = int(width[1]) * (1 if width[2] else 0.8) if width else 0  # keeps its text readable
        image = f'<img alt="{escape(description)}" style="min-width: {least:.0f}px" '
        image += f'src="data:image/svg+xml;base64,{data}">'
        super().__init__(f'<div class="scrolls">{image}</div>', description)
        self.svg = svg

    def save(self, path: str | os.PathLike[str]) -> None:
        if Path(path).suffix.lower() != ".svg":
            raise ValueError(f"Pictures are saved as SVG, so the name must end in .svg: {path}")
        Path(path).write_text(self.svg, encoding="utf-8")
