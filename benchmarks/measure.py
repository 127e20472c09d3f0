"""Clocks, caches, graphs and memory. The profiler never runs on a GPU: it would slow every later launch."""

import contextlib
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile, record_function
from torch.utils._python_dispatch import TorchDispatchMode

from attn_seq2seq.replay import WholeGraph

_LARGER_THAN_CACHE = {"cpu": 128 << 20, "cuda": 512 << 20}
_CYCLES_PER_SECOND = 2e9  # about any GPU's clock
_MEASURED = "the measured run"


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


@contextlib.contextmanager
def cudnn_tf32(allowed: bool) -> Iterator[None]:
    """By the older flag: once a per-operator precision is set, reading this one raises."""
    before = torch.backends.cudnn.allow_tf32
    torch.backends.cudnn.allow_tf32 = allowed
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = before


def seconds(run: Callable[[], object], device: torch.device) -> float:
    """Wall time, from an idle device to an idle device."""
    synchronize(device)
    began = time.perf_counter()
    run()
    synchronize(device)
    return time.perf_counter() - began


@functools.cache
def _scratch(device: torch.device) -> Tensor:
    return torch.rand(_LARGER_THAN_CACHE[device.type] // 4, device=device)


def evict_cache(device: torch.device) -> None:
    _scratch(device).sum()  # reading, so that no dirty lines are left for the timed code to write back
    synchronize(device)


def copy_bandwidth(device: torch.device) -> float:
    """Bytes read plus bytes written per second, in a copy far larger than the cache."""
    source = _scratch(device)
    target = torch.empty_like(source)
    copies = 10 if device.type == "cuda" else 1  # back to back, so that launch latency does not count
    times = [seconds(lambda: [target.copy_(source) for _ in range(copies)], device) for _ in range(7)]
    return 2 * source.nbytes * copies / statistics.median(times[2:])


def graphed(run: Callable[[], Any]) -> Callable[[], Any]:
    torch.cuda.empty_cache()  # the pools of earlier graphs, which a capture cannot free if it runs short
    return WholeGraph(run, torch.device("cuda", torch.cuda.current_device()))


def device_seconds(run: Callable[[], object], device: torch.device, wall_seconds: float, cold: bool) -> float | None:
    """The GPU's time when it never waits for the host: it sleeps until all of `run` is queued.

    None on a CPU, and if `run` cannot be queued whole, because it reads a result or has too many launches.
    """
    if device.type != "cuda":
        return None
    times = []
    for _ in range(5):
        began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(int((2 * wall_seconds + 1e-3) * _CYCLES_PER_SECOND))
        if cold:
            _scratch(device).sum()
        began.record()
        run()
        ended.record()
        queued_whole = not began.query()
        synchronize(device)
        if queued_whole:
            times.append(began.elapsed_time(ended) / 1e3)
        elif not times:
            return None
    return statistics.median(times)


def peak_bytes(run: Callable[[], object], device: torch.device) -> int:
    """Above what was allocated beforehand."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        return torch.cuda.max_memory_allocated(device) - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        run()  # the profiler sees a block freed only if it saw it made, and a model may keep some between runs
        with record_function(_MEASURED):
            run()
    raw: Any = profiler.profiler  # the public event list leaves out allocations made inside ops
    events = sorted(raw.kineto_results.events(), key=lambda event: event.start_ns())
    measured = itertools.dropwhile(lambda event: event.name() != _MEASURED, events)
    return max(itertools.accumulate((event.nbytes() for event in measured if event.name() == "[memory]"), initial=0))


def sdpa_backend(run: Callable[[], object]) -> str:
    names = set()

    class Names(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            names.add(func.__name__)
            return func(*args, **(kwargs or {}))

    with Names():
        run()
    fused = (kind for kind in ("flash", "efficient", "cudnn") for name in names if f"dot_product_{kind}" in name)
    return next(fused, "math")
