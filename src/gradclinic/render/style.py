"""One set of colours and marks for every picture, and the HTML that frames them."""

import base64
import html
import os
from collections.abc import Iterable
from pathlib import Path

MONO = "'DejaVu Sans Mono', Menlo, Consolas, 'Liberation Mono', monospace"
SANS = "system-ui, 'Segoe UI', 'DejaVu Sans', Arial, sans-serif"
PAPER, INK, FAINT, RULE = "#ffffff", "#1f2328", "#59636e", "#c4cad1"
OPERATION, LEAF, OUTPUT = "#e9ecef", "#d3e8f8", "#dcf3c8"
SAVED, SAVED_INK = "#ffe3b3", "#9a5b00"
SPOILED, SPOILED_INK = "#ffd9d6", "#b3261e"
FINE_INK = "#1a7f37"

# Text inherits the page's colour and fills are translucent, so any theme suits them.
CSS = f"""<style>
.gc {{ font: 14px/1.5 {SANS}; text-align: left; }}
.gc p {{ margin: .45em 0; }}
.gc code, .gc pre {{ font: 12.5px/1.45 {MONO} !important; color: inherit !important; }}
.gc code {{ background: #8882 !important; padding: 1px 4px; border-radius: 3px; border: 0; }}
.gc pre {{ background: #8881 !important; margin: .4em 0 !important; padding: 7px 10px !important;
  border-radius: 4px; white-space: pre-wrap; overflow-wrap: anywhere;
  word-break: normal !important; }}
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
body[data-jp-theme-light="false"] .gc img, body[data-theme="dark"] .gc img,
html[theme="dark"] .gc img {{ filter: invert(.9) hue-rotate(180deg); }}
</style>"""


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
    return f"<table>{f'<tr>{titles}</tr>' if titles else ''}{body}</table>"


def page(body: str) -> str:
    """A whole cell output. The extra classes keep MathJax away from dollar signs in code."""
    return f'{CSS}<div class="gc tex2jax_ignore mathjax_ignore">{body}</div>'


class Html:
    """Something that shows itself in a notebook, and as text elsewhere."""

    def __init__(self, body: str, text: str) -> None:
        self._body, self._text = body, text

    def __repr__(self) -> str:
        return self._text

    def _repr_html_(self) -> str:
        return page(self._body)


class Picture(Html):
    """An SVG drawing. It is shown as an image, which even an untrusted notebook keeps."""

    def __init__(self, svg: str, description: str) -> None:
        data = base64.b64encode(svg.encode()).decode()
        image = f'<img alt="{escape(description)}" src="data:image/svg+xml;base64,{data}">'
        super().__init__(image, description)
        self.svg = svg

    def save(self, path: str | os.PathLike[str]) -> None:
        if Path(path).suffix.lower() != ".svg":
            raise ValueError(f"Pictures are saved as SVG, so the name must end in .svg: {path}")
        Path(path).write_text(self.svg, encoding="utf-8")
