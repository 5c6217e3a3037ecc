"""The notebooks have the parts that the course promises, and agree with the package and manual."""

import ast
import re

import pytest
from support import NOTEBOOKS, ROOT, cells

from gradclinic.course.content import entries

lessons = pytest.mark.parametrize("path", NOTEBOOKS[1:], ids=lambda path: path.stem)


def used(call, paths):
    return [
        name for path in paths for name in re.findall(rf'{call}\("(.+?)"', "\n".join(cells(path)))
    ]


@lessons
def test_a_lesson_has_its_parts(path):
    prose = cells(path, "markdown")
    assert re.search(r"About \d+ minutes", prose[0]) and "You will learn to" in prose[0]
    assert "## Key points" in prose[-1]
    assert used("predict", [path]) and len(used("check", [path])) >= 2
    assert used("check", [path]) == used("hints", [path])


def test_every_exercise_and_prediction_is_used_once():
    assert sorted(used("check", NOTEBOOKS)) == sorted(entries("exercise"))
    assert sorted(used("predict", NOTEBOOKS)) == sorted(entries("prediction"))


@pytest.mark.parametrize("name", entries("prediction"))
def test_a_prediction_has_one_right_answer_and_instructor_notes(name):
    options, notes = entries("prediction")[name]["options"], ROOT / "docs/instructors.md"
    wrong = [option["misconception"] for option in options if "misconception" in option]
    assert len(wrong) == len(options) - 1 and all(option["feedback"] for option in options)
    assert all(misconception in notes.read_text(encoding="utf-8") for misconception in wrong)


@pytest.mark.committed
@lessons
def test_starters_are_the_checkers_own(path):
    for cell in cells(path, "code"):
        for name in re.findall(r'check\("(.+?)"', cell):
            starter = ast.parse(entries("exercise")[name]["starter"]).body[0]
            assert ast.dump(ast.parse(cell).body[0]) == ast.dump(starter)


def test_the_manual_carries_the_same_chart():
    (chart,) = re.findall(r"\| Torch says(?:.+\n)+", cells(NOTEBOOKS[-1])[-1])
    assert chart in (ROOT / "docs/debugging.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("page", ["README.md", "docs/index.md", "docs/instructors.md"])
def test_every_notebook_is_listed(page):
    text = (ROOT / page).read_text(encoding="utf-8")
    assert all(path.stem in text for path in NOTEBOOKS)
