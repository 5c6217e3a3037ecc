"""Notes for autograd's other refusals around in-place writes, views and freed graphs."""

import re

from ..records import Site
from .advice import CARRIED
from .report import paragraph, rows, table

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
        r"BackwardHookFunction\w* is a view",
        "A module has a backward hook, so torch wraps its inputs and outputs, and one of those was "
        "written in place. Recording the write would bypass the hook.",
        "Make this write out of place (`inplace=False`, or `out = out + x`), and use its result.",
    ),
    (
        r"view was created inside a custom Function",
        "A custom Function returned its input, or a view of it, and that was then written in "
        "place. Recording the write would bypass the custom backward.",
        "`clone()` the Function's result, and write into the clone.",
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
    (
        r"more than one element of the written-to tensor refers to a single memory location",
        "This line writes into {name}, in which several elements are one and the same number in "
        "memory, as after `expand`. The gradient of a `sum` is such a tensor too.",
        "`clone()` it first, so that each element has memory of its own.",
    ),
    (
        r"elements of the input tensor and the written-to tensor refer to a single memory location",
        "This line reads from and writes to overlapping parts of one tensor, so the result would "
        "depend on the order of the elements.",
        "`clone()` the part that is read.",
    ),
    (
        r"out=\.\.\. arguments don't support automatic differentiation",
        "Autograd cannot record a call with `out=`, and one of its arguments needs a gradient.",
        "Should a gradient flow through this call? Then leave `out=` out, and use the result. If "
        "not, make the call under `torch.no_grad()`.",
    ),
    (
        r"cannot resize variables that require grad",
        "This line resizes {name}, whose gradient would no longer have its shape.",
        "Use `reshape`, a slice or `F.pad`, and keep the result.",
    ),
    (
        r"Can't detach views in-place",
        "This line calls `detach_()` on a view, whose history belongs to its base.",
        "Use `detach()`, and keep the result.",
    ),
    (
        r"result type \w+ can't be cast to the desired output type",
        "A write in place keeps the tensor's dtype, and this result does not fit {name}.",
        "Make that tensor with the dtype of the result.",
    ),
    (
        r"output with shape .* doesn't match the broadcast shape",
        "A write in place keeps the tensor's shape, and this result is larger than {name}.",
        "Is the larger shape meant? Then compute it out of place. If not, an operand has an extra "
        "dimension.",
    ),
    (
        r"vmap: inplace arithmetic",
        "Under `vmap`, this line writes one value for each sample into a tensor that exists only "
        "once for all of them, such as one from `torch.zeros`.",
        "Make that tensor from a mapped one (`x.new_zeros(...)`), or build it with `torch.stack`.",
    ),
    (
        r"attempted to call in-place operation .* mutate a captured Tensor",
        "Inside a `torch.func` transform, this line writes into a tensor from outside.",
        "Pass that tensor in as an argument. For BatchNorm's statistics, call "
        "`torch.func.replace_all_batch_norm_modules_` on the model, which stops tracking them.",
    ),
    (
        r"Recomputed values for the following tensors have different metadata"
        r"|different number of tensors was saved during the original forward",
        "A checkpoint ran its function again, and it did something else than the first time. So it "
        "changes something that it also reads: a cache that it appends to, a counter or a flag.",
        "Move that change out of the checkpointed function, or turn it off while you train, as "
        "`use_cache=False` does for a cache of keys and values.",
    ),
    (
        r"(?s)(backend=|While executing|AOTAutograd).*modified by an inplace operation",
        "The compiler works out the backward pass while it compiles the forward pass, and has "
        "found a saved tensor that is overwritten inside the compiled code.",
        "Run the same code without `torch.compile`, under a trace, to get both lines.",
    ),
)


def knows(error: BaseException) -> bool:
    return any(re.search(pattern, str(error)) for pattern, *_ in _REFUSALS)


def explain(error: BaseException, sites: list[tuple[str, Site]], name: str | None = None) -> str:
    _, cause, fix = next(entry for entry in _REFUSALS if re.search(entry[0], str(error)))
    cause = cause.format(name=f"`{name}`" if name else "a tensor")
    return "\n\n".join((paragraph(cause), table(rows(sites)), paragraph(fix)))


def is_second_backward(error: BaseException) -> bool:
    return "backward through the graph a second time" in str(error)


def second_backward(built: Site | None, earlier: Site | None, now: Site) -> str:
    sites = [("built", built), ("freed by", earlier), ("needed by", now)]
    cause = (
        "Backward frees each saved tensor once it has used it, and this backward has reached a "
        "part of the graph that an earlier one went through."
    )
    fix = (
        "Do several losses share one forward pass? Then add them up, and call backward once. "
        f"Otherwise a tensor is carried from one iteration to the next. {CARRIED}"
    )
    known = [(label, site) for label, site in sites if site]
    return "\n\n".join((paragraph(cause), table(rows(known)), paragraph(fix)))
