"""Counting graphs, and the kernels in each, whether they are real or stand-ins."""

from types import SimpleNamespace

import torch

from attn_seq2seq.replay.compat import DispatchMode

watch = SimpleNamespace(counts=None, capturing=None)  # the `GraphCounts`, and the graph that is being captured


def is_kernel(func):
    """Whether the op would launch anything on a GPU."""
    name = func.overloadpacket.__name__
    is_about_layout = func.is_view or torch.Tag.inplace_view in func.tags or name in ("_unsafe_view", "unsafe_split")
    return func.namespace != "profiler" and not is_about_layout and "empty" not in name


class _OpsOfCapture(DispatchMode):
    def __init__(self, graph):
        super().__init__()
        self._graph = graph

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if is_kernel(func):
            self._graph.kernels.append(func.overloadpacket.__name__)
        return self._graph.run_op(func, args, kwargs or {})


class Counted:
    """What a real graph and a stand-in have in common."""

    def begin_watching(self):
        self.kernels = []
        self._mode = _OpsOfCapture(self)
        self._mode.__enter__()
        watch.capturing = self

    def end_watching(self):
        watch.capturing = None
        self._mode.__exit__(None, None, None)
        del self._mode
        if watch.counts is not None:
            watch.counts.kernels.append(self.kernels)

    def count_replay(self):
        """Whether the replay is to compute."""
        counts = watch.counts
        if counts is None:
            return True
        counts.replays += 1
        counts.launches += 1
        return not counts.is_idle


class CountedCudaGraph(Counted):
    def __init__(self):
        self._graph = torch.cuda.CUDAGraph()

    def capture_begin(self, *arguments, **options):
        self._graph.capture_begin(*arguments, **options)
        self.begin_watching()

    def capture_end(self):
        self.end_watching()
        self._graph.capture_end()

    def run_op(self, func, args, kwargs):
        return func(*args, **kwargs)

    def launch(self, name, function, arguments):
        self.kernels.append(name)
        function(*arguments)

    def replay(self):
        if self.count_replay():
            self._graph.replay()
