# %% run
assert losses0 != losses1 and losses0[-1] < losses0[0] / 2 and losses1[-1] < losses1[0] / 2
stays = nn.Module()
stays.template = torch.ones(1).cuda()
assert stays.to("cuda:1").template.device.index == 0
sampler = torch.utils.data.DistributedSampler(range(20), num_replicas=2, rank=0)
first_epoch = list(sampler)
assert list(sampler) == first_epoch
sampler.set_epoch(1)
assert list(sampler) != first_epoch

# %% compare
assert gradient_error(gradients0, gradients1) == 0 and gradient_error(gradients0, model) < 1e-4

# %% average
assert rank0.grad.item() == rank1.grad.item() == x.mean().item()

# %% fails
assert "[16]] is at version" in output

# %% counters
(a, b), (c, d) = (map(int, re.findall(r": (\d+)", line)) for line in output.splitlines()[-2:])
assert a == c and d > b

# %% panel
assert list(panel.verdicts.values()) == ["fail", "pass", "pass", "pass"]
if torch.__version__ >= "2.12":
    two_passes("none", "this torch's")
with course.one_rank(), fails("only work with GPU modules"):
    DistributedDataParallel(nn.SyncBatchNorm.convert_sync_batchnorm(small_net()))
