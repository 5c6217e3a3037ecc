"""Each lesson's content, as TOML, and beside it the scenarios that put an answer to work.

A scenario has its exercise's name. It runs once with the solution and once with the answer, on the
same random numbers. It returns named groups of tensors to compare, and raises `Wrong` if the answer
breaks a rule that the task states.
"""

import importlib
import pkgutil

from .common import SCENARIOS, Calls, Wrong

__all__ = ["SCENARIOS", "Calls", "Wrong"]

for _lesson in pkgutil.iter_modules(__path__):
    importlib.import_module(f".{_lesson.name}", __name__)
