"""Notes for autograd's other refusals around in-place writes, views and freed graphs."""

import re

from ..records import Site
from .report import paragraph, table

# What torch says, what it means, and what to do. The first match wins.
_REFUSALS = (
    (
        r"view of a leaf Variable that requires grad",
        "This line writes into part of {name}, a leaf that requires grad. A slice or view shares "
        "the leaf's memory, and the leaf's gradient would describe values that no longer exist.",
        "To initialise or update it, write under `with torch.no_grad():`. To compute with a "
        "changed version, `clone()` it first and write into the clone.",
    ),
    (
        r"leaf Variable that requires grad|leaf variable has been moved into the graph",
        "This line writes into {name}, a leaf that requires grad, while autograd is recording. "
        "Its gradient would describe values that no longer exist.",
        "To update it, write under `with torch.no_grad():`, after backward. To compute with a "
        "changed version, use the out-of-place form, such as `new = old - step`.",
    ),
    (
        r"function that returns multiple views",
        "A tensor from `chunk`, `split`, `unbind` or a loop over rows was written in place, on "
        "this line or earlier. The pieces are views made by one node, whose history autograd "
        "cannot rewrite for one piece alone.",
        "Use the out-of-place form (`piece = piece.clamp(...)`), or `clone()` the piece first.",
    ),
    (
        r"view was created in no_grad mode",
        "A view was made under `no_grad`, and it or its base was then written with autograd "
        "recording. Autograd cannot tell whether that write belongs in the graph.",
        "Make the view and the write in the same mode: both under `no_grad`, or both outside it.",
    ),
    (
        r"view was created inside a custom Function",
        "A custom Function or a backward hook returned its input, or a view of it, and that was "
        "then written in place. Recording the write would bypass the custom backward.",
        "Use the out-of-place form (`inplace=False`), or `clone()` the Function's result.",
    ),
    (
        r"Inference tensors cannot be saved|Inference tensors do not track version counter",
        "This line must save a tensor that was made under `torch.inference_mode()`, often one "
        "cached during validation. Such tensors have no version counter, so cannot be saved.",
        "`clone()` it outside inference mode, or make it under `torch.no_grad()` instead.",
    ),
    (
        r"Inplace update to inference tensor|view was created in inference mode",
        "This line writes into {name}, which was made under `torch.inference_mode()`. Outside that "
        "mode autograd has no way to track a write to it.",
        "`clone()` it outside inference mode, or make it under `torch.no_grad()` instead.",
    ),
)


def knows(error: BaseException) -> bool:
    return any(re.search(pattern, str(error)) for pattern, *_ in _REFUSALS)


def explain(error: BaseException, site: Site, name: str | None = None) -> str:
    _, cause, fix = next(entry for entry in _REFUSALS if re.search(entry[0], str(error)))
    cause = cause.format(name=f"`{name}`" if name else "a tensor")
    return "\n\n".join((paragraph(cause), table([("refused", site)]), paragraph(fix)))


def is_second_backward(error: BaseException) -> bool:
    return "backward through the graph a second time" in str(error)


def second_backward(built: Site | None, earlier: Site | None, now: Site) -> str:
    rows = [("built", built), ("freed by", earlier), ("needed by", now)]
    cause = (
        "Backward frees each saved tensor once it has used it, and this backward has reached a "
        "part of the graph that an earlier one went through."
    )
    fix = (
        "If the tensor is carried from one iteration to the next (a hidden state, a running loss), "
        "`detach()` it. If it is computed once before the loop, compute it inside. If several "
        "losses share one forward pass, add them up and call backward once."
    )
    known = [(label, site) for label, site in rows if site]
    return "\n\n".join((paragraph(cause), table(known), paragraph(fix)))
