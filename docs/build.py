"""Runs the notebooks, and builds them and the manual into build/site."""

import re
import shutil
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from sphinx.cmd.build import build_main

from gradclinic.course.exercises import EDIT_HERE

ROOT = Path(__file__).resolve().parents[1]
SOURCE, SITE = ROOT / "build" / "site-source", ROOT / "build" / "site"
WIDGET = "application/vnd.jupyter.widget-view+json"
LOCAL_FOLDER = re.compile(
    r"""(?:[A-Z]:)?[\\/][^\s"'<>&]*[\\/](site-packages|tmp\w+|ipykernel_\d+)"""
)


def executed(path):
    """The notebook with its outputs, less the widgets: a site shows their static form."""
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, timeout=600, store_widget_state=False).execute(
        cwd=tempfile.gettempdir()
    )
    for cell in notebook.cells:
        if "outputs" in cell:
            cell.outputs = [each for each in cell.outputs if WIDGET not in each.get("data", {})]
        for output in cell.get("outputs", ()):
            data = output.get("data", {})
            if "text" in output:
                output["text"] = LOCAL_FOLDER.sub(r"\1", output["text"])
            elif "text/html" in data:
                html = data["text/html"].replace(
                    EDIT_HERE, "Open the notebook in Jupyter to try it."
                )
                data["text/html"] = html if "<img" in html else LOCAL_FOLDER.sub(r"\1", html)
    return notebook


def main(sphinx_options):
    for folder in (SOURCE, SITE):
        shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(ROOT / "docs", SOURCE)
    for page in SOURCE.glob("*.md"):
        text = page.read_text(encoding="utf-8").replace("../notebooks/", "notebooks/")
        page.write_text(text, encoding="utf-8")
    (SOURCE / "notebooks").mkdir()
    for path in sorted((ROOT / "notebooks").glob("*.ipynb")):
        print(f"Running {path.name}", flush=True)
        nbformat.write(executed(path), SOURCE / "notebooks" / path.name)
    status = build_main(
        ["-q", "-W", "-d", str(SOURCE / ".doctrees"), str(SOURCE), str(SITE), *sphinx_options]
    )
    if status == 0:
        print(f"Open {SITE / 'index.html'}")
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
