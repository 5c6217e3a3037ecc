"""Set up .venv if need be, then run one job. Further arguments are passed on to that job.

python run.py lab            open the course in JupyterLab
python run.py test [--gpu]   run every test and notebook; --gpu needs CUDA and adds the GPU tests
python run.py site           build the course and the manual into build/site
python run.py stamp [URL]    write the badges, set-up cells and tables from their sources
"""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
TORCH = "torch==2.13.0"
CPU_INDEX = "https://download.pytorch.org/whl/cpu"
CUDA_INDEX = "https://download.pytorch.org/whl/cu130"


def works(*command, quiet=False):
    try:
        return subprocess.run(command, cwd=ROOT, capture_output=quiet).returncode == 0
    except OSError:
        return False


def install_torch(python=PYTHON):
    def pip(*arguments, quiet=False):
        return works(python, "-m", "pip", "install", *arguments, quiet=quiet)

    if sys.platform == "darwin":
        return pip(TORCH)
    if works("nvidia-smi", "-L", quiet=True):  # PyPI's build has CUDA on Linux only
        if os.name == "nt":
            return pip(TORCH, "--index-url", CUDA_INDEX)
        return pip(TORCH.replace("==", "===")) or pip(TORCH)  # with ==, pip prefers a +cpu build
    return pip(f"{TORCH}+cpu", quiet=True) or pip(f"{TORCH}+cpu", "--index-url", CPU_INDEX)


def set_up(extras):
    """Install what is missing. A marker file is there for as long as pip is, to spot a cut."""
    installing, installed = VENV / "installing", VENV / f"installed-{extras}"
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + bytes(ROOT)).hexdigest()
    usable = not installing.exists() and works(PYTHON, "-c", "import pip", quiet=True)
    if usable and installed.exists() and installed.read_text() == wanted:
        return
    print("Setting up .venv. The first time, this takes a few minutes.", flush=True)
    if not usable:
        if VENV.exists():
            shutil.rmtree(VENV)
        if not works(sys.executable, "-m", "venv", VENV):
            sys.exit("Could not make .venv. On Debian or Ubuntu, install python3-venv first.")
    installing.touch()
    if not (install_torch() and works(PYTHON, "-m", "pip", "install", "-e", f".[{extras}]")):
        sys.exit("The install failed; pip's reason is above. Run the command again to retry.")
    installed.write_text(wanted)
    installing.unlink()


def main(job=None, *rest):
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("gradclinic needs Python 3.11 or later, and this is " + sys.version.split()[0])
    if job == "stamp":
        return subprocess.call([sys.executable, ROOT / ".github" / "stamp.py", *rest])
    jobs = {
        "lab": ("test", ["-m", "gradclinic", "lab", "notebooks"]),
        "test": ("test", ["-m", "pytest"]),
        "site": ("site", ["docs/build.py"]),
    }
    if job not in jobs:
        print(__doc__)
        return 0 if job in (None, "-h", "--help") else 2
    extras, command = jobs[job]
    set_up(extras)
    os.chdir(ROOT)
    os.environ["PATH"] = str(PYTHON.parent) + os.pathsep + os.environ.get("PATH", "")
    if os.name == "posix":
        os.execv(PYTHON, [str(PYTHON), *command, *rest])
    return subprocess.call([PYTHON, *command, *rest])


if __name__ == "__main__":
    try:
        sys.exit(main(*sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit("Interrupted. Run the same command to start again.")
