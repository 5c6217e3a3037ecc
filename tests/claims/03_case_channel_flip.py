# %% fails
assert re.search(
    r"\[8, 128, 1, 1\]\], which is output 0 of Relu\w*, is at version 2; expected version 1", output
)
with fails(), trace() as seen:
    model(video).sum().backward()
found = seen.conflicts[0]
assert found.saved.source in picked("flip-lines", "saves")
assert found.written.source in picked("flip-lines", "writes")

# %% other-branch
assert "modified by an inplace operation" in output

# %% forward-half
assert "agree: True" in output and first.data_ptr() == second.data_ptr() == x.data_ptr()

# %% panel
for flag in ("True", "False"):
    assert [panel.verdicts[flip, flag] for flip in flips] == 3 * ["fail"] + 2 * [
        "silently wrong"
    ] + 2 * ["pass"]

# %% gradcheck
assert output.strip() == "True"
whole = resnet(CopyingFlip(4)).double()
assert torch.autograd.gradcheck(whole, video.cpu().double().requires_grad_(), fast_mode=True)

# %% train
frames, labels = course.gratings(clips=100)
with torch.no_grad():
    votes = model.eval()(frames.to(device)).view(100, 4, -1).mean(dim=1)
assert (votes.argmax(1).cpu() == labels).float().mean() > 0.9

# %% full-width
assert "25,557,032" in output
assert re.search(r"\[8, 2048, 2, 2\].* is at version 2; expected version 1", output)

# %% price
without, copying = map(int, re.findall(r"(\d+) MiB", output))
assert copying > 1.2 * without
with torch.device("meta"):
    assert resnet50(CopyingFlip(8))[:-3](torch.empty(8, 3, 224, 224)).shape[1:] == (2048, 7, 7)

# %% forward-changes
assert gradient_error(*outputs) > 0.1
