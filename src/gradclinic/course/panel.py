"""`switches`: runs every combination of some options, and shows the chosen one."""

import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ..render import style
from ..render.graph import pictures
from ..render.report import conflict_html, error_html
from ..render.style import escape
from ..render.timeline import conflict_timeline
from ..tracing.graph import Graph, Op
from ..tracing.sites import file_label
from .controls import Panel
from .differences import differing_lines
from .gradients import TOLERANCE, as_tensors, gradient_error, percent
from .outcome import IN_PLACE, Outcome, repeatable, run_state
from .session import progress

STATES, LINES = 64, 10  # at most


def switches(
    function: Callable[..., Any],
    options: Mapping[str, Iterable[Any]],
    *,
    reference: Any = None,
    expect: str | Iterable[str] | None = None,
    picture: Callable[..., Any] | None = None,
) -> Panel:
    """A switch for each option, and what `function(**state)` does in the chosen state.

    `function` builds a model, runs forward and backward, and returns the model or its gradients.
    `options` maps each of its arguments to a list of values, or to a dict of labelled values.
    `reference` is the right gradients, or a function that returns them.
    `expect` is a pattern, or several, for the errors that belong to the lesson: by default, the
    in-place error. Any other error is raised.
    `picture` returns something to show in place of the graph, such as a `device_map`, or None.
    `reference` and `picture` are handed the options that they have arguments for.
    """
    __tracebackhide__ = True
    choices = _choices(function, options)
    patterns = [IN_PLACE] if expect is None else [expect] if isinstance(expect, str) else [*expect]
    states = [dict(zip(choices, labels)) for labels in itertools.product(*choices.values())]
    outcomes, errors, extras = [], [], []
    references: dict[Any, Any] = {}
    for labels in progress(states, "Running every state"):
        values = {name: choices[name][label] for name, label in labels.items()}
        try:
            outcome = run_state(function, values, patterns)
            error = None
            if reference is not None and outcome.error is None:
                error = _error(outcome, _right_gradients(reference, labels, values, references))
            with repeatable():
                extras.append(_as_html(picture(**_wanted(picture, values))) if picture else None)
        except Exception as unexpected:
            state = ", ".join(f"{name}={label}" for name, label in labels.items())
            unexpected.add_note(f"switches() did not expect this error, in the state {state}.")
            raise
        outcomes.append(outcome)
        errors.append(error)

    for outcome, extra in zip(outcomes, extras):
        outcome.graph = None if extra else outcome.graph
    drawn = [extra or graph for extra, graph in zip(extras, _graphs(outcomes))]
    verdicts, pages = {}, {}
    for labels, outcome, error, image in zip(states, outcomes, errors, drawn):
        key = tuple(labels.values())
        verdicts[key], headline = _verdict(outcome, error)
        code = _code(differing_lines(function, labels, outcome, outcomes))
        pages[key] = headline + code + _evidence(outcome, image)
    return Panel({name: list(labels) for name, labels in choices.items()}, pages, verdicts)


def _choices(function: Any, options: Any) -> dict[str, dict[str, Any]]:
    if not callable(function):
        raise TypeError(f"switches() needs a function first, but got {type(function).__name__}.")
    if not isinstance(options, Mapping) or not options:
        raise TypeError('options must be a dict such as {"inplace": [True, False]}.')
    choices = {}
    for name, values in options.items():
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise TypeError(f"Option {name!r} needs a list of values, but got {values!r}.")
        pairs = list(values.items() if isinstance(values, Mapping) else ((v, v) for v in values))
        choices[name] = {str(getattr(label, "__name__", label)): value for label, value in pairs}
        if not pairs or len(choices[name]) < len(pairs):
            raise ValueError(f"Option {name!r} needs at least one value, each with its own label.")
    try:
        inspect.signature(function).bind(**choices)
    except TypeError as error:
        raise TypeError(f"The options do not fit the function's arguments: {error}.") from None
    if (count := math.prod(map(len, choices.values()))) > STATES:
        raise ValueError(f"These options make {count} states, and a panel runs at most {STATES}.")
    return choices


