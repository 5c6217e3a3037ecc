import gc
import weakref

import pytest
import torch
from support import leaf

from gradclinic import switches


def step(write, scale=1):
    x = leaf()
    y = x.exp() * 1 if write == "safe" else x.exp()
    if write == "data":
        y.data.add_(1)
    elif write == "detach":
        y = y.detach() + x
    else:
        y += 1
    (y * scale).sum().backward()
    return [x.grad]


WRITES = ["loud", "data", "detach", "safe"]


def test_verdicts_with_and_without_a_reference():
    compared = switches(step, {"write": WRITES}, reference=lambda: step("safe"))
    assert list(compared.verdicts.values()) == ["fail", "silently wrong", "silently wrong", "pass"]
    alone = switches(step, {"write": WRITES})
    assert list(alone.verdicts.values()) == ["fail", "silently wrong", "pass", "pass"]


def test_a_click_shows_that_states_error_lines_and_picture():
    panel = switches(step, {"write": WRITES[:2], "scale": {"<one>": 1, "two": 2}})
    *rows, outcome = panel.widget.children
    assert "inplace operation" in outcome.value and "<code>y += 1</code>" in outcome.value
    assert "scale: &lt;one&gt;" in outcome.value and "<one>" not in panel._repr_html_()
    rows[0].children[1].value = "data"
    assert "Silently wrong" in outcome.value and "<code>y.data.add_(1)</code>" in outcome.value
    assert "<code>y += 1" not in outcome.value and "return [x.grad]" not in outcome.value
    assert outcome.value.count("<img") == 2


def test_an_unexpected_error_is_raised_with_its_state():
    with pytest.raises(RuntimeError, match="inplace") as caught:
        switches(step, {"write": ["safe", "loud"]}, expect="same device")
    assert "write=loud" in caught.value.__notes__[-1]
    with pytest.raises(TypeError):
        switches(step, {"write": ["safe"], "scale": [None]})


def test_a_returned_loss_is_run_backward():
    panel = switches(
        lambda inplace: torch.nn.ReLU(inplace)(leaf().exp()).sum(), {"inplace": [True, False]}
    )
    assert list(panel.verdicts.values()) == ["fail", "pass"]


def test_it_keeps_no_tensor_and_leaves_the_random_state():
    made = []

    def function(fail):
        y = leaf().exp()
        made.append(weakref.ref(y.untyped_storage()))
        (y.add_(1) if fail else y).sum().backward()

    state = torch.get_rng_state()
    panel = switches(function, {"fail": [True, False]})
    gc.collect()
    assert panel.verdicts and [storage() for storage in made] == [None, None]
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "must be a dict"),
        ({"write": "loud"}, "needs a list"),
        ({"write": []}, "at least one"),
        ({"write": [1, "1"]}, "own label"),
        ({"wrote": [1]}, "do not fit"),
        ({"write": range(9), "scale": range(9)}, "81 states"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        switches(step, options)
