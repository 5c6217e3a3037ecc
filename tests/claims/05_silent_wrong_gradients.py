# %% data
assert not x.grad.any() and y._version == 0

# %% training
assert losses[0] > losses[-1] > 3 * curves["out of place"][-1]

# %% traced
assert t.conflicts[0].silent

# %% panel
wrong = "silently wrong"
assert list(panel.verdicts.values()) == [
    "fail",
    "fail",
    wrong,
    "pass",
    "fail",
    wrong,
    "fail",
    wrong,
]

# %% numpy
assert weight.grad.tolist() == [7, 8] and torch.as_tensor(array).data_ptr() == array.ctypes.data

# %% fused
assert weight._version == 0 and abs(x.grad.item() - 2) < 1e-3

# %% on-ctx
assert x.grad.item() == 26 and h._version == 1

# %% hooks
assert torch.allclose(x.grad, x.exp() + 1)
x.grad = None
with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), torch.detach):
    y = x.exp()
y.add_(1).sum().backward()
assert torch.allclose(x.grad, x.exp())

# %% checkpoint
assert x.grad.item() == 10 and y.item() == 2

# %% written-gradient
assert a.grad.item() == b.grad.item() == 6

# %% no-grad
assert y.item() == 6 and x.grad.item() == 2 and not t.conflicts
