"""Capture CUDA graphs. No other file calls CUDA's graphs, streams or generators.

A bare number in a comment is an issue of PyTorch's.
"""

import contextlib
import gc
import threading
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..ops import modes
from . import compat

Result = TypeVar("Result")

DRIVERS: dict[str, Any] = {"cuda": torch.cuda}  # by device type: `torch.cuda`, or what has its interface
_capturing = threading.RLock()  # the collector's switch and the sync debug mode belong to the whole process


class _ThreadDraws(threading.local):
    are_from_a_copy = False  # of the generator. A graph would still draw from the device's own


_this_thread = _ThreadDraws()


class UnreplayableError(Exception):
    """A step cannot be replayed. The message says why, as a clause that starts with "it"."""


def can_replay(tensor: Tensor) -> bool:
    """True if a step on such a tensor may be replayed now: it is on an NVIDIA GPU, and no capture is under way."""
    return device_obstacle(tensor) is None


def has_graphs(device: torch.device) -> bool:
    """True if CUDA graphs exist on this kind of device."""
    return device.type in DRIVERS


def device_obstacle(tensor: Tensor) -> str | None:
    """Say why a step on such a tensor cannot be replayed now, or return None if it can."""
    driver = DRIVERS.get(modes.device_type_of(tensor))
    if driver is None or not driver.is_available():
        return "its tensors are not on a CUDA device"
    if torch.version.hip is not None:
        return "ROCm's libraries break captures"
    if compat.MISSING:
        return f"torch {torch.__version__} has no {compat.MISSING[0]}"
    if modes.is_capturing(tensor.device):
        return "it is inside another capture"
    if _this_thread.are_from_a_copy:
        return "it is inside another step, which is being run without a graph"
    return None


class CaptureStream:
    """Each device's steps are rehearsed and captured on one `CaptureStream`."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.driver = DRIVERS[device.type]
        self.failed_graphs: list[torch.cuda.CUDAGraph] = []  # destroying one can end the process
        self._stream = self.driver.Stream(device)
        self._generator: torch.Generator = self.driver.default_generators[device.index or 0]

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Run the block on this stream, after the current stream's work so far and before its later work."""
        with _capturing, self.driver.device(self.device):
            outer = self.driver.current_stream(self.device)
            self._stream.wait_stream(outer)
            try:
                with self.driver.stream(self._stream):
                    yield
            finally:
                outer.wait_stream(self._stream)

    def random_state(self) -> torch.Generator:
        """Return a copy of the device's generator as it is now."""
        return self._generator.clone_state()

    @contextlib.contextmanager
    def drawing_from(self, state: torch.Generator | None) -> Iterator[None]:
        """Draw the block's random numbers from a copy of `state`, or of the device's generator, which is unchanged."""
        # `set_state` and `set_offset` would make cuDNN's RNNs replace their dropout state (56433).
        own = self._generator.graphsafe_get_state()
        self._generator.graphsafe_set_state((self._generator if state is None else state).clone_state())
        before = _this_thread.are_from_a_copy
        _this_thread.are_from_a_copy = True
        try:
            yield
        finally:
            _this_thread.are_from_a_copy = before
            self._generator.graphsafe_set_state(own)

    def rehearse(self, run: Callable[[], Result]) -> Result:
        """Run what is about to be captured, so that its kernels are loaded and a sync raises while that is harmless."""
        with self.entered(), self.drawing_from(None), modes.recording(), self._syncs_raising():
            return run()

    @contextlib.contextmanager
    def _syncs_raising(self) -> Iterator[None]:
        before = self.driver.get_sync_debug_mode()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch calls the mode a prototype
            self.driver.set_sync_debug_mode("error")
        try:
            yield
        finally:
            self.driver.set_sync_debug_mode(before)

    def capture(self, run: Callable[[], Result], pool: object) -> tuple[torch.cuda.CUDAGraph, Result]:
        """Return the graph of `run`, and its result. `torch.cuda.graph` would sync and empty the allocator's cache."""
        if self.failed_graphs:
            raise UnreplayableError(f"an earlier capture on {self.device} failed, so no more are made")
        graph = self.driver.CUDAGraph()
        with self.entered(), _without_collection(), _own_cublas_workspace(), modes.recording():
            graph.capture_begin(pool, capture_error_mode="thread_local")  # a data loader's threads may go on (174724)
            try:
                return graph, run()
            finally:
                self._end(graph)

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            self.failed_graphs.append(graph)
            self._leave_capture_mode()
            raise

    def _leave_capture_mode(self) -> None:
        """Recover from a failed capture: the generator refuses to draw until one succeeds (pytorch#171263)."""
        graph = self.driver.CUDAGraph()
        self.failed_graphs.append(graph)
        graph.capture_begin(self.driver.graph_pool_handle(), capture_error_mode="thread_local")
        torch.zeros(1, device=self.device)
        graph.capture_end()


_streams: dict[torch.device, CaptureStream] = {}


def stream_of(device: torch.device) -> CaptureStream:
    with _capturing:
        if device not in _streams:
            _streams[device] = CaptureStream(device)
        return _streams[device]


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Pause the garbage collector: freeing a graph or a Triton module would break the capture (pytorch#161037)."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def _own_cublas_workspace() -> Iterator[None]:
    """Make a capture take cuBLAS's workspace from its own pool, where neither Inductor nor another graph frees it."""
    compat.clear_cublas_workspaces()
    try:
        yield
    finally:
        compat.clear_cublas_workspaces()


class GraphPool:
    """Graphs that share a `GraphPool` keep their intermediate tensors in it, so they must not run at the same time."""

    def __init__(self, device: torch.device) -> None:
        self.stream = stream_of(device)
        self._handle = self.stream.driver.graph_pool_handle()
        self._anchor: torch.cuda.CUDAGraph | None = None  # a pool dies with its last graph

    def capture(self, run: Callable[[], Result]) -> tuple[torch.cuda.CUDAGraph, Result]:
        if self._anchor is None:
            self._anchor, _ = self.stream.capture(lambda: torch.zeros(1, device=self.stream.device), self._handle)
        return self.stream.capture(run, self._handle)

    @property
    def nbytes(self) -> int:
        segments = self.stream.driver.memory_snapshot()
        return sum(segment["total_size"] for segment in segments if segment["segment_pool_id"] == self._handle)


_idle_pools: defaultdict[torch.device, list[GraphPool]] = defaultdict(list)


def borrow_pool(device: torch.device, borrower: object) -> GraphPool:
    """Return a pool that is reused once the borrower is gone. New pools for short uses would each keep memory."""
    idle = _idle_pools[device]
    with _capturing:
        pool = idle.pop() if idle else GraphPool(device)
    weakref.finalize(borrower, idle.append, pool).atexit = False
    return pool


class WholeGraph:
    """A `WholeGraph` captures a function of no arguments, for benchmarks. Each replay overwrites the same results."""

    def __init__(self, run: Callable[[], object], device: torch.device) -> None:
        self._run = run  # the graph reads tensors that only this keeps alive
        pool = GraphPool(device)
        with pool.stream.entered():
            run()  # a compiler may sync in its first run
        pool.stream.rehearse(run)
        self._graph, self._results = pool.capture(run)

    def __call__(self) -> object:
        self._graph.replay()
        return self._results
