"""Answer for a trace's guards from a *watch*, which says whether all that they look at is as it was in one frame.

The guards depend on nothing else, so if they passed that frame they would pass this one. A watch is the quicker, since
it goes straight to each object, and one version number stands for all of a dictionary. `translation.py` finds what to
watch, and `code.py` writes that down.
"""

import contextlib
from collections.abc import Callable

from ..trace import Frame, Trace
from .code import GuardWatch
from .translation import write_watch

__all__ = ["GuardWatch", "QuickGuards"]

# A step whose sizes keep changing never finds all as it was. Past this many misses in a row, a new watch is started
# ever more rarely. Not measured: each dictionary that keeps changing takes two misses to find.
_MISSES_TO_LEARN = 8


class QuickGuards:
    """`QuickGuards` serves one step on one thread. Where no watch can be written, the trace's own guards answer."""

    def __init__(self, trace: Trace) -> None:
        self.watch: GuardWatch | None = None  # that holds for the latest frame to fit, if one does
        self._misses = 0  # in a row, of frames that the guards passed
        self._trace = trace
        self._start: Callable[[Frame, GuardWatch | None], GuardWatch] | None = None
        self._changed: set[str] = set()  # dictionaries, at the last miss
        self._changing: set[str] = set()
        self._can_be_written = True

    def fit(self, frame: Frame) -> bool:
        """Return what the trace's `fits` would."""
        if self.watch is not None and self.watch.holds(frame):
            self._misses = 0
            return True
        if not self._trace.fits(frame):
            return False
        self._misses += 1
        last, self.watch = self.watch, None
        if self._can_be_written and (self._misses <= _MISSES_TO_LEARN or self._misses.bit_count() == 1):
            self._watch_anew(frame, last)
        return True

    def note_a_hit(self) -> None:
        """Note that the watch has held, for a caller that asks it directly."""
        self._misses = 0

    def _watch_anew(self, frame: Frame, last: GuardWatch | None) -> None:
        changed = set() if last is None else last.changed()
        if self._misses > 1 and changed & self._changed:
            self._changing |= changed & self._changed
            self._start = last = None
        self._changed = changed
        if self._start is None:
            try:
                self._start = write_watch(self._trace, frame, self._changing)
            except Exception:  # a kind of guard that we do not know, which costs only time
                self._can_be_written = False
                return
        with contextlib.suppress(Exception):  # the code was written for a frame that is built in another way
            self.watch = self._start(frame, last)
