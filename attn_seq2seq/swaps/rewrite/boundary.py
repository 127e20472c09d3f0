"""Watch the accelerated model's own `forward`, whose end is the plainest sign that a loop has ended."""

import functools
import threading
from collections.abc import Callable
from typing import Protocol

from torch import nn

from ..base import Swap, class_method

Args = tuple[object, ...]
Kwargs = dict[str, object]


class Looping(Protocol):
    def end_loop(self, has_failed: bool) -> None: ...


class _OpenBoundary(threading.local):
    calls: dict[Looping, int] | None = None  # of each step, within the outermost
    crossings = 0  # into and out of an outermost call, so far


_open = _OpenBoundary()
count_crossings = functools.partial(getattr, _open, "crossings")


class LoopBoundary(Swap):
    def run(self, module: nn.Module, /, *args: object, **kwargs: object) -> object:
        return call_bounded(class_method(module, "forward"), args, kwargs)


def call_bounded(function: Callable[..., object], args: Args, kwargs: Kwargs) -> object:
    """Call the function, and end the loop of each step that it called twice or more. Other loops lie outside it."""
    if _open.calls is not None:
        return function(*args, **kwargs)
    calls = _open.calls = {}
    _open.crossings += 1
    has_failed = True
    try:
        result = function(*args, **kwargs)
        has_failed = False
        return result
    finally:
        _open.calls = None
        _open.crossings += 1
        for step, count in calls.items():
            if count > 1:
                step.end_loop(has_failed)


def note_call(step: Looping) -> bool:
    """Count a call, and return True if the step's loop will end with the model's `forward`."""
    calls = _open.calls
    if calls is None:
        return False
    calls[step] = calls.get(step, 0) + 1
    return calls[step] > 1


def is_open() -> bool:
    return _open.calls is not None


def must_count(step: Looping) -> bool:
    """Return True if one more call of the step would change what the end of this `forward` does."""
    return _open.calls is not None and _open.calls.get(step, 0) < 2
