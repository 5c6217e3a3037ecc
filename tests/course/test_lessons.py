"""The notebooks have the parts that the course promises, and agree with the package and manual."""

import ast
import collections
import json
import re

import pytest
from notebook_claims import claims_of
from support import NOTEBOOKS, ROOT, cells

from gradclinic.course.content import entries
from gradclinic.course.questions import picked_lines

CASES = [path for path in NOTEBOOKS if "_case_" in path.name]
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def used(call, paths):
    return [
        name for path in paths for name in re.findall(rf'{call}\("(.+?)"', "\n".join(cells(path)))
    ]


def raw_cells(path):
    return json.loads(path.read_text(encoding="utf-8"))["cells"]


def definitions(source):
    return {node.name: ast.dump(node) for node in ast.parse(source).body if hasattr(node, "name")}


@pytest.mark.committed
@pytest.mark.parametrize(
    ("call", "kind"), [("check", "exercise"), ("predict", "prediction"), ("pick", "pick")]
)
def test_everything_is_used_once(call, kind):
    current = [name for name, entry in entries(kind).items() if not entry.get("retired")]
    assert sorted(used(call, NOTEBOOKS)) == current
    assert used("check", NOTEBOOKS) == used("hints", NOTEBOOKS)


def test_a_prediction_has_one_right_answer_which_is_as_often_first_as_last():
    places = collections.Counter()
    for prediction in entries("prediction").values():
        options = prediction["options"]
        (place,) = (n for n, option in enumerate(options) if "misconception" not in option)
        assert all(option["feedback"] for option in options)
        places[place] += 1
    assert places[0] == places[2] and abs(places[1] - places[0]) <= 2


@pytest.mark.committed
@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_a_case_is_explained_only_after_the_learner_has_found_and_repaired_it(path):
    text = "\n".join(cells(path))
    parts = ["## The report", "traceback=True", 'pick("', 'check("repair-', "## What happened"]
    parts += ["%%steps", "draw(", "switches(", "What we changed"]
    places = [text.index(part) for part in parts]
    assert places == sorted(places)


@pytest.mark.committed
@each_notebook
def test_no_plumbing_is_in_view_and_every_claim_has_its_cell(path):
    for cell in raw_cells(path):
        source, metadata = "".join(cell["source"]), cell["metadata"]
        if metadata.get("cellView") == "form":
            assert metadata["jupyter"]["source_hidden"] and source.startswith("# @title")
            assert {"hide-input", "remove-input"} & set(metadata["tags"])
        elif cell["cell_type"] == "code" and "exercise" not in metadata.get("tags", ()):
            assert not re.search(r"\bassert |switches\(|\bre\.|fails\(r", source), source
    assert set(claims_of(path)) <= {cell["id"] for cell in raw_cells(path)}


@pytest.mark.committed
@each_notebook
def test_starters_and_difficulties_are_the_checkers_own(path):
    for before, cell in zip(cells(path), cells(path)[1:]):
        for name in re.findall(r'check\("(.+?)"', cell):
            exercise = entries("exercise")[name]
            assert definitions(cell) == definitions(exercise["starter"])
            assert f"({'★' * exercise['level']} " in before


@pytest.mark.committed
@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_a_case_is_checked_and_picked_in_the_notebooks_own_model(path):
    code = [cell for cell in cells(path, "code") if not cell.startswith("%%")]
    (name,) = (name for name in used("check", [path]) if name.startswith("repair-"))
    (model,) = entries("exercise")[name]["models"]
    in_notebook = [pair for cell in code for pair in definitions(cell).items()]
    assert all(pair in in_notebook for pair in definitions(entries("model")[model]).items())

    (name,) = used("pick", [path])
    lines = {line.partition("  #")[0].strip() for line in "\n".join(code).splitlines()}
    for question in entries("pick")[name]["questions"]:
        choices = picked_lines(name, question)
        assert {each.text.strip() for each in choices} <= lines
        assert sum(each.right for each in choices) == 1
        assert sum(bool(each.feedback) for each in choices) >= 6


def test_the_instructors_plans_place_every_notebook():
    plans = (ROOT / "docs/instructors.md").read_text(encoding="utf-8").partition("<!--")[0]
    assert all(path.stem in plans for path in NOTEBOOKS)
