# %% names
assert a.tolist() == [10, 10, 2] and copy.tolist() == [2, 2, 2] and b.tolist() == [11, 11, 3]

# %% views
assert ["copy" in line for line in output.splitlines()] == 5 * [False] + 3 * [True]
assert a.T.flatten().data_ptr() != a.data_ptr()

# %% chain-rule
assert torch.allclose(x.grad, 3 * x.cos())

# %% exp-saves
assert output.strip() == "['_saved_result']"

# %% not-a-copy
assert "True" in output

# %% saved-table
assert [row["keeps"] for row in saved((x + 2).sin().log().tanh().relu()).rows] == [
    "nothing",
    "self",
    "self",
    "result",
    "result",
]

# %% product
assert node._saved_self is None and node._saved_mat2 is not None

# %% make-dot
assert graph.source.count('label="mat1') == 2 and graph.source.count('label="mat2') == 1

# %% square
assert x.grad.tolist() == [10, 20]

# %% cost
assert saved(result).nbytes > 100 * sum(p.nbytes for p in net.parameters())

# %% second-time
h = x + 1  # nothing is saved, so nothing is missed
h.sum().backward()
h.mean().backward()
