"""Runs a script under `torchrun` from a notebook, and leaves no process behind."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import tempfile
import time

import psutil  # type: ignore[import-untyped]


def torchrun(*command: str | os.PathLike[str], processes: int = 2, timeout: float = 180) -> None:
    """Run a script and its arguments in CPU processes that meet on loopback, and print its output.

    Raises if a rank fails or the time runs out.
    """
    __tracebackhide__ = True
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    launch += ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    settings = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "PYTHONUNBUFFERED": "1"}
    settings |= {
        "linux": {"GLOO_SOCKET_IFNAME": "lo"},
        "darwin": {"GLOO_SOCKET_IFNAME": "lo0"},
        "win32": {"USE_LIBUV": "0"},
    }.get(sys.platform, {})
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        launcher = psutil.Popen(
            [*launch, *map(str, command)],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=errors,
            env=os.environ | settings,
        )
        status = _wait(launcher, timeout)
        output.seek(0)
        errors.seek(0)
        print(output.read().decode(errors="replace"), end="")
        log = errors.read().decode(errors="replace")
    if status is None:
        raise TimeoutError(f"torchrun was stopped after {timeout} s.\n{log[-2000:]}")
    if status != 0:
        raise RuntimeError(f"A rank failed.\n{_first_traceback(log) or log[:4000]}")


def _first_traceback(log: str) -> str:
    """One rank's traceback, less the frames inside libraries."""
    rank = re.search(r"^\[rank\d+\]: ", log, re.MULTILINE)
    if rank is None:
        return ""
    lines = [line for line in log.splitlines(keepends=True) if line.startswith(rank[0])]
    text = "".join(line.removeprefix(rank[0]) for line in lines)
    return rank[0] + re.sub(r'  File ".*-packages.*\n(    .*\n)*', "", text).rstrip()


def _wait(launcher: "psutil.Popen", timeout: float) -> int | None:
    """The ranks are in sessions of their own, so we keep our own list of them."""
    family, deadline = {launcher}, time.monotonic() + timeout
    try:
        while launcher.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(psutil.Error):
                family.update(launcher.children(recursive=True))
            time.sleep(0.1)
        return launcher.poll()
    finally:
        with contextlib.suppress(psutil.Error):
            launcher.suspend()  # so that it starts no rank while we count them
            family.update(launcher.children(recursive=True))
        for process in family:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(family, timeout=5)
