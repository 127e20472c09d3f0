"""A strict stand-in for `torch.cuda`'s graphs, on CPU tensors.

It records torch's ops and our launches, and replays them on the same addresses with no Python of the step's.

- A capture computes nothing: what it wrote is put back, no random number is used up, and what it made is poisoned.
- The pool is poisoned before each replay of any of its graphs.
- These raise `GraphFault`: a sync in a capture, a capture inside a capture or on the default stream, a pool whose
  last graph is gone, and a replay that would touch a freed or moved address.

Not modelled: streams running at once, cuBLAS's workspaces, and syncs inside an op that only CUDA's kernel has.
"""

import contextlib
import ctypes
import itertools
import struct
import threading
import weakref
from typing import NamedTuple
from unittest import mock

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from .watching import Counted, is_kernel, watch

POISON = 0xFF  # NaN in every floating type, and -1 in every integer
_SYNCS = {"_local_scalar_dense", "item", "is_nonzero", "nonzero", "masked_select", "equal", "allclose", "_unique2"}
_may_read = threading.local()


class GraphFault(RuntimeError):
    """What would be an error, a crash or a wrong result on a GPU."""


class _Address:
    """A tensor as a kernel knows it. It does not keep the memory alive."""

    def __init__(self, tensor):
        storage = tensor.untyped_storage()
        self._memory = storage.data_ptr(), torch.device("cpu"), storage.nbytes()
        self._layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        self._dtype = tensor.dtype

    def as_tensor(self):
        storage = torch._C._construct_storage_from_data_pointer(*self._memory)
        if not storage.nbytes():
            return torch.empty(self._layout[1], dtype=self._dtype, device="cpu")
        return torch.empty(0, dtype=self._dtype, device="cpu").set_(storage, *self._layout)


class _Node(NamedTuple):
    function: object
    args: tuple
    kwargs: dict
    results: list  # for each of the function's, where it goes; None for one that is not new
    grad_mode: bool  # oneDNN's LSTM looks at it


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf)]


def _poison(storage):
    ctypes.memset(storage.data_ptr(), POISON, storage.nbytes())


def _syncs(func, args):
    name = func.overloadpacket.__name__
    return name in _SYNCS or (name == "index" and any(index.dtype == torch.bool for index in _tensors(args[1])))


@contextlib.contextmanager
def reading_allowed():
    """For an interpreted kernel."""
    before = getattr(_may_read, "now", False)
    _may_read.now = True
    try:
        yield
    finally:
        _may_read.now = before


@contextlib.contextmanager
def _reads_refused(on_read):
    """`tolist` and `numpy` pass no dispatch mode on a CPU."""

    def refusing(name):
        read = getattr(torch.Tensor, name)

        def refuse(tensor, *arguments, **options):
            if not getattr(_may_read, "now", False):
                on_read(name)
            return read(tensor, *arguments, **options)

        return mock.patch.object(torch.Tensor, name, refuse)

    with refusing("tolist"), refusing("numpy"):
        yield


class _Pool:
    def __init__(self):
        self.graphs = weakref.WeakSet()
        self.last_replayed = lambda: None


