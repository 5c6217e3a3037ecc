"""Follows a cell through its lines, its calls, its replicas and its backward passes."""

import ast
import contextlib
import dataclasses
import functools
import inspect
import linecache
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor

from .._torch import autograd
from .._torch.patching import (
    BACKWARD_CALLS,
    BackwardCall,
    Mode,
    installed,
    is_compiling,
    replica_of,
)
from .._torch.tensors import tensors_in, unobserved
from ..explain.labels import error_text
from . import names, sentences
from .backward import Pass
from .memory import Looker
from .records import Memory, Place, Run, Step, Visit
from .saves import Saves
from .statements import Source, Statement

STEPS = 150  # kept, at most
_LOOPS = (ast.For, ast.While)
_EXPRESSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")


@dataclasses.dataclass
class _Call:
    """A frame of the notebook's own code."""

    frame: FrameType
    source: Source
    function: str
    listing: tuple[int, int]
    statement: Statement | None = None  # the one that is running
    place: Place | None = None
    before: Memory = dataclasses.field(default_factory=Memory)
    entered: set[Statement] = dataclasses.field(default_factory=set)  # its open `with` blocks
    ran_backward: bool = False


class _Thread(threading.local):
    calls: tuple[_Call, ...] = ()
    replica = ""


class Stepper(Mode):
    """`run` grows while the code of `file` runs in `namespace`, inside `recording()`."""

    only_watches = True

    def __init__(self, file: str, namespace: dict[str, Any]) -> None:
        super().__init__()
        autograd.require_supported_torch()
        self.run = Run()
        self._file, self._namespace = file, namespace
        self._saves = Saves()
        self._looker = Looker(self._saves)
        self._source = functools.cache(Source)
        self._in_play: dict[str, None] = {}  # the notebook's names that have been used so far
        self._thread = _Thread()
        self._main: tuple[_Call, ...] = ()  # what a replica's calls stand on
        self._lock, self._one_replica = threading.RLock(), threading.Lock()
        self._shown_error: tuple[int, str] | None = None
        self._error_step: Step | None = None

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        __tracebackhide__ = True
        own, for_threads = sys.gettrace(), threading.gettrace()
        try:
            with installed(self):
                self._guarded(self._adopt_earlier_graphs)()
                threading.settrace(self._on_call)
                sys.settrace(self._on_call)
                try:
                    yield
                finally:
                    sys.settrace(own)
                    threading.settrace(for_threads)
        except Exception as error:
            self._end_on(error)
            raise
        finally:
            self._thread.calls = self._main = ()
            self._saves.forget()
            del self._looker

    def _adopt_earlier_graphs(self) -> None:
        self._saves.adopt([each.value for each in self._bystanders(Tensor)], None, in_play=False)

    def _guarded(self, work: Callable[..., Any]) -> Callable[..., None]:
        """Our own work: unseen by torch's modes, one thread at a time, and unable to raise."""

        def run(*args: Any) -> None:
            if self.active and not self.run.stopped:
                try:
                    with self._lock, unobserved():
                        work(*args)
                except Exception as error:
                    self.run.stopped = f"The stepper met a fault of its own ({error!r})."

        return run

    # Torch's calls

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        if not self.active:
            self.leave_this_thread()
        if not self.active or self.run.stopped or is_compiling() or torch.jit.is_tracing():
            return func(*args, **(kwargs or {}))
        if func in BACKWARD_CALLS:
            return self.start_backward(func, args, kwargs)
        start = autograd.next_sequence_number()
        result = func(*args, **(kwargs or {}))
        if autograd.next_sequence_number() != start:
            self._guarded(self._adopt)((*args, *(kwargs or {}).values()), result)
        return result

    def around_apply(self, run: Callable[[], Any], function: type, args: tuple[Any, ...]) -> Any:
        __tracebackhide__ = True
        result = run()
        self._guarded(lambda: self._adopt(args, [t.grad_fn for t in tensors_in([result])]))()
        return result

    def _adopt(self, args: Any, result: Any) -> None:
        calls = self._calls()
        outputs = result if isinstance(result, (list, tuple)) else [result]
        made = [each for each in outputs if isinstance(each, (Tensor, torch.autograd.graph.Node))]
        place = calls[-1].place if calls else None
        self._saves.adopt([*made, *tensors_in(args[:1])], place, tensors_in(args))

    def around_backward(self, run: Callable[[], Any], call: BackwardCall) -> Any:
        __tracebackhide__ = True
        passes: list[Pass] = []
        self._guarded(lambda: passes.extend(self._new_pass(call.roots)))()
        with passes[0].following(self._guarded) if passes else contextlib.nullcontext():
            return run()

    def _new_pass(self, roots: Any) -> list[Pass]:
        calls, replica = self._calls(), self._thread.replica
        if not calls or not (place := calls[-1].place):
            return []
        nodes = [
            torch.autograd.graph.get_gradient_edge(root).node
            if isinstance(root, Tensor)
            else root.node
            for root in roots
            if getattr(root, "requires_grad", True)
        ]
        self._saves.adopt(nodes, None)
        calls[-1].ran_backward = True
        named = [*self._named(calls), *self._bystanders((Tensor, torch.nn.Module))]
        leaves = {id(each.value): each.name for each in reversed(named)}

        def report(visit: Visit, error: Exception | None) -> None:
            sentence = sentences.of_visit(visit, error)
            self._add(Step(place, replica, self._look(calls), sentence, visit), error)

        shape = tuple(getattr(roots[0], "shape", ())) if roots else ()
        return [Pass(nodes, shape, self._saves, leaves, report)]

    # Python's lines

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        if not self.active or self.run.stopped:
            sys.settrace(None)
            return None
        code = frame.f_code
        if frame.f_globals is not self._namespace:
            return self._replica_starts(frame) if code.co_name == "_worker" else None
        at_top = code.co_filename == self._file and code.co_name == "<module>"
        if not at_top and not (self._calls() and _is_function(code)):
            return None
        self._guarded(self._enter)(frame, at_top)
        return self._on_event

    def _replica_starts(self, frame: FrameType) -> Any:
        """Real GPUs run replicas side by side. Their steps make sense only one after another."""
        replica, thread = replica_of(frame), self._thread
        if replica is None or not self._one_replica.acquire(timeout=5):
            return None
        own, thread.calls, thread.replica = thread.calls, thread.calls or self._main, replica

        def until_it_ends(frame: FrameType, event: str, argument: Any) -> Any:
            if event == "return":
                thread.calls, thread.replica = own, ""
                self._one_replica.release()
            return until_it_ends

        return until_it_ends

    def _calls(self) -> tuple[_Call, ...]:
        return self._thread.calls

    def _set_calls(self, calls: tuple[_Call, ...]) -> None:
        self._thread.calls = calls
        if not self._thread.replica:
            self._main = calls

    def _enter(self, frame: FrameType, at_top: bool) -> None:
        code, callers = frame.f_code, self._calls()
        source = self._source(code.co_filename)
        if at_top:
            self._set_calls((_Call(frame, source, "", (2, source.length)),))
            return
        name = code.co_qualname.rpartition("<locals>.")[2].strip("<>")
        call = _Call(frame, source, name, source.function(code.co_firstlineno))
        self._set_calls((*callers, call))
        call.place = self._place(call, source.statement(frame.f_lineno))
        call.before = self._look(self._calls())
        sentence = sentences.of_call(name, callers[-1].before, call.before)
        self._add(Step(call.place, self._thread.replica, call.before, sentence))

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> Any:
        self._guarded(self._follow)(frame, event, argument)
        return self._on_event if self.active and not self.run.stopped else None

    def _follow(self, frame: FrameType, event: str, argument: Any) -> None:
        calls = self._calls()
        if not calls or (call := calls[-1]).frame is not frame:
            return
        if event == "line":
            statement = call.source.statement(frame.f_lineno)
            if statement != call.statement or statement.kind in _LOOPS:
                self._finish(calls, next_line=frame.f_lineno)
                self._begin(calls, statement)
        elif event == "exception" and not isinstance(argument[1], (StopIteration, GeneratorExit)):
            self._finish(calls, error=argument[1])
        elif event == "return":
            self._finish(calls, result=argument if call.function else None)
            self._set_calls(calls[:-1])
            if calls[:-1]:
                calls[-2].before = call.before

    def _place(self, call: _Call, statement: Statement) -> Place:
        return Place(call.frame.f_code.co_filename, statement.lines, call.listing, call.function)

    def _bring_into_play(self, call: _Call, wanted: frozenset[str]) -> bool:
        used = call.frame.f_code.co_names if call.function else wanted
        new = [name for name in sorted(wanted) if name in used and name not in self._in_play]
        self._in_play |= dict.fromkeys(new)
        return bool(new)

    def _begin(self, calls: tuple[_Call, ...], statement: Statement) -> None:
        call = calls[-1]
        call.statement, call.place = statement, self._place(call, statement)
        if self._bring_into_play(call, statement.reads) or not call.before.blocks:
            call.before = self._look(calls)

    def _finish(
        self, calls: tuple[_Call, ...], result: Any = None, error: Any = None, next_line: int = 0
    ) -> None:
        call = calls[-1]
        statement, call.statement = call.statement, None
        if statement is None or call.place is None:
            return
        if autograd.ends_recomputation(error):
            sentence = "The checkpoint now has what backward needs, and ends the function here."
            return self._add(Step(call.place, self._thread.replica, self._look(calls), sentence))
        if error is None:
            self._bring_into_play(call, statement.writes)
        before, call.before = call.before, self._look(calls, result)
        ran_backward, call.ran_backward = call.ran_backward, False
        variables = call.frame.f_locals
        assigned = {name: variables.get(name) for name in sorted(statement.writes)}
        sentence = sentences.of_line(before, call.before, ran_backward, error)
        if statement.kind is ast.With:
            call.entered ^= {statement}
            if statement not in call.entered and not sentence:  # Python comes back to leave it
                return
        if statement.kind in _LOOPS and not statement.lines[0] <= next_line <= statement.end:
            sentence = sentence or "The loop is over."
        sentence = sentence or sentences.of_quiet_line(assigned)
        self._add(Step(call.place, self._thread.replica, call.before, sentence), error)

    # The steps

    def _named(self, calls: tuple[_Call, ...], result: Any = None) -> list[names.Named]:
        notebook = {name: self._namespace.get(name) for name in self._in_play}
        scopes = [(call.function, dict(call.frame.f_locals)) for call in calls if call.function]
        return names.find([("", notebook), *scopes, (calls[-1].function, {"the result": result})])

    def _bystanders(self, kinds: Any) -> list[names.Named]:
        variables = {
            name: value
            for name, value in list(self._namespace.items())
            if names.is_a(value, kinds) and name not in self._in_play and name[:1] != "_"
        }
        return names.find([("", variables)])

    def _look(self, calls: tuple[_Call, ...], result: Any = None) -> Memory:
        named = self._named(calls, result)
        self._saves.adopt([each.value for each in named if each.kind != "array"], None)
        return self._looker.look(named, self._bystanders(Tensor))

    def _add(self, step: Step, error: BaseException | None = None) -> None:
        if error is not None:
            if self._shown_error == (id(error), repr(error)):  # it is passing through a caller
                return
            self._shown_error = id(error), repr(error)
            step = self._error_step = step._replace(error=error_text(error))
        if len(self.run.steps) >= STEPS:
            self.run.stopped = f"Only the first {STEPS} steps are kept."
        else:
            self.run.steps.append(step)

    def _end_on(self, error: Exception) -> None:
        """The error is the last step, even if a `finally` or the cut came after it."""
        steps = self.run.steps
        if self._error_step and self._shown_error == (id(error), repr(error)):
            if not steps or steps[-1] is not self._error_step:
                steps.append(self._error_step)
            return
        frames = inspect.getinnerframes(error.__traceback__, 0) if error.__traceback__ else []
        for each in [each for each in frames if each.filename == self._file][:1]:
            source = self._source(self._file)
            place = Place(self._file, source.statement(each.lineno).lines, (2, source.length), "")
            sentence = "After the steps that were kept, this line raised an error."
            steps.append(Step(place, "", Memory(), sentence, error=error_text(error)))


def _is_function(code: CodeType) -> bool:
    """Not a class's body, a comprehension, or a method that `dataclass` has written."""
    is_function = code.co_flags & inspect.CO_OPTIMIZED and code.co_name not in _EXPRESSIONS
    return bool(
        is_function and code.co_filename != "<string>" and linecache.getlines(code.co_filename)
    )
