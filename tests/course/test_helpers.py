import math

import psutil
import pytest
import torch

from gradclinic.course import fails, gradient_error, torchrun


def test_fails_accepts_only_its_own_error(capsys):
    with fails("boom"):
        raise ValueError("boom")
    assert capsys.readouterr().out == "ValueError: boom\n"
    with pytest.raises(KeyError), fails("boom"):
        raise KeyError("other")
    with pytest.raises(AssertionError, match="should fail"), fails():
        pass


def test_gradient_error():
    right = [torch.tensor([3.0]), torch.tensor([4.0])]
    assert gradient_error([None, right[1]], right) == pytest.approx(0.6)
    assert gradient_error(torch.tensor(math.nan), torch.tensor(1.0)) == math.inf
    with pytest.raises(ValueError, match="shape"):
        gradient_error(torch.ones(2), torch.ones(1))


@pytest.mark.parametrize(
    ("rank_one", "timeout", "error", "message"),
    [("raise KeyError('mine')", 90, RuntimeError, "mine"), ("pass", 12, TimeoutError, "stopped")],
)
def test_torchrun_raises_and_leaves_no_process(tmp_path, rank_one, timeout, error, message):
    script = tmp_path / "ranks.py"
    script.write_text(f"import os, time\nif os.environ['RANK'] == '1': {rank_one}\ntime.sleep(100)")
    with pytest.raises(error, match=message):
        torchrun(script, timeout=timeout)
    commands = (process.info["cmdline"] or () for process in psutil.process_iter(["cmdline"]))
    assert not any(str(script) in command for command in commands)
