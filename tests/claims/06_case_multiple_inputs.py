# %% fails
assert patches["small"].device.type == "cpu" and model.small[0].weight.is_cuda
assert picked("inputs-lines", "stranded") == ["patches, labels = next(iter(loader))"]

# %% miniature
other = nn.Linear(1, 1)
other.cuda()
assert not x.is_cuda and moved.is_cuda and other.weight.is_cuda

# %% wrapped
assert "on cpu and the output is on cuda:0" in output

# %% four-calls
assert torch.allclose(joined, nn.DataParallel(layer, device_ids=[0, 1])(batch))
import dataclasses

held = dataclasses.make_dataclass("Held", ["x"])(batch)
second = scatter({"a": [batch], "names": list("abcd"), "held": held}, [0, 1])[1]
assert len(second["a"][0]) == 2 and second["names"] == list("abcd") and second["held"] is held

# %% panel
for (wrapped, _, inputs), verdict in panel.verdicts.items():
    assert verdict == ("pass" if wrapped == "True" or inputs == "x = x.cuda()" else "fail")

# %% train
batch, classes = course.marked_patches(200)
assert (trained(**batch).argmax(1).cpu() == classes).float().mean() > 0.9

# %% counting
assert counting.calls == 0 and counting.sizes == 6 * [2]

# %% batchnorm
assert norm.running_mean.item() == 2

# %% prefix
assert parallel.module.classifier is model.classifier and '"module.weight"' in output

# %% vector
assert loss.shape == (2,)

# %% weigh
assert re.findall(r"([\d.]+) MB", output) == ["9.9", "234.5", "58.9", "494.6"]
assert re.findall(r"([\d.]+) billion", output) == ["1.31", "0.12", "30.69", "0.25"]
