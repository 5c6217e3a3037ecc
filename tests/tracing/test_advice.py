"""Each kind of advice, followed to the letter, gives the gradients that were meant.

A program takes `followed`. Unless a test says otherwise, what was meant is what it gives as it is,
when every saved tensor is a copy.
"""

import re
import runpy

import pytest
import torch
import torch.nn.functional as F
from support import attempt, corpus, leaf, traced
from torch import nn
from torch.utils.checkpoint import checkpoint


def with_copies(program):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):
        return program()


def seeded(program, *arguments):
    def run():
        torch.manual_seed(0)
        return program(*arguments)

    return run


def same(first, second):
    return all(torch.allclose(a, b, atol=1e-6) for a, b in zip(first, second, strict=True))


def holds(program, words, meant=None):
    trace, _, _ = traced(seeded(program, False))
    assert words in " ".join(str(trace).split()), trace
    trace, got, error = traced(seeded(program, True))
    assert error is None and not trace.conflicts
    assert same(got, seeded(meant)() if meant else with_copies(seeded(program, False)))


def offered(trace):
    found = re.search(r"Write\s+`([^`]+)`", str(trace.conflicts[0]))
    return found and found[1]


def follow(source, folder):
    """Whether a replacement line was offered. If so, it must keep the results."""
    path = folder / "case.py"
    path.write_text(source)
    broken = runpy.run_path(str(path))["broken"]
    trace, _, _ = traced(broken)
    if not (offer := offered(trace)):
        return False
    lines, at = source.splitlines(), trace.conflicts[0].written.line - 1
    lines[at] = re.match(" *", lines[at])[0] + offer
    patched = folder / "patched.py"
    patched.write_text("\n".join(lines))
    got, error = attempt(runpy.run_path(str(patched))["broken"])
    assert error is None and same(got, with_copies(broken)), offer
    return True


@pytest.mark.parametrize("path", corpus("loud"), ids=lambda path: path.stem)
def test_a_replacement_line_in_the_corpus(path, tmp_path):
    assert follow(path.read_text(), tmp_path) or not path.stem.startswith("residual_")


@pytest.mark.parametrize(
    ("before", "write", "after", "expected"),
    [
        ("pass", "y += 1", "y", True),
        ("pass", "y *= x - 1", "y", True),
        ("z = y", "y += 1", "z", False),
        ("z = y[:2]", "y += 1", "z", False),
        ("z = y.detach()", "y += 1", "z * y", False),
        ("z = {'kept': [y]}", "y += 1", "z['kept'][0]", False),
        ("z = torch.nn.Module(); z.y = y", "y += 1", "z.y", False),
        ("z = y.detach().numpy()", "y += 1", "y * float(z[0])", False),
        ("pass", "y += torch.ones(3).double()", "y", False),
        ("pass", "with torch.no_grad():\n        y += 1", "y", False),
        ("z = []", "for _ in 'ab':\n        y *= y.sin()\n        z.append(y)", "sum(z)", False),
    ],
)
def test_a_replacement_line_only_where_nothing_else_has_the_tensor(
    tmp_path, before, write, after, expected
):
    source = (
        "import torch\n"
        "def broken():\n"
        "    x = torch.linspace(0, 1, 3).requires_grad_()\n"
        f"    y = x.exp()\n    {before}\n    {write}\n    ({after}).square().sum().backward()\n"
        "    return [x.grad]\n"
    )
    assert follow(source, tmp_path) == expected


def test_the_same_program_always_gets_the_same_advice():
    (path,) = (path for path in corpus("loud") if "maml" in path.stem)
    broken = runpy.run_path(str(path))["broken"]
    assert {offered(traced(broken)[0]) for _ in range(6)} == {"fast = fast - 0.1 * grad"}


def test_clone_the_output():
    def program(followed):
        x = leaf(2, 3)
        y = x.sigmoid().clone() if followed else x.sigmoid()
        y[:, 0] *= 2
        y.square().sum().backward()
        return [x.grad]

    holds(program, "`clone()` the result of `sigmoid` before anything else gets it")


def test_clone_the_input_of_a_row_that_only_shares_a_counter():
    def program(followed):
        weight, path = leaf(2, 2), torch.ones(3, 2)
        for t in range(2):
            path[t + 1] = (path[t].clone() if followed else path[t]) @ weight
        path.sum().backward()
        return [weight.grad]

    holds(program, "give `matmul` a `clone()` of its input")


@pytest.mark.parametrize("used_later", [False, True])
def test_the_flag_only_if_the_result_is_all_that_is_used(used_later):
    def program(followed):
        x = leaf()
        h = x * 1
        skip = (h.clone() if followed and used_later else h).sin()
        out = F.relu(h, inplace=used_later or not followed)
        (out + skip + h * used_later).sum().backward()
        return [x.grad]

    holds(program, "Is its result the only way in which later lines use that tensor?")


