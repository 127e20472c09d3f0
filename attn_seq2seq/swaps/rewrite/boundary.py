"""The accelerated model's own `forward`, which is the only sign of where a loop ends."""

import collections
import threading
from collections.abc import Hashable
from typing import Any

from ...ops.loops import end_loops_of
from .findings import findings_of

_this_thread = threading.local()


class Boundary:
    """What is kept within it ends with it. Of nested ones, the outermost counts."""

    def __init__(self) -> None:
        self._modules: dict[int, Any] = {}
        self._uses: collections.Counter[tuple[int, Hashable]] = collections.Counter()

    def __enter__(self) -> None:
        if _open_boundary() is None:
            _this_thread.boundary = self

    def __exit__(self, *_: object) -> None:
        if _open_boundary() is not self:
            return
        _this_thread.boundary = None
        for (module_id, site), uses in self._uses.items():
            module = self._modules[module_id]
            stepped_from_outside = findings_of(module).here.stepped_from_outside
            if site not in stepped_from_outside:
                end_loops_of(module, on_every_thread=False)
            if uses == 1:  # so the model's forward is only one step, and the loop lies outside it
                stepped_from_outside.add(site)
            else:
                stepped_from_outside.discard(site)


def _open_boundary() -> Boundary | None:
    return getattr(_this_thread, "boundary", None)


def is_bounded(module: object, site: Hashable) -> bool:
    """Whether what is kept here will end with the model's forward."""
    return _open_boundary() is not None and site not in findings_of(module).here.stepped_from_outside


def note_use(module: object, site: Hashable) -> None:
    boundary = _open_boundary()
    if boundary is not None:
        boundary._modules[id(module)] = module
        boundary._uses[id(module), site] += 1
