"""Clocks, caches, graphs and the profiler."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

_LARGER_THAN_CACHE = {"cpu": 128 << 20, "cuda": 512 << 20}


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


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


def graphed(run: Callable[[], list[Tensor]]) -> Callable[[], list[Tensor]]:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()
    with torch.cuda.graph(graph, stream=stream):
        results = run()

    def replay() -> list[Tensor]:
        graph.replay()
        return results

    replay.inputs = run  # type: ignore[attr-defined]  # the graph reads tensors that only `run` keeps alive
    return replay


class Profile(NamedTuple):
    device_seconds: float | None  # the sum of the kernels' durations; None on a CPU
    peak_bytes: int  # above what was allocated beforehand
    sdpa_backend: str | None


def profile_once(run: Callable[[], object], device: torch.device, cold: bool) -> Profile:
    on_gpu = device.type == "cuda"
    if cold:
        evict_cache(device)
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]
    with profile(activities=activities, profile_memory=not on_gpu) as profiler:
        run()
        synchronize(device)
    raw: Any = profiler.profiler  # the public event list leaves out allocations made inside ops
    events = sorted(raw.kineto_results.events(), key=lambda event: event.start_ns())
    names = {event.name() for event in events if event.name().startswith("aten::_scaled_dot_product")}
    backend = next((kind for kind in ("flash", "efficient", "cudnn", "math") if any(kind in n for n in names)), None)
    if on_gpu:
        busy = sum(event.duration_ns() for event in events if event.device_type() == DeviceType.CUDA)
        return Profile(busy / 1e9 or None, torch.cuda.max_memory_allocated(device) - before, backend)
    in_use = itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]")
    return Profile(None, max(in_use, default=0), backend)
