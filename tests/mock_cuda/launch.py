"""Run Python with a CUDA build of torch on mock GPUs. It needs Linux, `cc` and `nm`.

    python tests/mock_cuda/launch.py 2 -m pytest --gpu

Torch's own CUDA code then runs: device checks, copies, streams, scatter and gather, and autograd's
thread for each device. The arithmetic is the CPU's, so this never counts as a run on a GPU.
"""

import importlib.util
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
# What nvcc's own header would define. The wheels do not ship it.
HOST_DEFINES = """\
#define __device_builtin__
#define __host__
#define __device__
#define __align__(n) __attribute__((aligned(n)))
#define __builtin_align__(n) __align__(n)
#define CUDARTAPI
"""


def build(folder, devices):
    torch = Path(importlib.util.find_spec("torch").origin).parent
    header = next(torch.parent.glob("nvidia/*/include/driver_types.h"), None)
    if header is None:
        sys.exit(f"Mock GPUs need PyPI's CUDA build of torch for Linux, and {torch} is not one.")
    needs = subprocess.check_output(["nm", "-Du", *torch.glob("lib/*.so")], text=True)
    names = set(re.findall(r" U ((?:__cuda[LG]|cu(?:da|blas|dnn)?[A-Z]|nccl)\w*)", needs))
    names = {name for name in names if not re.search("GetError[SN]|GetProperty|Version$", name)}
    (folder / "crt").mkdir()
    (folder / "crt/host_defines.h").write_text(HOST_DEFINES)
    rest, library = folder / "rest.c", folder / "libcuda.so.1"
    rest.write_text(
        "".join(f"__attribute__((weak)) int {name}() {{return 0;}}\n" for name in names)
    )
    options = ["-shared", "-fPIC", f"-DDEVICES={devices}", f"-I{folder}", f"-I{header.parent}"]
    options += [f"-Wl,-soname,{library.name}", "-o", library]
    subprocess.check_call(["cc", *options, *HERE.glob("*.c"), rest])
    return library


if __name__ == "__main__":
    if len(sys.argv) < 3 or not sys.argv[1].isdigit():
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        path = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
        settings = {"LD_PRELOAD": str(build(Path(folder), sys.argv[1])), "PYTHONPATH": path}
        sys.exit(subprocess.call([sys.executable, *sys.argv[2:]], env=os.environ | settings))
