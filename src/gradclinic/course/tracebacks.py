"""Python's own traceback of an error, less the frames that gradclinic adds to it."""

import os
import re
import traceback

from ..places import USER, cell_label, origins
from ..render.style import escape

_FRAME = re.compile(r'  File "(.+)", line (\d+), in (.+)\n((?:    .*\n)*)')
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep


def folded_frames(error: BaseException) -> list[tuple[str, int]]:
    """Those of a replica's thread, which DataParallel puts into the message."""
    return [(frame[1], int(frame[2])) for frame in _FRAME.finditer(str(error))]


def traceback_of(error: BaseException) -> tuple[str, str]:
    """As HTML, in which the learner's own frames stand out, and as text."""
    whole = "".join(traceback.format_tb(error.__traceback__))
    whole = f"Traceback (most recent call last):\n{whole}{type(error).__name__}: {error}"
    pieces: list[tuple[str, str]] = []  # each with its tag
    functions: list[tuple[str, str]] = []
    end, diverted = 0, False
    for frame in _FRAME.finditer(whole):
        pieces += [(whole[end : frame.start()], "span")] * (end < frame.start())
        end, (file, line, function, source) = frame.end(), frame.groups()
        if file.startswith(_OURS) or function == "handle_torch_function":
            diverted = True
            continue
        if diverted and functions[-1:] == [(file, function)]:  # a mode has called it again
            pieces.pop()
        diverted = False
        functions.append((file, function))
        short = cell_label(file) or re.sub(r".*-packages[\\/]", "", file)
        text = f'  File "{short}", line {line}, in {function}\n'
        text += "".join(source.splitlines(keepends=True)[:1])
        pieces.append((text, "b" if origins[file] == USER else "small"))
    pieces.append((whole[end:].rstrip(), "span"))
    html = "".join(f"<{tag}>{escape(text)}</{tag}>" for text, tag in pieces)
    return f"<pre>{html}</pre>", "".join(text for text, _ in pieces)
