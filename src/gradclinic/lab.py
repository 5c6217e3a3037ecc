"""`gradclinic lab`: puts the notebooks where the learner can edit them, and opens the first."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

FIRST = "00_start_here.ipynb"


def packaged_notebooks() -> Path:
    package = Path(__file__).parent
    installed, checkout = package / "notebooks", package.parents[1] / "notebooks"
    return installed if installed.is_dir() else checkout


def copy_course(folder: Path) -> list[str]:
    """Copy the notebooks that `folder` lacks. Returns the names of those it has its own form of."""
    notebooks = sorted(packaged_notebooks().glob("*.ipynb"))
    if not notebooks:
        raise FileNotFoundError("this installation of gradclinic holds no notebooks")
    folder.mkdir(parents=True, exist_ok=True)
    kept = []
    for notebook in notebooks:
        target = folder / notebook.name
        if not os.path.lexists(target):
            partial = target.with_suffix(".partial")  # so that an interrupt leaves no half a file
            partial.write_bytes(notebook.read_bytes())
            partial.replace(target)
        elif not target.is_file() or target.read_bytes() != notebook.read_bytes():
            kept.append(notebook.name)
    return kept


def open_course(folder: Path, jupyter_options: list[str]) -> int:
    for name in copy_course(folder):
        print(f"Kept your {name}. Rename or delete it to get a fresh copy.")
    print(f"The course is in {folder.resolve()}", flush=True)
    if importlib.util.find_spec("jupyterlab") is None:
        print("JupyterLab is not installed. Run `pip install jupyterlab`.", file=sys.stderr)
        return 1
    if hasattr(os, "geteuid") and os.geteuid() == 0 and "--allow-root" not in jupyter_options:
        print("You are root. If JupyterLab refuses to start, add --allow-root to your command.")
    print("Starting JupyterLab.", flush=True)
    command = [sys.executable, "-m", "jupyterlab", f"--ServerApp.root_dir={folder.resolve()}"]
    command += [f"--LabApp.default_url=/lab/tree/{FIRST}", *jupyter_options]
    settings = [str(Path(__file__).parent / "jupyter"), os.environ.get("JUPYTER_CONFIG_PATH")]
    os.environ["JUPYTER_CONFIG_PATH"] = os.pathsep.join(filter(None, settings))
    if os.name == "posix":
        os.execv(sys.executable, command)  # Ctrl-C is then JupyterLab's alone to answer
    return subprocess.call(command)
