"""Where in the user's program a torch call came from."""

import functools
import linecache
import os
import sys
import sysconfig
import threading
import weakref
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

from .._torch.patching import replica_of

HIDDEN, LIBRARY, USER, GENERATED = range(4)
COMPILED = "a compiled graph"  # the op of every call made inside one
SHOWN = "<program "  # starts the file name of code that is shown beside its own reports

MODULE_CALL = nn.Module._wrapped_call_impl.__code__
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_STDLIB = sysconfig.get_path("stdlib") + os.sep
_LAUNCHERS = ("IPython", "ipykernel", "traitlets", "tornado", "_pytest", "pluggy")


class Site(NamedTuple):
    """One torch call. `file` and `line` are None where the trace did not see it."""

    file: str | None
    line: int | None
    op: str
    module: str | None = None  # the path from the outermost running module, "" for that one
    module_type: str | None = None
    replica: str | None = None  # such as "replica 1 on cuda:1"
    caller: tuple[str, int] | None = None  # the user's line, where `file` is in a library

    @property
    def place(self) -> str:
        """`model.py:14`, or `cell [3], line 14` in a notebook."""
        return place_label(self.file, self.line) if self.file else "(line not seen)"

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip() if self.file and self.line else ""

    @property
    def owner(self) -> str:
        """The module that was running, such as `layer 1.bn (BatchNorm2d), replica 1 on cuda:1`."""
        module = f"layer {self.module} ({self.module_type})" if self.module else self.module_type
        return ", ".join(filter(None, (module, self.replica)))


def unseen(op: str = "") -> Site:
    return Site(None, None, op)


class _Origins(dict[str, int]):
    """Whose code each file is."""

    def __missing__(self, file: str) -> int:
        installed = file.partition("-packages" + os.sep)[2]
        if any(mark in file for mark in ("<eval_with_key", "torchinductor_", "_aot_autograd")):
            origin = GENERATED
        elif file.startswith((_PACKAGE, _TORCH, "<frozen")):
            origin = HIDDEN
        elif installed:
            origin = HIDDEN if installed.startswith(_LAUNCHERS) else LIBRARY
        else:
            origin = HIDDEN if file.startswith(_STDLIB) else USER
        self[file] = origin
        return origin


origins = _Origins()


class _Thread(threading.local):
    started_at: Site | None = None


this_thread = _Thread()


class Locator:
    """Turns the call stack into a Site, and remembers the models it has met."""

    def __init__(self) -> None:
        self.models: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._paths: dict[int, tuple[weakref.ref[nn.Module], int, str]] = {}

    def locate(self, op: str, frame: FrameType | None = None) -> Site:
        frame = frame or sys._getframe(1)
        nearest = users = inner = outer = None
        while frame is not None:
            code = frame.f_code
            if code is MODULE_CALL:
                outer = frame
                inner = inner or frame
            elif users is None and (origin := origins[code.co_filename]):
                place = code.co_filename, frame.f_lineno
                if origin != GENERATED:
                    nearest = nearest or place
                elif entry := _entry_to_compiled_code(frame):  # the lines in between are not real
                    return self.locate(COMPILED, entry)
                if origin == USER:
                    users = place
            frame = frame.f_back
        if users is None and (start := this_thread.started_at) and start.file and start.line:
            users = start.caller or (start.file, start.line)
        file, line = nearest or users or (None, None)
        caller = users if nearest and users is not nearest else None
        if inner is None or outer is None:
            return Site(file, line, op, None, None, None, caller)
        module = inner.f_locals["self"]
        model = module if inner is outer else outer.f_locals["self"]
        replica = _replica(outer) if "_is_replica" in model.__dict__ else None
        path = self._path(module, model)
        return Site._make((file, line, op, path, type(module).__name__, replica, caller))

    def _path(self, module: nn.Module, model: nn.Module) -> str:
        known = self._paths.get(id(module))
        if known is None or known[0]() is not module or known[1] != id(model):
            paths, self.models[id(model)] = self._paths, model
            for path, each in (("", module), *model.named_modules()):
                forget = functools.partial(paths.pop, id(each))  # the reference is pop's default
                paths[id(each)] = weakref.ref(each, forget), id(model), path
            known = paths[id(module)]
        return known[2]


def _entry_to_compiled_code(frame: FrameType | None) -> FrameType | None:
    while frame is not None and frame.f_code.co_name != "compile_wrapper":
        frame = frame.f_back
    return frame


def _replica(frame: FrameType | None) -> str:
    while frame is not None:
        if replica := replica_of(frame):
            return replica
        frame = frame.f_back
    return "a replica"


def ipython_shell() -> Any:
    """The running IPython, if any. This never imports it."""
    ipython = sys.modules.get("IPython")
    return ipython and ipython.get_ipython()


def cell_label(file: str) -> str | None:
    """`cell [3]`, by the number in front of the notebook cell, if `file` holds one."""
    shell = ipython_shell()
    if shell is None or not ("ipykernel_" in file or "ipython-input" in file):
        return None
    text = "".join(linecache.getlines(file)).strip()
    history = shell.history_manager
    cells = list(enumerate(zip(history.input_hist_raw, history.input_hist_parsed)))
    for number, forms in reversed(cells):
        if text and any(form.strip().endswith(text) for form in forms):
            return f"cell [{number}]"
    return "a cell"


def place_label(file: str, line: int | None) -> str:
    if file.startswith(SHOWN):
        return f"line {line}"
    cell = cell_label(file)
    return f"{cell}, line {line}" if cell else f"{os.path.basename(file)}:{line}"
