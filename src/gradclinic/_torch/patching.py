"""Function modes that reach where torch's do not, and the patches that make them do so.

Torch pops a mode while it handles a call, so `backward()` runs without it; threads do not
inherit modes; and `Function.apply` never tells them. One set of patches serves every active mode.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.autograd.function import Function, _SingleLevelFunction
from torch.overrides import (
    TorchFunctionMode,
    _get_current_function_mode_stack,
    handle_torch_function,
)

Patch = tuple[Any, str, Any]  # owner, attribute, replacement
Context = contextlib.AbstractContextManager[Any]

is_compiling = torch.compiler.is_compiling
MODULE_CALL = nn.Module._wrapped_call_impl.__code__
BACKWARD_CALLS = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)


class _Suspended(threading.local):
    """The modes that torch has popped on this thread's way into the autograd engine."""

    modes: tuple["Mode", ...] = ()


_suspended = _Suspended()


class Mode(TorchFunctionMode):
    """A mode that follows the program into backward, custom Functions and new threads."""

    active = False
    only_watches = False  # then torch may take the fast paths that any mode would turn off

    def around_backward(self, run: Callable[[], Any], roots: Any, create_graph: bool) -> Any:
        __tracebackhide__ = True
        return run()

    def around_apply(self, run: Callable[[], Any], function: type, args: tuple[Any, ...]) -> Any:
        __tracebackhide__ = True
        return run()

    def for_thread(self) -> Context:
        """Called where a thread is started; the result is entered in that thread."""
        return contextlib.nullcontext()

    def start_backward(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call one of BACKWARD_CALLS so that this mode is back in force inside the engine."""
        __tracebackhide__ = True
        before, _suspended.modes = _suspended.modes, (self, *_suspended.modes)
        try:
            return func(*args, **(kwargs or {}))
        finally:
            _suspended.modes = before


@contextlib.contextmanager
def patched(patches: Iterable[Patch]) -> Iterator[None]:
    """Replace attributes, and put back exactly what was there on any exit."""
    with contextlib.ExitStack() as undo:
        for owner, name, replacement in patches:
            if name in vars(owner):
                undo.callback(setattr, owner, name, vars(owner)[name])
            else:
                undo.callback(_discard, owner, name)
            setattr(owner, name, replacement)
        yield


def _discard(owner: Any, name: str) -> None:
    if name in vars(owner):
        delattr(owner, name)


_lock = threading.RLock()
_users: list[Mode] = []
_shared = contextlib.ExitStack()


@contextlib.contextmanager
def installed(mode: Mode) -> Iterator[None]:
    """Put `mode` in force. The first mode in applies the patches, the last one out undoes them."""
    try:
        with _lock:
            _users.append(mode)
            if len(_users) == 1:
                _shared.enter_context(patched(_patches()))
            mode.active = True
        with _pushed([mode]):
            yield
    finally:
        with _lock:
            _users.remove(mode)
            mode.active = mode in _users
            if not _users:
                _shared.close()


def _in_force() -> list[Mode]:
    return [m for m in _get_current_function_mode_stack() if isinstance(m, Mode) and m.active]


def _set_stack(modes: Iterable[TorchFunctionMode]) -> None:
    while torch._C._len_torch_function_stack():
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


@contextlib.contextmanager
def _pushed(modes: Iterable[Mode]) -> Iterator[None]:
    stack = _get_current_function_mode_stack()
    missing = [mode for mode in modes if mode not in stack]
    try:
        _set_stack(stack + missing)
        yield
    finally:  # by identity, since blocks need not end in the order in which they began
        _set_stack([m for m in _get_current_function_mode_stack() if m not in missing])


def _carried(body: Callable[..., Any]) -> Callable[..., Any]:
    """`body`, made to run under this thread's modes on whichever thread calls it."""
    modes = _in_force()
    contexts = [mode.for_thread() for mode in modes]

    def run(*args: Any, **kwargs: Any) -> Any:
        with _pushed(modes), contextlib.ExitStack() as stack:
            for context in contexts:
                stack.enter_context(context)
            return body(*args, **kwargs)

    return run


def _patches() -> list[Patch]:
    run_engine = torch.autograd._engine_run_backward
    start_thread, submit_task = threading.Thread.start, ThreadPoolExecutor.submit

    def engine(roots: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        create_graph = bool(args[2] if len(args) > 2 else kwargs.get("create_graph"))
        popped, _suspended.modes = _suspended.modes, ()
        try:
            with _pushed(popped):
                run = functools.partial(run_engine, roots, *args, **kwargs)
                for mode in _in_force():
                    run = functools.partial(mode.around_backward, run, roots, create_graph)
                return run()
        finally:
            _suspended.modes = popped

    # Up to torch 2.13, Function.apply is Python and ends in super().apply. Patching that also
    # catches an `f = Fn.apply` that was bound earlier. From 2.14 on it is C.
    in_python = isinstance(vars(Function)["apply"], classmethod)
    apply_in_c = vars(torch._C._FunctionBase)["apply"]

    def apply(cls: type, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        run = functools.partial(apply_in_c.__get__(None, cls), *args, **kwargs)
        for mode in () if is_compiling() else _in_force():
            run = functools.partial(mode.around_apply, run, cls, args)
        return run()

    def start(thread: Any) -> None:
        if _in_force() and thread.ident is None:
            body, own = _carried(thread.run), vars(thread).get("run")

            def run() -> None:
                if own is None:
                    del thread.run
                else:
                    thread.run = own
                body()

            thread.run = run
        start_thread(thread)

    def submit(pool: Any, task: Any, /, *args: Any, **kwargs: Any) -> Any:
        return submit_task(pool, _carried(task), *args, **kwargs)

    broadcast: Any = getattr(torch.distributed, "_broadcast_coalesced", None)

    def broadcast_buffers(group: Any, tensors: Any, *rest: Any) -> Any:
        """DistributedDataParallel writes its buffers through this, which tells no mode."""
        if not _in_force():
            return broadcast(group, tensors, *rest)
        return handle_torch_function(broadcast, tensors, group, tensors, *rest)

    attention = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
    return [
        (torch.autograd, "_engine_run_backward", engine),
        (_SingleLevelFunction if in_python else Function, "apply", classmethod(apply)),
        *([(torch.distributed, "_broadcast_coalesced", broadcast_buffers)] if broadcast else []),
        (threading.Thread, "start", start),
        (ThreadPoolExecutor, "submit", submit),
        *((kind, "forward", _keeping_fast_path(kind.forward)) for kind in attention),
    ]


def _keeping_fast_path(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Attention layers skip their inference kernels under any mode, which changes their output."""

    @functools.wraps(forward)
    def wrapper(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if self.training or is_compiling() or _records_a_graph(self, args):
            return forward(self, *args, **kwargs)
        stack = _get_current_function_mode_stack()
        try:
            _set_stack([mode for mode in stack if not getattr(mode, "only_watches", False)])
            return forward(self, *args, **kwargs)
        finally:
            _set_stack(stack)

    return wrapper


def _records_a_graph(module: nn.Module, args: tuple[Any, ...]) -> bool:
    inputs = (*args, *module.parameters())
    return torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in inputs)


def replica_of(frame: FrameType) -> str | None:
    """Such as "replica 1 on cuda:1", if this is the frame in which DataParallel runs one."""
    code = frame.f_code
    if code.co_name != "_worker" or "parallel_apply" not in code.co_filename:
        return None
    return "replica {i} on cuda:{device}".format_map(frame.f_locals)
