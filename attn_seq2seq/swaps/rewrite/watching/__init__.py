"""Answer for a trace's guards from a *watch*, which says whether all that they look at is as it was in one frame.

The guards depend on nothing else, so if they passed that frame they would pass this one. A watch is the quicker, since
it goes straight to each object, and one version number stands for all of a dictionary. `translation.py` finds what to
watch, and `code.py` writes that down.
"""

from collections.abc import Callable

from ..trace import Frame, Trace
from .code import GuardWatch
from .translation import write_watch

__all__ = ["GuardWatch", "QuickGuards"]

# Starting a watch takes as long as many replayed steps. None of these numbers was measured against others.
_CALM = 200  # calls that a watch must have served, if what ends it is to count as rare, as a new epoch is
_FREE_STARTS = 8  # each dictionary that keeps changing takes two starts to find
_CALLS_PER_LATER_START = 256  # as for a step that gets new parameters at each call


class QuickGuards:
    """`QuickGuards` serves one step on one thread. Where no watch can be written, the trace's own guards answer."""

    def __init__(self, trace: Trace) -> None:
        self.watch: GuardWatch | None = None  # that holds for the latest frame to fit, if one does
        self._hits = 0  # of this watch
        self._misses = 0  # since the last calm
        self._trace = trace
        self._start: Callable[[Frame], GuardWatch] | None = None
        self._changed: set[str] = set()  # the dictionaries that ended the watch before
        self._changing: set[str] = set()

    def fit(self, frame: Frame) -> bool:
        """Return what the trace's `fits` would."""
        watch = self.watch
        holds = watch is not None and watch.holds(frame)
        if not (holds or self._trace.fits(frame)):
            return False
        if holds or (watch is not None and watch.take_layouts_from(frame)):
            self._hits += 1
            return True
        if self._hits >= _CALM:
            self._misses, self._changed = 0, set()
        self.watch = None
        self._hits = 0
        self._misses += 1
        if self._misses <= _FREE_STARTS or (self._start and self._misses % _CALLS_PER_LATER_START == 0):
            self._watch_anew(frame, set() if watch is None else watch.changed())
        return True

    def _watch_anew(self, frame: Frame, changed: set[str]) -> None:
        if changed & self._changed:
            self._changing |= changed & self._changed
            self._start = None
        self._changed = changed
        try:
            self._start = self._start or write_watch(self._trace, frame, self._changing)
            self.watch = self._start(frame)
        except Exception:  # a guard that we do not know, or a frame that is built in a new way. It costs only time
            self._start = None
