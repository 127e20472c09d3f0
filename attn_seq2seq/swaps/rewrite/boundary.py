"""The accelerated model's own `forward`, whose end is the plainest sign that a loop has ended."""

import threading
from typing import Any, Protocol

from ..base import Swap, class_method


class Looping(Protocol):
    def end_loop(self, has_failed: bool) -> None: ...


class _OpenBoundary(threading.local):
    calls: dict[Looping, int] | None = None  # of each step, within the outermost


_open = _OpenBoundary()


class LoopBoundary(Swap):
    def run(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        return call_bounded(class_method(module, "forward"), args, kwargs)


def call_bounded(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A step that this calls only once has its loop outside, so that goes on."""
    if _open.calls is not None:
        return function(*args, **kwargs)
    calls = _open.calls = {}
    has_failed = True
    try:
        result = function(*args, **kwargs)
        has_failed = False
        return result
    finally:
        _open.calls = None
        for step, count in calls.items():
            if count > 1:
                step.end_loop(has_failed)


def note_call(step: Looping) -> bool:
    """Whether the step's loop will end with the model's `forward`."""
    calls = _open.calls
    if calls is None:
        return False
    calls[step] = calls.get(step, 0) + 1
    return calls[step] > 1
