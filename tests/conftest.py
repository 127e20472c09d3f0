"""One suite for every machine: the kernels run on a GPU if there is one, and in Triton's interpreter if not."""

import gc
import os
import signal

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from attn_seq2seq.ops import backends
from attn_seq2seq.ops.attention import eager, eager_additive, memory, prepared
from attn_seq2seq_kernels.gpu import tiles
from contracts import watch_cpu_kernels
from machine import HAS_GPU, HAS_NUMBA, HAS_TRITON, running_kernels

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")
# Hypothesis also draws the constants of whichever modules are imported, so its examples would follow the tests' order.
providers.is_local_module_file = lambda path: False
os.environ.pop(backends.ENVIRONMENT_VARIABLE, None)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it, and so would its children
torch.set_num_threads(1)
torch.backends.cudnn.allow_tf32 = False  # not the per-operator settings, after which torch.export raises

collect_ignore_glob = [] if HAS_TRITON else ["launches/*", "replay"]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "accelerate":
            item.add_marker("accelerate")


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all of torch


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton's bindings report leaks at exit


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")
    if item.get_closest_marker("kernels") and not HAS_TRITON:
        pytest.skip("needs Triton")
    if item.get_closest_marker("numba") and not HAS_NUMBA:
        pytest.skip("needs Numba")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def poisoned_buffers():
    """`torch.empty` gives NaN, so an element that nothing wrote cannot pass."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def kernel_inputs_are_sound(monkeypatch):
    """Fails a test that gives a CPU kernel what it would overrun. The interpreter does that for Triton's."""
    faults = watch_cpu_kernels(monkeypatch) if HAS_NUMBA else []
    yield
    torch.ones((), requires_grad=True).neg().backward()  # the engine keeps a failed pass's tasks until the next
    assert not faults


@pytest.fixture
def native_rnns(monkeypatch):
    """oneDNN's LSTM is wrong once `.data` is replaced, and neither it nor cuDNN's takes all that torch's own does."""
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)


@pytest.fixture
def short_rows_count_as_long(monkeypatch):
    """Splitting, at sizes that the interpreter gets through quickly."""
    monkeypatch.setattr(tiles, "_SPLIT_ROWS_OVER_BYTES", 8192)
    monkeypatch.setattr(tiles, "_MIN_BYTES_PER_SPLIT", 4096)
    if HAS_TRITON:
        monkeypatch.setattr("attn_seq2seq_kernels.gpu.launch._plans", {})


def _backend(name, monkeypatch):
    if name == "reference":  # the route under export and torch.func
        monkeypatch.setattr(memory, "is_traced", lambda: True)
        monkeypatch.setattr(prepared, "needs_plain_ops", lambda: True)
    if name == "eager as on a GPU":
        monkeypatch.setattr(eager, "may_read_values", lambda keys: False)
        monkeypatch.setattr(eager_additive, "can_read", lambda tensor: False)
    if name == "triton":
        with running_kernels():
            yield name
    else:
        yield "numba" if name == "numba" else "eager"


_TRITON = pytest.param("triton", marks=pytest.mark.kernels)
_NUMBA = pytest.param("numba", marks=[pytest.mark.numba, pytest.mark.skipif(HAS_GPU, reason="the inputs are on a GPU")])


@pytest.fixture(params=["eager", _NUMBA, _TRITON])
def backend(request, monkeypatch, poisoned_buffers):
    yield from _backend(request.param, monkeypatch)


@pytest.fixture(params=["reference", "eager", "eager as on a GPU", _NUMBA, _TRITON])
def any_route(request, monkeypatch, poisoned_buffers):
    yield from _backend(request.param, monkeypatch)
