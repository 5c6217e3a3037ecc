import inspect
import sys

import pytest
import torch
from torch import nn

from gradclinic.course import check, hints
from gradclinic.course.content import define, entries, source_of
from gradclinic.course.judging import judge

EXERCISES = entries("exercise")


def answers(kind):
    return [
        pytest.param(name, answer, id=f"{name}-{number}")
        for name, exercise in EXERCISES.items()
        for number, answer in enumerate(exercise[kind])
    ]


def verdict(name, source):
    return judge(name, define(name, source))


def seen(capsys, name, *edits):
    check(name, define(name, source_of(name, {"starter": edits})))
    return capsys.readouterr().out


@pytest.mark.parametrize("name", EXERCISES)
def test_the_solution_passes_and_the_starter_shows_its_symptom(name):
    exercise = EXERCISES[name]
    solved = verdict(name, source_of(name))
    assert solved.kind == "passed", solved
    untouched = verdict(name, "# a comment\n" + exercise["starter"])
    assert untouched.kind == "not attempted" and untouched.text and not untouched.conflicts
    assert len(exercise["hints"]) >= 2 and exercise["level"] in (1, 2, 3)
    assert exercise["others"] and len(exercise["mistakes"]) >= 2


@pytest.mark.parametrize(("name", "answer"), answers("others"))
def test_a_right_answer_of_another_form_passes(name, answer):
    assert source_of(name, answer) != source_of(name)
    found = verdict(name, source_of(name, answer))
    assert found.kind == "passed", found


@pytest.mark.parametrize(("name", "answer"), answers("mistakes"))
def test_a_tempting_answer_is_rejected_and_its_mistake_named(name, answer):
    found = verdict(name, source_of(name, answer))
    assert (found.kind, found.mistake) == ("wrong", answer.get("says", "")), found


@pytest.mark.parametrize("name", EXERCISES)
def test_a_malformed_answer_gets_help(name):
    for answer in (3, lambda: None, lambda *args: "text", type("Empty", (), {})):
        assert judge(name, answer).kind == "wrong"


def test_an_answer_that_exits_gets_a_verdict():
    assert judge("repair-gate", lambda *args: sys.exit(0)).error == "SystemExit: 0"


def test_an_error_comes_with_the_learners_line_and_print(capsys):
    text = seen(capsys, "first-fix", "y *= 3", "print('so far', y.shape)\n    y = y * three")
    assert "NameError" in text and "At line 4: y = y * three" in text
    assert "so far torch.Size([4])" in text


def test_the_line_is_found_inside_a_replica(capsys):
    text = seen(capsys, "move-template", "unsqueeze(1)", "unsqueeze(1) * 1")
    assert "At line 8: return self.template +" in text


def test_wrong_numbers_stand_beside_the_right_ones_and_never_change(capsys):
    text = seen(capsys, "first-fix", "y *= 3", "y = y * 6")
    assert "the result is 2 times what it should be" in text
    yours, expected = (
        [float(number) for number in line.split()[1:]]
        for line in text.splitlines()
        if line.startswith(("yours:", "expected:"))
    )
    assert yours == pytest.approx([2 * number for number in expected], rel=1e-3)
    torch.rand(5)
    assert seen(capsys, "first-fix", "y *= 3", "y = y * 6") == text


def test_an_answer_is_compared_with_the_right_one_that_is_nearest(capsys):
    text = seen(capsys, "two-views", "model(first)", "model(first).detach()")
    assert "the gradient of" in text and "the result" not in text


def test_a_mistake_is_known_by_what_it_does():
    found = judge("first-fix", lambda x: (y := x.tanh(), y.data.mul_(3))[0])
    assert "`.data` hides" in found.mistake and found.conflicts[0].silent


def test_an_unfinished_answer_is_told_so(capsys):
    text = seen(
        capsys, "sigmoid-function", "# Save what backward needs.", "ctx.save_for_backward(y)"
    )
    assert "still a `...` to fill in" in text


def test_an_edit_to_a_helper_is_an_attempt():
    edited = source_of("gan-loop", {"starter": ["out += h", "out = out + h"]})
    assert verdict("gan-loop", edited).kind == "wrong"


def test_a_debugging_print_is_no_change_of_a_reordered_program():
    edited = source_of("reorder-write").replace(
        "    loss =", "    print(x, x._version)\n    loss ="
    )
    assert verdict("reorder-write", edited).kind == "passed"


def test_a_check_leaves_the_random_numbers_and_hooks_alone():
    state = torch.get_rng_state()
    verdict("left-behind", EXERCISES["left-behind"]["starter"])
    assert torch.equal(torch.get_rng_state(), state)
    assert not inspect.getmodule(nn.Module)._global_forward_pre_hooks


def test_hints_and_a_misspelt_name(capsys):
    hints("repair-gate")
    assert capsys.readouterr().out.count("Hint") == 3
    with pytest.raises(ValueError, match="Did you mean 'repair-gate'"):
        check("repair gate", None)
