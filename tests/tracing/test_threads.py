"""Backward passes that overlap in time, as those of two GPUs do."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from support import leaf, names_marks, traced


def overlap(first, second):
    """Each is given a `pause`: `first` starts, `second` starts, `first` ends, `second` ends."""
    started, paused, resume = threading.Event(), threading.Event(), threading.Event()

    def pause_first():
        started.set()
        assert paused.wait(30)

    def pause_second():
        paused.set()
        assert resume.wait(30)

    with ThreadPoolExecutor(2) as pool:
        earlier = pool.submit(first, pause_first)
        assert started.wait(30)
        later = pool.submit(second, pause_second)
        try:
            earlier.result()
        finally:
            resume.set()
        later.result()


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, pause):
        ctx.x, ctx.pause = x, pause
        return x * x

    @staticmethod
    def backward(ctx, grad):
        ctx.pause()
        return grad.mul_(2) * ctx.x, None


def innocent(pause):
    (Square.apply(leaf(), pause) * 3).sum().backward()


def test_a_tensor_on_ctx_is_checked_though_another_backward_ran_meanwhile():
    def faulty(pause):
        x = leaf() * 1
        y = Square.apply(x, pause)  # <- saved
        x += 1  # <- written
        (y * 3).sum().backward()

    trace, _, error = traced(lambda: overlap(innocent, faulty))
    (conflict,) = trace.conflicts
    assert error is None and conflict.silent and names_marks(conflict)


def test_a_gradient_is_watched_though_another_backward_ended_meanwhile():
    def faulty(pause):
        x = leaf()
        ((x.sin() + Square.apply(x, pause)) * 3).sum().backward()

    trace, _, error = traced(lambda: overlap(innocent, faulty))
    (conflict,) = trace.conflicts
    assert error is None and conflict.silent and "grad.mul_" in conflict.written.source
