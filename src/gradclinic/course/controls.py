"""A panel's two faces: ipywidgets for a live kernel, radio buttons and CSS for none."""

import functools
import zlib
from typing import Any

from ..render import style
from ..render.style import escape

_CSS = """
.gc .switch { display: flex; flex-wrap: wrap; gap: 4px; align-items: center; margin: 4px 0; }
.gc .switch > b { min-width: 8em; }
.gc .switch label { padding: 3px 10px; border-radius: 4px; background: #8882; }
.gc .switch label:has(:checked) { background: #3b82f640; }
.gc .state { display: none; }
"""
_WIDGET_CSS = """<style>
.gc-panel .widget-toggle-button.mod-active { background: #2563eb; color: #fff; font-weight: 600; }
.gc-panel .widget-html, .gc-panel .widget-html-content { max-width: 100%; min-width: 0; }
</style>"""


class Panel:
    """`verdicts` maps each state, as a tuple of labels, to "pass", "fail" or "silently wrong"."""

    def __init__(
        self,
        options: dict[str, list[str]],
        pages: dict[tuple[str, ...], str],
        verdicts: dict[tuple[str, ...], str],
    ) -> None:
        self._options, self._pages, self.verdicts = options, pages, verdicts

    def __repr__(self) -> str:
        switches = ", ".join(self._options)
        return f"A panel of switches ({switches}). If you see only this line, run the cell again."

    @functools.cached_property
    def widget(self) -> Any:
        import ipywidgets

        outcome = ipywidgets.HTML()
        buttons = [
            ipywidgets.ToggleButtons(options=labels, style={"button_width": "auto"})
            for labels in self._options.values()
        ]
        pages = self._pages

        def show(change: Any = None) -> None:
            outcome.value = _WIDGET_CSS + style.page(pages[tuple(each.value for each in buttons)])

        rows = []
        for name, each in zip(self._options, buttons):
            each.observe(show, "value")
            title = ipywidgets.HTML(f"<b>{escape(name)}</b>", layout={"min_width": "8em"})
            rows.append(ipywidgets.HBox([title, each]))
        show()
        return ipywidgets.VBox([*rows, outcome]).add_class("gc-panel")

    def _repr_html_(self) -> str:
        # Selectors are by class within a form, so that showing a panel twice does no harm.
        scope = f"panel{zlib.crc32(repr(self._options).encode()):x}"
        switches = "".join(
            f'<div class="switch"><b>{escape(name)}</b>'
            + "".join(
                f'<label><input type="radio" name="o{n}" class="o{n}v{v}"{" checked" * (v == 0)}> '
                f"{escape(label)}</label>"
                for v, label in enumerate(labels)
            )
            + "</div>"
            for n, (name, labels) in enumerate(self._options.items())
        )
        rules, states = [], []
        for number, (state, body) in enumerate(self._pages.items()):
            positions = (labels.index(at) for labels, at in zip(self._options.values(), state))
            chosen = "".join(f":has(.o{n}v{v}:checked)" for n, v in enumerate(positions))
            rules.append(f".gc .{scope}{chosen} .s{number} {{ display: block; }}")
            states.append(f'<div class="state s{number}">{body}</div>')
        form = f'<form class="panel {scope}">{switches}{"".join(states)}</form>'
        return style.page(f"<style>{_CSS}{' '.join(rules)}</style>{form}")

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        view = {"model_id": self.widget.model_id, "version_major": 2, "version_minor": 0}
        return {
            "application/vnd.jupyter.widget-view+json": view,
            "text/html": self._repr_html_(),
            "text/plain": repr(self),
        }
