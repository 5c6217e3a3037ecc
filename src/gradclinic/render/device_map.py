"""One DataParallel step, with a column for each device."""

from typing import Any

from torch import nn

from ..devices.step import Step, run_step
from . import style
from .report import error_text
from .style import Html, escape, prose
from .tables import size

_CSS = """<style>
.gc .map { display: grid; gap: 4px 8px; margin: .5em 0; max-width: 62em; font-size: 13px; }
.gc .map > div { padding: 5px 10px; border-radius: 6px; background: #8882;
  overflow-wrap: anywhere; }
.gc .map > .stage { background: none; font-weight: 700; padding-left: 0; }
.gc .map > .device { background: #3b82f630; font-weight: 700; text-align: center; }
.gc .map > .wide { grid-column: 2 / -1; text-align: center; }
.gc .map > .flow { background: none; text-align: center; padding: 0; line-height: 1; }
.gc .map > .wrong { background: #e5484d28; outline: 1.5px dashed #e5484d; }
</style>"""


def device_map(model: nn.Module, /, *args: Any, **kwargs: Any) -> Html:
    """Run one forward pass of `nn.DataParallel`, and show what each device got.

    `model` is a `DataParallel`, or a module to spread over all devices. A replica's error is shown
    in its column. Buffers and the random state are put back afterwards.
    """
    step = run_step(model, args, kwargs, error_text)
    return Html(_html(step), _text(step))


def _lines(lines: list[str]) -> str:
    shown = lines if len(lines) <= 6 else [*lines[:5], f"and {len(lines) - 5} more"]
    return "<br>".join(map(prose, shown)) or "nothing"


def _html(step: Step) -> str:
    cells: list[str] = []

    def add(stage: str, *contents: tuple[str, str]) -> None:
        cells.append(f'<div class="stage">{stage}</div>')
        cells.extend(f'<div class="{kind}">{content}</div>' for kind, content in contents)

    arrows = [("flow", "↓" if column.used else "") for column in step.columns]
    add("input", ("wide", _lines(step.inputs)))
    add("", *arrows)
    add("", *(("device", escape(column.device)) for column in step.columns))
    add("1 scatter", *(("", _lines(c.shard) if c.used else "idle: no shard") for c in step.columns))
    add("2 replicate", *(("", _lines(_state(step, n))) for n in range(len(step.columns))))
    if step.left_behind:
        add("left behind", *(_left_behind(step, column.device) for column in step.columns))
    add("3 apply", *(_result(column.output, column.error) for column in step.columns))
    add("", *arrows)
    kind, content = _result(step.output, step.error)
    add("4 gather", (f"wide {kind}", content))
    columns = f"grid-template-columns: max-content repeat({len(step.columns)}, minmax(0, 1fr))"
    fixes = "".join(
        f"<p>{prose(f'`{item.path}` {item.advice}')}</p>" for item in step.left_behind[:8]
    )
    advice = style.box("warn", "Replication does not copy these", fixes) if fixes else ""
    grid = f'<div class="map" style="{columns}">{"".join(cells)}</div>'
    return f'{_CSS}<p class="faint">{escape(step.kind)}</p>{grid}{advice}'


def _state(step: Step, number: int) -> list[str]:
    if not step.columns[number].used:
        return []
    lines = [
        f"{noun}s: {count} tensor{'s' * (count != 1)}, {size(nbytes)}" if count else f"no {noun}s"
        for noun, (count, nbytes) in (("parameter", step.parameters), ("buffer", step.buffers))
    ]
    return [*lines, "(copies)" if number else "(the originals' memory)"]


def _left_behind(step: Step, device: str) -> tuple[str, str]:
    elsewhere = [item.device != device for item in step.left_behind]
    lines = [
        f"{'✕' if away else '✓'} `{item.path}` {'stays on' if away else 'is on'} {item.device}"
        for item, away in zip(step.left_behind, elsewhere)
    ]
    return "wrong" if any(elsewhere) else "", _lines(lines)


def _result(output: list[str], error: str | None) -> tuple[str, str]:
    return ("wrong", f"✕ {escape(error)}") if error else ("", _lines(output))


def _text(step: Step) -> str:
    lines = [step.kind, f"input: {', '.join(step.inputs)}"]
    for column in step.columns:
        outcome = f"{', '.join(column.shard)} -> {column.error or ', '.join(column.output)}"
        lines.append(f"{column.device}: {outcome if column.used else 'idle'}")
    lines.append(f"gathered: {step.error or ', '.join(step.output)}")
    lines += [f"left behind on {i.device}: `{i.path}` {i.advice}" for i in step.left_behind]
    return "\n".join(lines)
