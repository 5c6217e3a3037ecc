"""A question to answer before running the next cell. It is HTML and CSS, and needs no kernel."""

from ..render import style
from ..render.style import prose
from .content import entry
from .session import show

_CSS = """<style>
.gc .option label { display: block; padding: 3px 0; }
.gc .option .box { display: none; margin: 2px 0 6px 1.6em; }
.gc .option:has(:checked) .box { display: block; }
</style>"""


def predict(name: str) -> None:
    """Ask the prediction `name`. Each option has its own feedback."""
    prediction = entry("prediction", name)
    options = []
    for option in prediction["options"]:
        kind, verdict = ("warn", "✕ No.") if "misconception" in option else ("good", "✓ Yes.")
        choice = f'<label><input type="radio" name="answer"> {prose(option["text"])}</label>'
        feedback = f'<div class="box {kind}"><b>{verdict}</b> {prose(option["feedback"])}</div>'
        options.append(f'<div class="option">{choice}{feedback}</div>')
    question = prediction["question"]
    body = style.box("ask", f"Predict: {question}", f"<form>{''.join(options)}</form>")
    show(_CSS + body, "\n- ".join([question, *(o["text"] for o in prediction["options"])]))
