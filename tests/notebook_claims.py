"""Runs the blocks of tests/claims after their cells, so that a learner never sees an assert."""

import re
from pathlib import Path

import nbformat

FOLDER = Path(__file__).parent / "claims"
_RUN = """
def _check_claims(source, file, output):
    import re, torch
    from gradclinic.course.questions import picked_lines

    def picked(name, question):
        return [line.text.strip() for line in picked_lines(name, question) if line.right]

    names = globals() | {{"re": re, "output": output, "picked": picked}}
    with torch.random.fork_rng(devices=[]):
        exec(compile(source, file, "exec"), names)

_check_claims({!r}, {!r}, {!r})
"""


def claims_of(notebook):
    """By cell id. Each block is padded, so that it keeps its line numbers."""
    path = FOLDER / f"{notebook.stem}.py"
    text = path.read_text(encoding="utf-8") if path.exists() else ""
    blocks = re.finditer(r"(?ms)^# %% (\S+)\n.*?(?=^# %% |\Z)", text)
    return {block[1]: "\n" * text.count("\n", 0, block.start()) + block[0] for block in blocks}


def check_claims(item):
    """`item` is nbval's, and has just passed."""
    if item.path.parent != FOLDER.parents[1] / "notebooks":
        return
    if source := claims_of(item.path).get(item.cell.get("id")):
        output = "".join(
            each.get("text") or each["data"].get("text/plain", "") + "\n"
            for each in item.test_outputs
        )
        code = _RUN.format(source, str(FOLDER / f"{item.path.stem}.py"), output)
        item.cell = nbformat.v4.new_code_cell(code)
        item.runtest()
