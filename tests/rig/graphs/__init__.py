"""Replay steps on a machine with no GPU, and count what is captured and launched.

    with graphs() as counts:
        model(cpu_tensors)            # `cuda_graph=True` takes them, on the stand-in of `stand_in.py`
    counts.captures, counts.replays   # also .launches and .kernels

CUDA tensors get real graphs, counted alike. A dispatch mode is active only during a capture. Not thread-safe.
"""

import contextlib
import functools
import importlib.util
from unittest import mock

import torch
from torch.utils._python_dispatch import _disable_current_modes

from attn_seq2seq.ops import modes
from attn_seq2seq.replay import capture, copies
from attn_seq2seq_kernels.copying import OneByOne
from attn_seq2seq_kernels.gpu.copies import MAX_COPIES, BatchedCopy
from attn_seq2seq_kernels.gpu.launch import Launch, describe

from ..offline import offline
from . import stand_in
from .stand_in import DRIVER, GraphFault
from .watching import CountedCudaGraph, watch

__all__ = ["GraphFault", "graphs"]


class GraphCounts:
    def __init__(self):
        self.replays = 0  # of graphs, forward and backward
        self.launches = 0  # from the host: graphs, batches of copies and our kernels, but not torch's own ops
        self.kernels = []  # for each graph, the names of its ops and launches. A pool's first graph only anchors it
        self.is_idle = False

    @property
    def captures(self):
        return len(self.kernels)

    @contextlib.contextmanager
    def doing_nothing(self):
        """Graphs and copies take their host time and compute nothing. Run each shape once beforehand, outside this.

        Copies go through the Triton kernel's own launcher, so the first step inside compiles them.
        """
        self.is_idle = True
        try:
            with offline(record=False):
                yield
        finally:
            self.is_idle = False

    @contextlib.contextmanager
    def capture(self, device):
        """The user's own capture, as `torch.cuda.graph` makes it. Yields the graph."""
        if device.type == "cuda":
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                yield graph
            return
        graph = DRIVER.CUDAGraph()
        with DRIVER.stream(DRIVER.Stream(device)), modes.recording():  # a CPU has no driver for the ops to ask
            graph.capture_begin(DRIVER.graph_pool_handle())
            try:
                yield graph
            finally:
                graph.capture_end()


class _CopiesAsOneLaunch:
    """Stands in for the Triton kernel, which would take milliseconds in the interpreter."""

    def __init__(self, sources, targets, comparison):
        assert [(x.shape, x.dtype) for x in sources] == [(x.shape, x.dtype) for x in targets]
        self._layouts = self._read_layouts(sources, targets)
        self._comparison = comparison
        self._kernel = None

    @staticmethod
    def _read_layouts(sources, targets):
        return [layout[:3] for layout in describe([*sources, *targets])]

    def run(self, sources, targets):
        if watch.counts is not None and watch.counts.is_idle:
            self._kernel = self._kernel or BatchedCopy(sources, targets, self._comparison)
            self._kernel.run(sources, targets)
            return
        if self._read_layouts(sources, targets) != self._layouts:
            raise GraphFault("a batch of copies has other layouts than it was planned for")
        compared = 0 if self._comparison is None else len(self._comparison.tensors)
        for first in range(0, len(sources) + compared, MAX_COPIES):
            batch = tuple(sources[first : first + MAX_COPIES]), tuple(targets[first : first + MAX_COPIES])
            _launch("copy_batch", functools.partial(_copy_unseen, self._comparison), batch)


def _copy_unseen(comparison, sources, targets):
    """A kernel raises no version, and joins no autograd graph."""
    OneByOne(comparison).run([tensor.data for tensor in sources], [tensor.data for tensor in targets])


def _launch(name, function, arguments):
    """No dispatch mode sees a kernel, though the interpreter runs one on torch's ops."""
    graph = watch.capturing
    if graph is None and watch.counts is not None:
        watch.counts.launches += 1
    with _disable_current_modes(), stand_in.reading_allowed():
        if graph is None:
            function(*arguments)
        else:
            graph.launch(name, function, arguments)


def _watched(kernel_class):
    call = kernel_class.__call__

    def watched(kernel, *arguments):
        if watch.counts.is_idle:
            call(kernel, *arguments)
        else:
            _launch(kernel.name, lambda *given: call(kernel, *given), arguments)

    return mock.patch.object(kernel_class, "__call__", watched)


class _CountedCuda:
    CUDAGraph = CountedCudaGraph

    def __getattr__(self, name):
        return getattr(torch.cuda, name)


@contextlib.contextmanager
def graphs(copy_kernel=False):
    """With `copy_kernel`, CPU tensors are copied by the Triton kernel: enter `interpret()` or `emulate()` too."""
    plan_copy = copies.plan_copy

    def plan_copy_anywhere(sources, targets, comparison=None):
        tensors = sources if comparison is None else comparison.tensors
        if not tensors or not tensors[0].is_cpu:
            return plan_copy(sources, targets, comparison)
        return (BatchedCopy if copy_kernel else _CopiesAsOneLaunch)(sources, targets, comparison)

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(watch, "counts", GraphCounts()))
        stack.enter_context(mock.patch.dict(capture.DRIVERS, cpu=DRIVER, cuda=_CountedCuda()))
        stack.enter_context(mock.patch.dict(capture._streams, clear=True))
        stack.enter_context(mock.patch.dict(capture._idle_pools, clear=True))
        stack.enter_context(mock.patch.object(copies, "plan_copy", plan_copy_anywhere))
        stack.enter_context(mock.patch.object(DRIVER, "is_stuck_in_capture", False))
        stack.enter_context(_watched(Launch))
        if importlib.util.find_spec("numba") is not None:
            from attn_seq2seq_kernels.cpu.launch import Kernel

            stack.enter_context(_watched(Kernel))
        yield watch.counts
