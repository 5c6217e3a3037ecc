"""Runs Graphviz in a child process, with a time limit."""

import importlib.util
import shutil
import subprocess
import sys

SECONDS = 20
_WITH_PYGRAPHVIZ = """
import sys, pygraphviz
for source in sys.stdin.buffer.read().decode().split("\\0"):
    sys.stdout.buffer.write(pygraphviz.AGraph(string=source).draw(format="svg", prog="dot"))
"""


def to_svg(sources: list[str]) -> list[str]:
    """Lay out several DOT graphs with one process."""
    distinct = list(dict.fromkeys(sources))
    if not distinct:
        return []
    if dot := shutil.which("dot"):
        command, separator = [dot, "-Tsvg"], "\n"
    elif importlib.util.find_spec("pygraphviz"):
        command, separator = [sys.executable, "-P", "-c", _WITH_PYGRAPHVIZ], "\0"
    else:
        raise RuntimeError("Drawing needs Graphviz. Run `pip install pygraphviz`, which holds it.")
    try:
        given = separator.join(distinct).encode()
        done = subprocess.run(command, input=given, capture_output=True, timeout=SECONDS)
    except subprocess.TimeoutExpired:
        raise RuntimeError(f"Graphviz did not finish the layout in {SECONDS} s.") from None
    parts = done.stdout.decode().split("</svg>")[:-1]
    if len(parts) != len(distinct):
        raise RuntimeError(f"Graphviz failed: {done.stderr.decode(errors='replace')[-500:]}")
    drawn = dict(zip(distinct, (part[part.index("<svg") :] + "</svg>" for part in parts)))
    return [drawn[source] for source in sources]
