"""Chooses the fix that fits a conflict's cause."""

import ast

from ..records import BUFFER_SYNC, COMPILED, Conflict, Keeping, Route, Write

_REFILLS = ("copy_", "fill_", "zero_", "normal_", "uniform_", "random_", "bernoulli_", "resize_")
_WHY_SILENT = {
    Keeping.CONTEXT: "Autograd checks no attribute of `ctx`: keep the tensor with "
    "`ctx.save_for_backward`, and this becomes an error.",
    Keeping.HOOKED: "Saved-tensor hooks (checkpointing uses them too) turn the version check off.",
    Keeping.RECOMPUTED: "A checkpoint runs its forward pass again during backward, on whatever "
    "the tensors hold by then.",
}


def quoted(name: str | None, otherwise: str) -> str:
    return f"`{name}`" if name else otherwise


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
    if write.route == Route.FOREIGN:
        return (
            "The tensor shares its memory with NumPy or another library, and the write was not "
            "seen. Give torch its own copy: `torch.tensor(array)` or `.clone()`."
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
    rewritten = _out_of_place(conflict.written.source)
    return "All views of one tensor share its version counter. " + (
        f"Write `{rewritten}`, or `clone()` the part that is read."
        if rewritten
        else "`clone()` the part that is read, or collect the parts in a list and stack them."
    )


def _why_silent(conflict: Conflict) -> str:
    write = conflict.write
    if conflict.save.keeping in _WHY_SILENT:
        return _WHY_SILENT[conflict.save.keeping]
    if write.route == Route.FOREIGN:
        return "Writes made outside torch, as by NumPy, move no version counter."
    if write.route in (Route.DATA_ALIAS, Route.DATA_SWAP):
        return "The write bypasses the saved tensor's version counter."
    if write.optimizer and "fused" in write.site.op:
        return "A fused optimizer moves no version counter."
    return "This write does not move the saved tensor's version counter."


def _fix(conflict: Conflict) -> str:
    write, op = conflict.write, conflict.written.op
    name = quoted(write.name, "the tensor")
    if write.route == Route.FOREIGN:
        return "Give torch its own copy: `torch.tensor(array)` or `.clone()`."
    if write.optimizer or write.is_parameter:
        return _parameter(conflict)
    if op == BUFFER_SYNC:
        return (
            "DistributedDataParallel copies rank 0's buffers at the start of a forward pass. Run "
            "one forward pass on the joined inputs, call backward after each one, or turn the "
            "copying off (`broadcast_buffers=False`; from torch 2.13, `forward_sync_buffers`)."
        )
    if op in ("batch_norm", "instance_norm"):
        return (
            "A forward pass in training mode updated statistics that one in eval mode had used. "
            "Call backward before it."
        )
    if write.route == Route.FLAG:
        return f"`inplace=True` reuses {name}'s memory. Pass `inplace=False`."
    if write.route == Route.OUT:
        return f"`out=` refills {name}. Leave it out, so that each result has its own memory."
    if write.route in (Route.DATA_ALIAS, Route.DATA_SWAP):
        return "Compute a new tensor out of place, or write into a `.detach().clone()`."
    if rewritten := _out_of_place(conflict.written.source):
        return f"This operator reuses {name}'s memory. Write `{rewritten}`."
    if not write.in_graph and (op in _REFILLS or op == "__setitem__"):
        return (
            f"The graph holds {name} itself, not a copy. Hand the saving line a `clone()`, or "
            "write only after backward."
        )
    if op.endswith("_") and not op.startswith("_") and op not in _REFILLS:
        return f"`{op}` works in place. Use the result of `{op[:-1]}`, or write into a `clone()`."
    return f"This writes into {name}'s memory. Write into a `clone()`, or build a new tensor."


def _parameter(conflict: Conflict) -> str:
    write = conflict.write
    name = quoted(write.name, "a parameter")
    if write.optimizer:
        what = f"`{write.optimizer}.step()` updates {name} in place."
    else:
        what = f"This line updates {name} in place."
    if conflict.carried and conflict.written.module is None:
        return (
            f"{what} The forward pass has run again since, yet backward still reaches the old "
            "graph, so a tensor is carried over (a hidden state, a running loss). `detach()` it "
            "between iterations; if both passes belong in this backward, step after it."
        )
    if write.optimizer:
        return (
            f"{what} Step later, after every backward that needs the old weights, or run the "
            "forward pass again after the step."
        )
    return f"{what} Update it after backward, or compute with an out-of-place copy instead."


def _out_of_place(source: str) -> str | None:
    """`y = y + x` for the line `y += x`."""
    try:
        (statement,) = ast.parse(source).body
    except (SyntaxError, ValueError):
        return None
    if not isinstance(statement, ast.AugAssign) or isinstance(statement.target, ast.Subscript):
        return None
    value = ast.unparse(ast.BinOp(statement.target, statement.op, statement.value))
    return f"{ast.unparse(statement.target)} = {value}"