def _wanted(function: Callable[..., Any], values: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {name: value for name, value in values.items() if takes_all or name in parameters}


def _right_gradients(reference: Any, labels: Any, values: Any, known: dict[Any, Any]) -> Any:
    if not callable(reference) or hasattr(reference, "parameters"):
        return reference
    wanted = _wanted(reference, values)
    key = tuple(labels[name] for name in wanted)
    if key not in known:
        with repeatable():
            known[key] = as_tensors(reference(**wanted))
    return known[key]


def _error(outcome: Outcome, right: Any) -> float:
    if outcome.gradients is None:
        raise TypeError(
            "To be compared with `reference`, the function must call backward itself and return "
            "the model or its gradients."
        )
    return gradient_error(outcome.gradients, right)


def _as_html(thing: Any) -> str | None:
    if thing is None:
        return None
    if isinstance(thing, style.Html):
        return thing._body
    return str(thing._repr_html_()) if hasattr(thing, "_repr_html_") else error_html(repr(thing))


def _graphs(outcomes: list[Outcome]) -> list[str | None]:
    """Each state's graph. Those without a fault are cropped to where the others have theirs."""
    graphs = [outcome.graph for outcome in outcomes if outcome.graph]
    faults = [graph.ops[fault] for graph in graphs if (fault := graph.fault()) is not None]
    drawn = iter(pictures([(graph, _focus(graph, faults[:1])) for graph in graphs]))
    return [next(drawn)._body if outcome.graph else None for outcome in outcomes]


def _focus(graph: Graph, faults: list[Op]) -> int | None:
    def likeness(op: Op) -> tuple[int, bool]:
        fault = faults[0]
        shared = sum(a == b for a, b in zip(op.site or (), fault.site or ()))
        return shared, op.name == fault.name

    own = graph.fault()
    if own is not None or not faults:
        return own
    operations = (n for n, op in enumerate(graph.ops) if op.leaf_shape is None)
    return max(operations, key=lambda n: likeness(graph.ops[n]))


def _verdict(outcome: Outcome, error: float | None) -> tuple[str, str]:
    if outcome.error:
        return "fail", style.box("bad", "✕ Fails", error_html(outcome.error))
    if error is not None and error > TOLERANCE:
        text = f"⚠ Silently wrong: no error, and the gradients are {percent(error)} off"
        return "silently wrong", style.box("warn", text)
    if error is not None:
        return "pass", style.box(
            "good", "✓ Passes: the same gradients as the reference, on this run"
        )
    if outcome.conflicts:
        text = "⚠ Silently wrong: no error, but backward used values that had changed"
        return "silently wrong", style.box("warn", text)
    return "pass", style.box("good", "✓ Passes: no error and no conflict")


def _code(found: list[tuple[tuple[str, int], str, str]]) -> str:
    rows = [
        (
            f'<span class="faint">{escape(file_label(file))}:{line}</span>',
            f"<code>{escape(source)}</code>",
            f'<span class="faint">{escape(used)}</span>',
        )
        for (file, line), source, used in found[:LINES]
    ]
    if len(found) > LINES:
        rows.append(("", f"and {len(found) - LINES} more", ""))
    return f"<p><b>Lines that set this state apart</b></p>{style.table((), rows)}" if rows else ""


def _evidence(outcome: Outcome, image: str | None) -> str:
    printed = [escape(line) for line in outcome.printed.splitlines()[:4]]
    news = [line for line in printed if line.removeprefix("Using ")[:-1] not in (image or "")]
    parts = [f'<p class="faint">{line}</p>' for line in news]
    if outcome.conflicts:
        parts.append(conflict_timeline(outcome.conflicts)._body)
    parts.append(f"<div>{image}</div>" if image else "")
    if outcome.conflicts:
        reports = "".join(map(conflict_html, outcome.conflicts[:3]))
        parts.append(f"<details><summary>The tracer's report</summary>{reports}</details>")
    return "".join(parts)
