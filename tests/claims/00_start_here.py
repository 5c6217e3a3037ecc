# %% see
assert y._version == 1 and "line 4" in output

# %% panel
assert list(panel.verdicts.values()) == ["fail", "pass"]
(x.sigmoid().clone().add_(1)).sum().backward()
