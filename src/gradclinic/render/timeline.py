"""The timeline: source lines down the side, a lane for each version counter."""

from typing import NamedTuple

from ..tracing import report
from ..tracing.records import Conflict, Event
from ..tracing.sites import Site
from ..tracing.trace import Trace, require_trace
from . import style
from .style import Picture, escape, shorten

LANES, BEFORE, AFTER, QUIET_ROWS = 3, 3, 2, 12  # at most; rows kept before a save and after a write
TOP, ROW, SOURCE_CHARS, CHAR = 58, 46, 52, 7.8


class Lane(NamedTuple):
    title: str
    detail: str
    events: list[Event]
    save: int | None = None  # the clocks of the conflict's own save and write
    write: int | None = None


class Row(NamedTuple):
    site: Site | None  # None stands for events that are left out
    events: list[tuple[int, Event]]  # with their lane's number


def timeline(trace: Trace) -> Picture:
    """Draw when each tensor was saved, written and read: the conflicts' if there are any."""
    findings = require_trace(trace, "timeline()")._recorder.findings
    if findings.conflicts:
        return conflict_timeline(findings.conflicts)
    lanes: dict[object, Lane] = {}
    for event in findings.log:
        if event.kind == "save" and event.save and event.lane not in lanes:
            events = [other for other in findings.log if other.lane == event.lane]
            lanes[event.lane] = Lane(
                report.subject(event.save), str(tuple(event.save.shape)), events
            )
    lanes = {key: lane for key, lane in lanes.items() if lane.detail != "()"} or lanes  # numbers
    if not lanes:
        raise ValueError(
            "This trace saw no tensor saved for backward. Run the forward pass inside the "
            "`with` block, with something that requires grad."
        )
    written = sorted(lanes.values(), key=lambda lane: all(e.kind != "write" for e in lane.events))
    shown = sorted(written[:LANES], key=lambda lane: lane.events[0].clock)
    notes = ["No conflict."]
    if len(lanes) > LANES:
        notes.append(f"{LANES} of {len(lanes)} counters are shown.")
    if not findings.logging:
        notes.append("Only the start of the run was kept.")
    return _picture(shown, " ".join(notes), "Timeline with no conflict.")


def conflict_timeline(conflicts: list[Conflict]) -> Picture:
    lanes = []
    for conflict in conflicts[:LANES]:
        save, write, events = conflict._save, conflict._write, list(conflict._events)
        title, detail = report.subject(save), str(tuple(save.shape))
        if report.only_shares_a_counter(conflict):
            title, detail = "one counter, shared", "by tensors that do not overlap"
        elif write.name:
            detail = f"{write.name} {detail}"
        lanes.append(Lane(title, detail, events, *conflict._clocks))
    more = len(conflicts) - LANES
    note = f"{more} more conflicts are not shown." if more > 0 else ""
    return _picture(lanes, note, "Timeline. " + report.headline(conflicts[0]).replace("`", ""))


def _rows(lanes: list[Lane]) -> list[Row]:
    """One row for each call, but never two marks on one lane in a row."""
    rows: list[Row] = []
    marks = [(number, event) for number, lane in enumerate(lanes) for event in lane.events]
    for number, event in sorted(marks, key=lambda mark: mark[1].clock):
        here = [e for n, e in rows[-1].events if n == number] if rows else []
        if not rows or rows[-1].site != event.site or (here and here[0].kind != event.kind):
            rows.append(Row(event.site, [(number, event)]))
        elif not here:
            rows[-1].events.append((number, event))
        elif not _is_key(lanes[number], here[0]):  # the later one stands for both
            rows[-1].events[rows[-1].events.index((number, here[0]))] = number, event
    keys = [i for i, row in enumerate(rows) if any(_is_key(lanes[n], e) for n, e in row.events)]
    near = {i + step for i in keys for step in range(-BEFORE if i == keys[0] else 0, AFTER + 1)}
    kept: list[Row] = []
    for index, row in enumerate(rows):
        if index in near or len(rows) <= 9 or (not keys and index < QUIET_ROWS):
            kept.append(row)
        elif kept and kept[-1].site is None:
            kept[-1].events.extend(row.events)
        else:
            kept.append(Row(None, list(row.events)))
    return kept


def _is_key(lane: Lane, event: Event) -> bool:
    return event.clock in (lane.save, lane.write) or event.kind in ("failed read", "wrong read")


def _text(x: float, y: float, text: str, size: float, ink: str, more: str = "") -> str:
    return f'<text x="{x}" y="{y}" font-size="{size}" fill="{ink}" {more}>{escape(text)}</text>'


_BOLD, _CODE = 'font-weight="700"', f'font-family="{style.MONO}"'


