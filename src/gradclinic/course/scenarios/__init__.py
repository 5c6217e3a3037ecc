"""How each exercise's answer is put to work.

A scenario runs once with the solution and once with the answer, on the same random numbers. It
returns named groups of tensors to compare, and raises `Wrong` if the answer breaks a rule.
"""

from . import in_place, mysteries, parallel
from .common import SCENARIOS, Wrong

__all__ = ["SCENARIOS", "Wrong", "in_place", "mysteries", "parallel"]
