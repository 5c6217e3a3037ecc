"""Checks an answer against the solution on random inputs, and hands out hints."""

import inspect
import random
import threading
from types import CodeType
from typing import Any, NamedTuple

import numpy
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ..render import style
from ..render.report import error_html, lines_html
from ..render.style import prose
from ..tracing.labels import error_text, percent
from .content import entry
from .gradients import TOLERANCE, copied, gradient_error
from .outcome import Observer, repeatable
from .scenarios import SCENARIOS, Wrong
from .session import show

TRIALS = 3
EDIT_HERE = "Edit the code above and run it again."


class Verdict(NamedTuple):
    kind: str  # "passed", "wrong" or "not attempted"
    text: str
    error: str = ""


def check(name: str, answer: Any) -> None:
    """Say whether `answer` solves the exercise `name`. A wrong answer never raises."""
    verdict = judge(name, answer)
    look = {"passed": "good", "wrong": "warn", "not attempted": ""}[verdict.kind]
    body = error_html(verdict.error) if verdict.error else ""
    show(style.box(look, verdict.text, body), f"{verdict.text}\n{verdict.error}".strip())


def hints(name: str) -> None:
    """Offer the hints for the exercise `name` one at a time, and then its solution."""
    exercise = entry("exercise", name)
    body = (
        f"<details><summary>Solution</summary>{lines_html(exercise['solution'].strip())}</details>"
    )
    for number, hint in reversed(list(enumerate(exercise["hints"], start=1))):
        body = f"<details><summary>Hint {number}</summary><p>{prose(hint)}</p>{body}</details>"
    show(body, "\n".join(f"Hint: {hint}" for hint in exercise["hints"]))


def define(name: str, source: str) -> Any:
    """Run an exercise's source with a notebook's imports, and return what it defines."""
    names = {"torch": torch, "nn": nn, "F": nn.functional, "np": numpy, "checkpoint": checkpoint}
    names |= {"threading": threading, "__name__": "exercise"}
    exec(compile(source, f"<exercise {name}>", "exec"), names)
    return names[entry("exercise", name)["defines"]]


def judge(name: str, answer: Any) -> Verdict:
    exercise = entry("exercise", name)
    starter, solution = (define(name, exercise[key]) for key in ("starter", "solution"))
    if answer is None or answer is ... or _code_of(answer) == _code_of(starter):
        return Verdict("not attempted", f"Not attempted yet. {EDIT_HERE}")
    if not callable(answer) or inspect.isclass(answer) != inspect.isclass(solution):
        what = "class" if inspect.isclass(solution) else "function"
        text = f"Pass the {what} `{exercise['defines']}` itself, without calling it."
        return Verdict("wrong", f"✕ Not yet. {text}")
    for seed in random.SystemRandom().sample(range(2**31), TRIALS):
        with repeatable(seed):
            expected = {key: copied(value) for key, value in SCENARIOS[name](solution).items()}
        try:
            with repeatable(seed), Observer() as observer:
                _compare(SCENARIOS[name](answer), expected)
            if observer.conflicts and exercise.get("no_conflict", True):
                raise Wrong("The numbers agree on this run, but a saved tensor is overwritten.")
        except Wrong as wrong:
            return Verdict("wrong", f"✕ Not yet. {wrong}")
        except Exception as error:
            return Verdict("wrong", "✕ Not yet. It raised an error:", error_text(error))
    return Verdict("passed", f"✓ Passed, on {TRIALS} sets of random inputs. {exercise['lesson']}")


def _compare(got: dict[str, Any], expected: dict[str, Any]) -> None:
    for what, right in expected.items():
        try:
            error = gradient_error(got[what], right)
        except (TypeError, ValueError) as mismatch:
            raise Wrong(f"The {what} are not of the right form. {mismatch}") from None
        if error > TOLERANCE:
            raise Wrong(f"There is no error, but the {what} are {percent(error)} off.")


def _code_of(thing: Any) -> Any:
    """Equal for two definitions of the same code, whatever their comments and line numbers."""
    if inspect.isclass(thing):
        return {
            name: _code_of(each) for name, each in vars(thing).items() if inspect.isroutine(each)
        }
    code = getattr(getattr(thing, "__func__", thing), "__code__", thing)
    if not isinstance(code, CodeType):
        return None
    if "__firstlineno__" in code.co_names:  # from Python 3.13, a class body holds its line number
        return [_code_of(each) for each in code.co_consts if isinstance(each, CodeType)]
    return code.co_code, code.co_names, [_code_of(each) or each for each in code.co_consts]