def _picture(lanes: list[Lane], note: str, description: str) -> Picture:
    rows = _rows(lanes)
    sides = [_side(row, SOURCE_CHARS if len(lanes) == 1 else 40) for row in rows]
    left = 40 + max(220, *(max(len(source) * CHAR, len(where) * 6.3) for source, where in sides))
    lane_width = 300 if len(lanes) == 1 else 205 if lanes[0].save is not None else 170
    width, bottom = left + lane_width * len(lanes), TOP + ROW * len(rows)
    height = bottom + (32 if note else 8)
    parts = [f'<rect width="100%" height="100%" fill="{style.PAPER}"/>']
    parts.append(_text(14, 42, "time runs down", 11, style.FAINT))
    for index, (row, (source, where)) in enumerate(zip(rows, sides)):
        top = TOP + ROW * index
        kinds = {e.kind for n, e in row.events if row.site and _is_key(lanes[n], e)}
        if kinds:
            fill = style.SAVED if kinds == {"save"} else style.SPOILED
            parts.append(
                f'<rect y="{top}" width="100%" height="{ROW}" fill="{fill}" opacity=".45"/>'
            )
        parts.append(f'<path d="M0 {top}H{width}" stroke="{style.OPERATION}"/>')
        ink = style.FAINT if lanes[0].save is not None and not kinds else style.INK
        parts.append(_text(14, top + 20, source, 13, ink, f"{_CODE} {_BOLD if kinds else ''}"))
        parts.append(_text(14, top + 37, where, 11, style.FAINT))
    for number, lane in enumerate(lanes):
        x = left + lane_width * number + 16
        parts.append(_text(x - 12, 24, shorten(lane.title, lane_width // 9), 14, style.INK, _BOLD))
        parts.append(_text(x - 12, 42, shorten(lane.detail, lane_width // 7), 11, style.FAINT))
        parts.append(f'<path d="M{x} {TOP}V{bottom}" stroke="{style.RULE}" stroke-width="2"/>')
        marks = [
            (TOP + ROW * index + ROW / 2, event)
            for index, row in enumerate(rows)
            for n, event in row.events
            if n == number and row.site
        ]
        parts += _bands(x, lane, marks)
        parts += [_mark(x, y, lane, event) for y, event in marks]
    parts.append(_text(14, bottom + 21, note, 12, style.FAINT))
    size = f'width="{width:.0f}" height="{height}" viewBox="0 0 {width:.0f} {height}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="{style.SANS}">'
    return Picture(head + "".join(parts) + "</svg>", description)


def _side(row: Row, width: int) -> tuple[str, str]:
    if row.site is None:
        return "⋮", f"{len(row.events)} more saves, writes or reads"
    source = row.site.source or row.site.op or "(a write that was not seen)"
    return shorten(source, width), shorten(f"{row.site.place}  ·  {row.site.owner}".strip(" ·"), 70)


def _bands(x: float, lane: Lane, marks: list[tuple[float, Event]]) -> list[str]:
    """Solid while a node relies on the tensor, broken from the write that spoils it."""
    saves = [y for y, e in marks if e.kind == "save" and lane.save in (None, e.clock)]
    write = next((y for y, e in marks if e.clock == lane.write), None)
    end = marks[-1][0] if marks else 0
    solid = f'stroke="{style.SAVED_INK}" stroke-width="6" opacity=".55"'
    if write is None:
        reads = [y for y, event in marks if event.kind == "read"]
        spans = ((y, next((read for read in reads if read > y), y)) for y in saves)
        return [f'<path d="M{x} {start}V{stop}" {solid}/>' for start, stop in spans]
    broken = f'stroke="{style.SPOILED_INK}" stroke-width="6" stroke-dasharray="4 4"'
    start = saves[0] if saves else write
    return [f'<path d="M{x} {start}V{write}" {solid}/>', f'<path d="M{x} {write}V{end}" {broken}/>']


def _mark(x: float, y: float, lane: Lane, event: Event) -> str:
    key = _is_key(lane, event)
    shape, ink, title, detail = _wording(event, key)
    if lane.save is not None and not key:
        ink = style.FAINT
    scale = 1.25 if key else 0.85
    symbol = f'<g transform="translate({x} {y}) scale({scale})" fill="{ink}">{shape}</g>'
    label = _text(x + 22, y - 2, title, 14 if key else 12, ink, _BOLD if key else "")
    return symbol + label + _text(x + 22, y + 14, shorten(detail, 38), 11.5, style.FAINT)


_STROKE = 'stroke="#fff" stroke-width="2.4" stroke-linecap="round" fill="none"'
_SAVE = '<rect x="-8" y="-8" width="16" height="16" rx="3"/>'
_WRITE = '<path d="M0 -12L12 0L0 12L-12 0Z"/>'
_READ = f'<circle r="10"/><path d="M-5 0L-1 4L5 -4" {_STROKE}/>'
_FAILED = f'<circle r="11"/><path d="M-4 -4L4 4M4 -4L-4 4" {_STROKE}/>'
_WRONG = f'<path d="M0 -12L13 10H-13Z"/><path d="M0 -4V2M0 6V6.1" {_STROKE}/>'


def _wording(event: Event, key: bool) -> tuple[str, str, str, str]:
    version, expected = event.version, event.save.version if event.save else None
    if event.kind == "save":
        title = "saved" if version is None else f"saved at version {version}"
        return _SAVE, style.SAVED_INK, title, report.subject(event.save) if event.save else ""
    if event.kind == "write":
        title = "written, no bump" if version is None else f"written: version {version}"
        detail = shorten(event.name[::-1], 38)[::-1] if event.name else f"by {event.site.op}"
        return _WRITE, style.SPOILED_INK if key else style.INK, title, detail.removesuffix("by ")
    if event.kind == "failed read":
        return _FAILED, style.SPOILED_INK, "read fails", f"expected {expected}, found {version}"
    if event.kind == "wrong read":
        return _WRONG, style.SPOILED_INK, "reads wrong values", "and raises no error"
    return _READ, style.FINE_INK, "read", "" if version is None else f"still version {version}"
