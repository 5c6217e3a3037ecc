# %% harmless
assert x.grad.tolist() == [2, 2]

# %% counting
assert y._version == 2 and x.clone().detach_().requires_grad_()._version == 0

# %% family
assert (y._version, data._version, copy._version) == (2, 1, 1) and y.tolist() == [4, 4, 3]

# %% versions-table
table = table.rows
assert [row["memory"] for row in table] == list("AAAAB")
assert [row["counter"] for row in table] == ["#1", "#1", "#1", "#2", "#3"]

# %% panel
assert list(panel.verdicts.values()) == 5 * ["pass"] + 3 * ["fail"] + ["silently wrong"] + 6 * [
    "pass"
]

# %% traceback
assert "loss.backward()" in output and "in loss_of" not in output
assert re.search(
    r"\[2, 4\]\], which is output 0 of Sigmoid\w*, is at version 1; expected version 0", output
)

# %% anomaly
assert "hidden = layer(batch).sigmoid()" in output and "hidden *= 2" not in output

# %% saved-input
assert re.search(r"output 0 of Add(Backward0)?,", output)


def named(write):
    h = torch.ones(2, requires_grad=True).neg()
    y = h.sin()
    write(h)
    try:
        y.sum().backward()
    except RuntimeError as error:
        return re.search(r"output 0 of (?:\w+::)*(\w+?)(Backward0)?,", str(error))[1]


assert named(torch.relu_) == "Relu" and named(lambda h: h.__setitem__(0, 1)) == "CopySlices"
assert named(lambda h: h.detach().zero_()) == "Neg" and named(lambda h: h.mul_(2).add_(1)) == "Add"

# %% make-dot-raises
make_dot(loss)

# %% inference
(weight * cached.clone()).sum().backward()
try:
    cached._version
except RuntimeError:
    pass
else:
    raise AssertionError("It has a counter.")
