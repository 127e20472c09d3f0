"""Measure time and peak memory."""

import contextlib
import itertools
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

clock = time.perf_counter
_STANDARD_ERROR = 2


class Budget:
    """A `Budget` counts down the seconds that tuning may take."""

    def __init__(self, seconds: float) -> None:
        self._end = clock() + seconds

    def left(self) -> float:
        return self._end - clock()

    @contextlib.contextmanager
    def charging_at_most(self, seconds: float) -> Iterator[None]:
        """Count no more than this of the time that the block takes. The rest is taken to be compiling."""
        began = clock()
        try:
            yield
        finally:
            self._end += max(0, clock() - began - seconds)


class Stopwatch:
    """A `Stopwatch` adds up spans of time, and waits for the devices at both ends of each."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self.seconds = 0.0
        self._accelerators = [device for device in devices if device.type != "cpu"]

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self._synchronize()
        began = clock()
        yield
        self._synchronize()
        self.seconds += clock() - began

    def _synchronize(self) -> None:
        for device in self._accelerators:
            torch.accelerator.synchronize(device)


def peak_bytes(work: Callable[[], object], device: torch.device) -> int | None:
    """Run the work, and return the most bytes that it had allocated at once, or None if the device does not tell."""
    if device.type == "cpu":
        return _peak_on_the_cpu(work)
    if device.type != "cuda":
        work()
        return None
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    work()
    return torch.cuda.max_memory_allocated(device) - before


def _peak_on_the_cpu(work: Callable[[], object]) -> int:
    profile = torch.autograd.profiler.profile(profile_memory=True)
    with _standard_error_muted(), profile:
        work()
    assert profile.kineto_results is not None
    # The stubs lack an event's `nbytes`.
    changes: list[Any] = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in changes), initial=0))


@contextlib.contextmanager
def _standard_error_muted() -> Iterator[None]:
    """Mute standard error, where the profiler's C++ writes and has no switch."""
    try:
        original = os.dup(_STANDARD_ERROR)
    except OSError:  # it is closed
        yield
        return
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), _STANDARD_ERROR)
        yield
    finally:
        os.dup2(original, _STANDARD_ERROR)
        os.close(original)