class StandInGraph(Counted):
    def capture_begin(self, pool, capture_error_mode="global"):
        if watch.capturing is not None:
            raise GraphFault("a capture inside a capture")
        if DRIVER.current_stream() is DRIVER.default_stream:
            raise GraphFault("a capture on the default stream")
        if pool in DRIVER.pools and not DRIVER.pools[pool].graphs:
            raise GraphFault("a pool dies with its last graph")
        self.capture_error_mode = capture_error_mode
        self._pool = DRIVER.pools.setdefault(pool, _Pool())
        self._pool.graphs.add(self)
        self._nodes = []
        self._are_nodes_built = False
        self.blocks = {}  # the storages that the capture made, by address
        self._outside = {}  # the others: by address, (a weak reference, the size)
        self._before = {}  # by address, (storage, its bytes before the capture)
        self._asked = {}  # storages whose address was taken, which is how a Numba kernel gets them
        self._fault = None
        self._random_state = torch.get_rng_state()
        self._patches = contextlib.ExitStack()
        self._patches.enter_context(_reads_refused(self._on_sync))
        self._patches.enter_context(mock.patch.object(torch.Tensor, "data_ptr", self._noting_addresses()))
        self.begin_watching()

    def capture_end(self):
        self.end_watching()
        self._patches.close()
        for storage, contents in self._before.values():
            ctypes.memmove(storage.data_ptr(), contents, len(contents))
        self._before = self._asked = None
        self.poison()
        torch.set_rng_state(self._random_state)
        DRIVER.is_stuck_in_capture = self._fault is not None
        if self._fault is not None:
            raise GraphFault(f"the capture was invalidated by {self._fault}")

    def poison(self):
        for storage in self.blocks.values():
            _poison(storage)

    def _on_sync(self, name):
        self._fault = f"a sync, in {name}"
        raise GraphFault(f"a sync inside a capture, in {name}")

    def _noting_addresses(self):
        data_ptr = torch.Tensor.data_ptr

        def noting(tensor):
            self._asked[data_ptr(tensor)] = weakref.ref(tensor.untyped_storage())
            return data_ptr(tensor)

        return noting

    def _touch(self, storage):
        address, size = storage.data_ptr(), storage.nbytes()
        if size and address not in self.blocks and address not in self._outside:
            self._outside[address] = weakref.ref(storage), size
            self._before[address] = storage, ctypes.string_at(address, size)

    def run_op(self, func, args, kwargs):
        """The op does run, so that its results have the CPU's own strides and later ops get valid indices."""
        if _syncs(func, args):
            self._on_sync(func.overloadpacket.__name__)
        given = [tensor.untyped_storage() for tensor in _tensors((args, kwargs))]
        for storage in given if is_kernel(func) else ():
            self._touch(storage)
        result = func(*args, **kwargs)
        known = {storage.data_ptr() for storage in (*given, *args) if isinstance(storage, torch.UntypedStorage)}
        results = []
        for tensor in _tensors(result):
            storage = tensor.untyped_storage()
            is_new = storage.nbytes() and storage.data_ptr() not in known
            results.append(_Address(tensor) if is_new else None)
            if is_new:
                self.blocks[storage.data_ptr()] = storage
        if is_kernel(func):
            self._add_node(func, args, kwargs, results)
        return result

    def launch(self, name, function, arguments):
        self.kernels.append(name)
        storages = [tensor.untyped_storage() for tensor in _tensors(arguments)]
        for packed in (argument for argument in arguments if isinstance(argument, bytes)):
            storages += [self._asked[word]() for (word,) in struct.iter_unpack("q", packed) if word in self._asked]
        for storage in storages:
            if storage is not None:
                self._touch(storage)
        function(*arguments)
        self._add_node(function, arguments, {}, [])

    def _add_node(self, function, args, kwargs, results):
        args, kwargs = tree_map_only(torch.Tensor, _Address, (tuple(args), kwargs))
        self._nodes.append(_Node(function, args, kwargs, results, torch.is_grad_enabled()))

    def replay(self):
        if not self.count_replay():
            return
        if watch.capturing is not None:
            raise GraphFault("a replay inside a capture")
        if self._fault is not None:
            raise GraphFault("a replay of a capture that failed")
        for address, (reference, size) in self._outside.items():
            storage = reference()
            if storage is None or storage.data_ptr() != address or storage.nbytes() < size:
                raise GraphFault("a replay would touch an address that was freed")
        for graph in {self, self._pool.last_replayed()} - {None}:
            graph.poison()
        self._pool.last_replayed = weakref.ref(self)
        with _disable_current_modes(), torch.inference_mode(False), torch.autocast("cpu", enabled=False):
            self._run_nodes()

    def _run_nodes(self):
        if not self._are_nodes_built:
            self._nodes = tree_map_only(_Address, _Address.as_tensor, self._nodes)
            self._are_nodes_built = True
        for function, args, kwargs, results, grad_mode in self._nodes:
            with torch.set_grad_enabled(grad_mode):
                found = function(*args, **kwargs)
            for target, value in zip(results, [found] if torch.is_tensor(found) else _tensors(found), strict=False):
                if target is not None:
                    target.copy_(value)


class StandInStream:
    def __init__(self, device=None):
        self.waited_for = set()

    def wait_stream(self, other):
        self.waited_for.add(other)


class _Generator:
    """The CPU's generator, with the methods that only CUDA's has."""

    def clone_state(self):
        return torch.default_generator.clone_state()

    graphsafe_get_state = clone_state

    def graphsafe_set_state(self, other):
        torch.default_generator.set_state(other.get_state())


class StandInDriver:
    """The part of `torch.cuda` that `attn_seq2seq.replay` uses."""

    CUDAGraph = StandInGraph
    Stream = StandInStream
    device = contextlib.nullcontext

    def __init__(self):
        self.default_generators = [_Generator()]
        self.default_stream = StandInStream()
        self.pools = {}
        self.is_stuck_in_capture = False  # on a GPU, every random op would then raise
        self._handles = itertools.count()
        self._this_thread = threading.local()
        self._sync_debug = None

    def is_available(self):
        return True

    def graph_pool_handle(self):
        return 0, next(self._handles)

    def current_stream(self, device=None):
        return getattr(self._this_thread, "stream", self.default_stream)

    @contextlib.contextmanager
    def stream(self, stream):
        before = self.current_stream()
        self._this_thread.stream = stream
        try:
            yield
        finally:
            self._this_thread.stream = before

    def get_sync_debug_mode(self):
        return "default" if self._sync_debug is None else "error"

    def set_sync_debug_mode(self, mode):
        def on_read(name):
            raise RuntimeError(f"called a synchronizing operation, {name}")

        if self._sync_debug is not None:
            self._sync_debug.close()
        self._sync_debug = contextlib.ExitStack() if mode == "error" else None
        if mode == "error":
            self._sync_debug.enter_context(_reads_refused(on_read))

    def memory_snapshot(self):
        """A pool is as large as its largest graph needs."""
        return [
            {"segment_pool_id": handle, "total_size": max(_size(graph) for graph in pool.graphs)}
            for handle, pool in self.pools.items()
            if pool.graphs
        ]


def _size(graph):
    return sum(storage.nbytes() for storage in graph.blocks.values())


DRIVER = StandInDriver()