def gan(order):
    generator, critic, z = nn.Linear(2, 2), nn.Linear(2, 1), torch.randn(4, 2)
    optimizer = torch.optim.SGD(critic.parameters(), lr=0.5)
    fake = generator(z)
    loss = -critic(fake).mean()
    critic(fake.detach()).square().mean().backward()
    if order == "step after":
        loss.backward(inputs=list(generator.parameters()))
    optimizer.step()
    if order != "step after":
        (-critic(fake).mean() if order == "forward again" else loss).backward()
    return [generator.weight.grad, critic.weight.detach()]


def test_two_optimizers_and_the_old_weights():
    holds(lambda followed: gan("step after" * followed), "give this backward `inputs=`")


def test_two_optimizers_and_the_new_weights():
    def meant():
        critic_weight = gan("forward again")[1]
        torch.manual_seed(0)
        nn.Linear(2, 2), nn.Linear(2, 1)
        return [-critic_weight.T * torch.randn(4, 2).mean(0), critic_weight]

    holds(lambda followed: gan("forward again" * followed), "run the saved line again", meant)


def test_a_tensor_that_a_checkpoint_reads_again():
    def program(followed, checkpointed=True):
        layer, x, gain = nn.Linear(3, 3), torch.randn(2, 3), torch.ones(())
        for _ in range(3):
            if not checkpointed:
                x = (layer(x) * gain.clone()).tanh()
            elif followed:
                step = lambda x, gain: (layer(x) * gain).tanh()  # noqa: E731
                x = checkpoint(step, x, gain.clone(), use_reentrant=False)
            else:
                x = checkpoint(lambda x: (layer(x) * gain).tanh(), x, use_reentrant=False)  # noqa: B023
            gain *= 0.5
        x.sum().backward()
        return [layer.weight.grad]

    holds(program, "Pass a `clone()` of it to `checkpoint`", lambda: program(False, False))


def test_max_norm():
    def program(followed):
        table, x = nn.Embedding(4, 3, max_norm=0.1), leaf()
        scores = x @ (table.weight.clone() if followed else table.weight).T
        (scores.sum() + table(torch.tensor([0])).sum()).backward()
        return [x.grad, table.weight.grad]

    holds(program, "Because of `max_norm`")


def test_a_library_is_not_to_be_edited(tmp_path):
    library = tmp_path / "site-packages" / "cache.py"
    library.parent.mkdir()
    library.write_text("def update(cache):\n    cache += 1\n")
    update = runpy.run_path(str(library))["update"]

    def program(followed):
        x, cache = leaf(), torch.ones(3)
        loss = (x * (cache.clone() if followed else cache)).sum()
        update(cache)
        loss.backward()
        return [x.grad]

    holds(program, "inside a library")
    assert not offered(traced(lambda: program(False))[0])


def test_numpy_and_ctx():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, followed):
            ctx.x = x.clone() if followed else x
            return x * x

        @staticmethod
        def backward(ctx, grad):
            return 2 * ctx.x * grad, None

    def program(followed):
        x, array = leaf(), torch.ones(3).numpy()
        h = x * (torch.tensor if followed else torch.from_numpy)(array)
        loss = Square.apply(h, followed).sum()
        array += 1
        h.add_(1)
        loss.backward()
        return [x.grad]

    for words in ("`torch.tensor(array)`", "Keep a `clone()` of it on `ctx`"):
        holds(program, words, lambda: [2 * torch.randn(3)])


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("refused/ppo_old_log_probs_keep_their_graph", "fixed value (old log-probabilities"),
        ("refused/spiking_membrane_never_reset", "start afresh for each sample, reset it"),
        ("refused/cached_activation_backward_twice", "compute it again inside the loop"),
        ("refused/backward_hook_then_inplace_relu", "has the hook"),
        ("loud/ppo_advantage_keeps_critic_graph", "such as an advantage or a target? Then `det"),
        ("loud/rnn_hidden_state_kept_with_retain_graph", "`detach()` it between iterations"),
        ("silent/checkpoint_repeats_power_iteration", "Keep that layer outside the checkpoint"),
    ],
)
def test_the_answer_that_fits_is_the_cases_own_fix(name, words):
    (path,) = (path for path in corpus(name.partition("/")[0]) if path.stem in name)
    case = runpy.run_path(str(path))
    assert words in " ".join(str(traced(case["broken"])[0]).split())
    trace, gradients, error = traced(case["fixed"])
    assert error is None and not trace.conflicts and all(each.any() for each in gradients[:1])
