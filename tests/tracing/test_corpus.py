import re
import runpy

import pytest
import torch
from support import attempt, corpus, late_trace, traced

import gradclinic


def cases(*kinds):
    return pytest.mark.parametrize("path", corpus(*kinds), ids=lambda path: path.stem)


def unchanged(function, trace=None):
    plain, plain_error = attempt(function)
    trace, result, error = traced(function, trace)
    assert repr(error) == repr(plain_error)
    assert all(map(torch.equal, result or (), plain or ()))
    return trace, error


@cases("loud", "silent")
@pytest.mark.parametrize("make", [gradclinic.trace, late_trace])
def test_names_both_lines(path, make):
    trace, _ = unchanged(runpy.run_path(str(path))["broken"], make())
    conflict = trace.conflicts[0]
    assert conflict.silent == (path.parent.name == "silent")
    for word, site in (("saved", conflict.saved), ("written", conflict.written)):
        assert site.file == str(path)
        assert f"<- {word}" in site.source or f"<- {word}" not in path.read_text()


@cases("loud", "silent", "refused", "clean")
def test_correct_code_is_not_reported(path):
    case = runpy.run_path(str(path))
    trace, error = unchanged(case.get("fixed") or case["run"])
    assert error is None and not trace.conflicts


@cases("refused")
def test_refusals_gain_one_note(path):
    case = runpy.run_path(str(path))
    _, error = unchanged(case["broken"])
    assert re.search(case["EXPECT"], str(error)) and len(error.__notes__) == 1


@cases("loud", "silent")
def test_strict_stops_at_the_write(path):
    trace, _, error = traced(runpy.run_path(str(path))["broken"], late_trace(strict=True))
    assert "stopped at this write" in str(error)
    written = trace.conflicts[0].written.source
    assert "<- written" in written or written.startswith("boxes[:, :2] =")  # the earlier of two


def test_wording(sample):
    reports = []
    for path in corpus("loud", "silent", "refused"):
        trace, _, error = traced(runpy.run_path(str(path))["broken"])
        report = error.__notes__[0] if error else str(trace)
        reports.append(f"== {path.stem}\n{report.replace(path.name, 'case.py')}\n")
        assert not re.search(r"\.data|retain_graph|downgrade", report.rpartition("\n\n")[2])
    sample("reports.txt", "\n".join(reports))
