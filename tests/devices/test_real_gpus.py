"""Holds the virtual GPUs against real ones. `--gpu` selects these."""

import re
import runpy

import pytest
import torch
from behaviours import outcomes
from support import ROOT, attempt, corpus, names_marks, traced
from test_data_parallel import Branches, inputs_for, step

import gradclinic

pytestmark = pytest.mark.gpu
TWO = torch.cuda.device_count() > 1


def test_the_recorded_behaviour_is_this_gpus(sample):
    recorded = (ROOT / "tests/samples/real_gpu.txt").read_text()
    sample("real_gpu.txt", outcomes(recorded.splitlines()[::2]))


def test_every_expression_agrees():
    real = outcomes()
    with gradclinic.gpus(2, virtual=True):
        assert outcomes() == real


@pytest.mark.parametrize("devices", [[0, 0], [0, 0, 0, 0]] + [[0, 1]] * TWO, ids=str)
def test_data_parallel_agrees(devices):
    """With `[0, 0]`, one GPU runs torch's real scatter, broadcast and gather."""

    def run(devices):
        torch.manual_seed(0)
        model = torch.nn.DataParallel(Branches().cuda(), devices)
        return step(model, inputs_for(11)) + [b.cpu() for b in model.buffers()]

    real = run(devices)
    with gradclinic.gpus(len(devices), virtual=True):
        virtual = run(list(range(len(devices))))
    torch.testing.assert_close(virtual, real)


def test_the_parallel_corpus_on_real_devices():
    """With one GPU, only the cases that need no second one, and with `[0, 0]` for `[0, 1]`."""
    for path in corpus("parallel"):
        source, case = path.read_text(), {}
        if not TWO and re.search("replica 1|cuda:1", source):
            continue
        exec(source if TWO else source.replace("[0, 1]", "[0, 0]"), case)
        (fixed, error), (broken, broken_error) = attempt(case["fixed"]), attempt(case["broken"])
        assert error is None, (path, error)
        if case["EXPECT"]:
            assert re.search(case["EXPECT"], str(broken_error)), (path, broken_error)
        else:
            assert not torch.equal(fixed[0], broken[0])


@pytest.mark.parametrize("path", corpus("loud", "silent", "clean"), ids=lambda path: path.stem)
def test_the_tracer_on_cuda(path):
    case = runpy.run_path(str(path))
    with torch.device("cpu" if "numpy" in path.stem else "cuda"):  # NumPy cannot reach a GPU
        clean, _, error = traced(case.get("fixed") or case["run"])
        broken = traced(case["broken"])[0] if "broken" in case else None
    assert error is None and not clean.conflicts
    if broken is not None:
        conflict = broken.conflicts[0]
        assert names_marks(conflict) or "<- saved" not in path.read_text(), conflict


def test_the_tracer_follows_real_replicas():
    class Faulty(torch.nn.Linear):
        def forward(self, x):
            y = super().forward(x).tanh()  # <- saved
            y += 1  # <- written
            return y

    model = torch.nn.DataParallel(Faulty(2, 2).cuda(), [0, int(TWO)])
    (conflict,) = traced(lambda: model(torch.ones(4, 2)).sum().backward())[0].conflicts
    assert names_marks(conflict) and conflict.saved.replica == conflict.written.replica is not None


def test_real_gpus_are_used_when_there_are_enough():
    with gradclinic.gpus(1) as one:
        picture = gradclinic.device_map(torch.nn.Linear(2, 2).cuda(), torch.ones(3, 2))
    assert not one.virtual and "1 real GPU" in repr(one) and "(3, 2) on cuda:0" in repr(picture)


def test_a_virtual_block_refuses_real_tensors():
    real = torch.ones(2).cuda()
    with gradclinic.gpus(2, virtual=True), pytest.raises(NotImplementedError, match="real CUDA"):
        real + 1
    assert (real + 1).is_cuda
