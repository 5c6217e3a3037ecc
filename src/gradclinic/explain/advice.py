"""Chooses the fix that fits a conflict's cause.

Each piece must be safe to follow to the letter. Where the right fix depends on what the program is
meant to do, it asks the question that decides it.
"""

from .._torch.collectives import BUFFER_SYNC
from ..records import COMPILED, Conflict, Keeping, Route, Write
from .roles import operation, quoted, role

_WHY_SILENT = {
    Keeping.CONTEXT: "Autograd checks no attribute of `ctx`: keep the tensor with "
    "`ctx.save_for_backward`, and this becomes an error.",
    Keeping.HOOKED: "Saved-tensor hooks (checkpointing uses them too) turn the version check off.",
    Keeping.RECOMPUTED: "A checkpoint runs its forward pass again during backward, on whatever "
    "the tensors hold by then.",
}
_OWN_COPY = "Give torch its own copy: `torch.tensor(array)` or `.clone()`."


def advice(conflict: Conflict, only_shares_a_counter: bool) -> str:
    if conflict.save.keeping is Keeping.GRADIENT:
        return "Never write into an incoming gradient. Return a new tensor, or `clone()` it first."
    if conflict.written.file is None or conflict.written.op == COMPILED:
        return _unseen(conflict.write)
    if only_shares_a_counter:
        return _shared_counter(conflict)
    why = _why_silent(conflict) if conflict.silent else ""
    return f"{why} {_fix(conflict)}".strip()


def _unseen(write: Write) -> str:
    if write.route is Route.FOREIGN:
        return (
            "The tensor shares its memory with NumPy or another library. The line that wrote was "
            f"not seen; if it writes again in this trace, it may be. {_OWN_COPY}"
        )
    return (
        "The write itself was not seen. It happened inside a compiled graph, TorchScript or a C++ "
        "extension, or outside the trace. Run the model eagerly (no `torch.compile` or "
        "`torch.jit`), with the forward pass, the backward pass and all between in one trace."
    )


def _shared_counter(conflict: Conflict) -> str:
    if conflict.written.replica and not conflict.write.in_graph:
        return (
            "On this replica both are views of one flat tensor, as in the broadcast of old torch "
            "releases, which grouped buffers by dtype. Keep integer buffers integer: move the "
            "model with `.to(device)`, not `.type(...)`."
        )
    return f"All views of one tensor share its version counter. {_clone(conflict)}"


def _why_silent(conflict: Conflict) -> str:
    write = conflict.write
    if conflict.save.keeping in _WHY_SILENT:
        return _WHY_SILENT[conflict.save.keeping]
    if write.route is Route.FOREIGN:
        return "Writes made outside torch, as by NumPy, move no version counter."
    if write.route is Route.POINTER:
        return "A write through a raw pointer, as a custom kernel makes, moves no version counter."
    if write.route in (Route.DATA_ALIAS, Route.DATA_SWAP):
        return "The write bypasses the saved tensor's version counter."
    if write.optimizer and "fused" in write.site.op:
        return "A fused optimizer moves no version counter."
    return "This write does not move the saved tensor's version counter."


def _clone(conflict: Conflict) -> str:
    """The fix that always keeps the forward pass as it is: the saving call gets its own memory."""
    save = conflict.save
    if save.keeping is Keeping.RECOMPUTED:
        return (
            "Pass a `clone()` of it to `checkpoint` as an argument, and use that argument inside. "
            "A new tensor under the old name is not enough: the function looks the name up again."
        )
    if save.keeping is Keeping.CONTEXT:
        return "Keep a `clone()` of it on `ctx`."
    if role(save).startswith("running_"):  # a clone would take the layer's own updates with it
        return "Make this write after backward, or before the first forward pass."
    call = f"`{operation(save.site)}`"
    place = "the `from` line" if save.site.caller else "the saved line"
    if role(save) == "output":
        return f"At {place}, `clone()` the result of {call} before anything else gets it."
    if role(save) == "saved tensor":
        return f"At {place}, `clone()` this tensor on its way into {call}, or out of it."
    return f"At {place}, give {call} a `clone()` of its {role(save)}."


