import pytest

from gradclinic.course import check, hints
from gradclinic.course.content import entries
from gradclinic.course.exercises import define, judge

EXERCISES = entries("exercise")

# Tempting answers, each as one replacement in the starter or in the solution.
WRONG = [
    (
        "sigmoid-function",
        "solution",
        "ctx.save_for_backward(y)",
        "ctx.save_for_backward(y.clone())",
    ),
    ("sigmoid-function", "solution", "grad * y", "y"),
    ("lean-relu", "starter", "save_for_backward(x)", "save_for_backward((x > 0).float())"),
    ("lean-relu", "solution", "x.clamp(", "x.data.clamp_("),
    ("repair-gate", "starter", "gate[:, 0]", "gate[:, 0].clone()"),
    ("repair-gate", "starter", "gate[:, 0]", "gate.data[:, 0]"),
    ("keep-safe-writes", "solution", "out += v", "out = out + v"),
    ("keep-safe-writes", "starter", "weights *=", "weights.data *="),
    ("copying-flip", "starter", "out = clips\n", "out = clips.data\n"),
    ("copying-flip", "starter", "out = clips\n", "out = clips.view_as(clips)\n"),
    ("copying-flip", "solution", "clips.clone()", "clips.detach().clone()"),
    ("real-test", "solution", "assert torch.equal(clips, x)", "assert False"),
    ("real-test", "solution", "assert torch.autograd.gradcheck", "print"),
    ("real-test", "solution", "torch.equal(flip(clips), expected)", "flip(clips) is not None"),
    ("hedge-update", "starter", "        optimizer.step()", "    optimizer.step()"),
    ("hedge-update", "solution", "(alpha * losses).sum()", "losses.mean()"),
    ("hedge-update", "solution", "optimizer.zero_grad()", "pass"),
    ("actor-critic", "solution", "inputs=list(actor.parameters())", ""),
    ("actor-critic", "starter", "actor_loss.backward()", "actor_loss.backward(retain_graph=True)"),
    ("straight-through", "solution", "p + (p.round() - p).detach()", "p.round()"),
    ("straight-through", "starter", "p.data", "p.detach()"),
    ("safe-function", "solution", "grad * 3 * x**2", "grad.mul_(3 * x**2)"),
    ("safe-function", "starter", "grad *=", "grad = grad *"),
    ("threaded-apply", "solution", "set_grad_enabled(grad_enabled)", "enable_grad()"),
    ("threaded-apply", "solution", "raise result", "pass"),
    ("threaded-apply", "solution", "return results", "return results[::-1]"),
    ("batch-loss", "starter", ".mean()", ".sum()"),
    ("batch-loss", "starter", ".mean()", ".sum() / len(shard_sizes)"),
    ("move-template", "starter", "template.cuda()", "nn.Parameter(template)"),
    ("move-template", "starter", "unsqueeze(1)", "unsqueeze(1).cuda()"),
    ("left-behind", "starter", "self.finish(x)", "self.project(x)"),
    (
        "left-behind",
        "starter",
        "[nn.Linear(4, 4).cuda() for _ in range(2)]",
        "nn.ModuleList(nn.Linear(4, 4) for _ in range(2))",
    ),
    ("move-model", "starter", "FloatTensor)", "FloatTensor).eval()"),
    ("move-model", "solution", ", torch.float32", ""),
    ("own-counters", "solution", "piece.clone()", "piece.data"),
    ("own-counters", "solution", "piece.clone()", "piece.view_as(piece)"),
    ("two-views", "starter", "model(first)", "model(first).clone()"),
    ("two-views", "starter", "model(first)", "model(first).detach()"),
    ("two-views", "starter", "model(first)", "model.eval()(first)"),
    ("rank-loss", "solution", " * world_size", ""),
    ("mystery-1", "starter", "features -=", "features.data -="),
    ("mystery-2", "starter", "total +=", "total = total +"),
    ("mystery-2", "starter", "taken.scatter_", "taken.data.scatter_"),
    ("mystery-3", "starter", "optimizer.step()", "optimizer.step(); state = state.clone()"),
    ("mystery-3", "solution", "state.detach()", "None"),
    ("mystery-4", "starter", "as_tensor", "from_numpy"),
    ("mystery-5", "starter", "gain *= 0.5", "gain = gain * 0.5"),
    ("mystery-6", "starter", "(x, class_weights)\n", "(x, class_weights=class_weights)\n"),
]


def verdict(name, source):
    return judge(name, define(name, source))


@pytest.mark.parametrize("name", EXERCISES)
def test_the_solution_passes_and_the_starter_is_not_attempted(name):
    exercise = EXERCISES[name]
    assert verdict(name, exercise["solution"]).kind == "passed"
    assert verdict(name, "# a comment\n" + exercise["starter"]).kind == "not attempted"
    assert len(exercise["hints"]) >= 2 and any(wrong[0] == name for wrong in WRONG)


@pytest.mark.parametrize(("name", "base", "old", "new"), WRONG)
def test_tempting_answers_are_rejected(name, base, old, new):
    assert old in EXERCISES[name][base]
    assert verdict(name, EXERCISES[name][base].replace(old, new)).kind == "wrong"


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("move-template", "return self.template", "return self.template.to(code.device)"),
        ("mystery-1", "maps.flatten(1)", "maps.flatten(1).clone()"),
        ("mystery-2", "masked_fill(taken,", "masked_fill(taken.clone(),"),
        ("mystery-4", "position += move", "position = position + move"),
        ("move-model", "type(torch.cuda.FloatTensor)", "float().cuda()"),
    ],
)
def test_other_right_answers_pass(name, old, new):
    assert verdict(name, EXERCISES[name]["starter"].replace(old, new)).kind == "passed"


@pytest.mark.parametrize("name", EXERCISES)
def test_a_malformed_answer_gets_help(name):
    for answer in (3, lambda: None, lambda *args: "text", type("Empty", (), {})):
        assert judge(name, answer).kind == "wrong"


def test_what_a_learner_sees(capsys):
    check("repair-gate", lambda a, b: a * b)
    hints("repair-gate")
    assert "values are" in (printed := capsys.readouterr().out) and printed.count("Hint") == 3
    with pytest.raises(ValueError, match="Did you mean 'repair-gate'"):
        check("repair gate", None)
