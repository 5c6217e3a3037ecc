# %% fails
assert "[32]] is at version 13; expected version 12" in output
with old_gpus, fails(), trace() as seen:
    train_step(CRNN(), sounds, tags)
found = seen.conflicts[0]
assert found.saved.source in picked("replicas-lines", "saves")
assert found.written.source in picked("replicas-lines", "writes")
with old_gpus, fails():
    unflattened = CRNN()
    unflattened.lstm.flatten_parameters = lambda: None
    train_step(unflattened, sounds, tags)

# %% evidence
assert re.findall(r"\+(\d)", output) == list("001000111111")
assert sum(hasattr(each, "running_var") for each in model.modules()) == 13

# %% traced
assert t.conflicts[0].values_changed is False
for move in (CRNN.cuda, CRNN.float, lambda net: net.to("cuda", torch.float32)):
    assert move(CRNN()).bn.num_batches_tracked.dtype == torch.int64

# %% panel
assert list(panel.verdicts.values()) == ["fail"] + 15 * ["pass"]
with old_gpus:
    train_step(CRNN().eval(), sounds, tags)

# %% train
with old_gpus, torch.no_grad():
    batch, wanted = course.bursts(64)
    assert (model.eval()(batch.cuda()).round().cpu() == wanted).float().mean() > 0.9

# %% full-width
assert "5,532,968" in output and "[512]] is at version 13; expected version 12" in output