def _fix(conflict: Conflict) -> str:
    write, op = conflict.write, conflict.written.op
    name = quoted(write.name, "the tensor")
    if write.route is Route.FOREIGN:
        return _OWN_COPY
    if setting := _setting(conflict):
        return setting
    if write.optimizer or (write.is_parameter and conflict.save.keeping is not Keeping.RECOMPUTED):
        return _parameter(conflict)
    if write.rewrite and conflict.save.keeping is not Keeping.RECOMPUTED:
        return f"This operator reuses {name}'s memory. Write `{write.rewrite}`."
    if conflict.written.caller:
        cause = (
            "The write is inside a library, so look for a setting of it that turns the write off, "
            "such as `use_cache=False` for a cache of keys and values. Otherwise leave it alone."
        )
    elif write.within:
        cause = f"`{write.within[-1]}` writes into {name}. It is safe after this backward."
    elif write.route is Route.FLAG:
        return (
            f"`inplace=True` reuses {name}'s memory. Is its result the only way in which later "
            "lines use that tensor? Then pass `inplace=False`. If not, keep the flag. "
            + _clone(conflict)
        )
    elif write.route is Route.OUT:
        cause = f"`out=` fills {name} again."
    elif write.route is Route.POINTER:
        cause = f"The kernel was handed the memory of {name}."
    else:
        is_method = op.endswith("_") and not op.startswith("_")
        cause = f"{f'`{op}`' if is_method else 'This line'} writes into the memory of {name}."
    return f"{cause} {_clone(conflict)}"


def _setting(conflict: Conflict) -> str:
    """For writes that torch makes because of something that the user has switched on."""
    write, op = conflict.write, conflict.written.op
    if op == BUFFER_SYNC:
        return (
            "DistributedDataParallel copies rank 0's buffers at the start of a forward pass. Turn "
            "the copying off (`broadcast_buffers=False`; from torch 2.13, `forward_sync_buffers`), "
            "or call backward after each pass. One pass on the joined inputs works too, but "
            "BatchNorm then normalises them together."
        )
    if op in ("batch_norm", "instance_norm"):
        return (
            "A forward pass in training mode updated statistics that one in eval mode had used. "
            "Call backward before it."
        )
    if write.route is Route.MAX_NORM:
        return (
            "Because of `max_norm`, each lookup rescales the embedding's weight in place. At the "
            "saved line, use a `clone()` of that weight."
        )
    if {"_power_method", "compute_weight"} & set(write.within):
        return (
            "Spectral norm updates its vectors in each forward pass in training mode. Keep that "
            "layer outside the checkpoint."
            if conflict.save.keeping is Keeping.RECOMPUTED
            else "Spectral norm updates its vectors in each forward pass in training mode. Call "
            "backward before the next one."
        )
    return ""


def _parameter(conflict: Conflict) -> str:
    write = conflict.write
    writer = f"`{write.within[-1]}`" if write.within else "This line"
    writer = f"`{write.optimizer}.step()`" if write.optimizer else writer
    what = f"{writer} updates {quoted(write.name, 'a parameter')} in place."
    if conflict.carried and conflict.written.module is None:
        return (
            f"{what} The forward pass has run again since, yet backward still reaches the old "
            f"graph, so a tensor is carried over. {CARRIED}"
        )
    if not write.optimizer and conflict.written.module is not None:
        return f"{what} {_clone(conflict)}"
    return (
        f"{what} Is the saved line's result meant as a fixed value, such as an advantage or a "
        "target? Then `detach()` it. If not, which weights should this backward see? For the new "
        "ones, run the saved line again after the update. For the old ones, update after this "
        "backward, and do not zero the update's gradients until then. With two optimizers, also "
        "give this backward `inputs=` with its own optimizer's parameters, or it adds to the "
        "other's gradients."
    )


CARRIED = (
    "What is it for? If it is a fixed value (old log-probabilities, an advantage, a target), "
    "`detach()` it. If it is a state that should go on, `detach()` it between iterations. If it is "
    "a state that should start afresh for each sample, reset it. If it should follow the current "
    "weights, compute it again inside the loop."
)
