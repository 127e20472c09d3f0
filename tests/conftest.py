"""One suite for every machine: the kernels run on a GPU if there is one, and in Triton's interpreter if not."""

import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from attn_seq2seq.ops import backends, eager, eager_rows, memory
from attn_seq2seq_kernels.gpu import tiles
from machine import HAS_GPU, HAS_TRITON, running_kernels

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")
os.environ.pop(backends.ENVIRONMENT_VARIABLE, None)
torch.set_num_threads(1)
torch.backends.cudnn.allow_tf32 = False  # not the per-operator settings, after which torch.export raises

collect_ignore_glob = [] if HAS_TRITON else ["launches/*"]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")
    if item.get_closest_marker("kernels") and not HAS_TRITON:
        pytest.skip("needs Triton")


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
def short_rows_count_as_long(monkeypatch):
    """Splitting and the CPU's source-by-source path, at sizes that the interpreter gets through quickly."""
    monkeypatch.setattr(eager_rows, "_MIN_SOURCE_ELEMENTS", 0)
    monkeypatch.setattr(tiles, "_SPLIT_ROWS_OVER_BYTES", 8192)
    monkeypatch.setattr(tiles, "_MIN_BYTES_PER_SPLIT", 4096)
    if HAS_TRITON:
        monkeypatch.setattr("attn_seq2seq_kernels.gpu.launch._plans", {})


def _backend(name, monkeypatch):
    if name != "plain":  # "plain" is the eager backend's route for tiny inputs
        monkeypatch.setattr(memory, "_TINY_ELEMENTS", 0)
    if name == "eager as on a GPU":
        monkeypatch.setattr(eager, "may_look", lambda keys: False)
    if name == "triton":
        with running_kernels():
            yield name
    else:
        yield "eager"


_TRITON = pytest.param("triton", marks=pytest.mark.kernels)


@pytest.fixture(params=["eager", _TRITON])
def backend(request, monkeypatch, poisoned_buffers):
    yield from _backend(request.param, monkeypatch)


@pytest.fixture(params=["plain", "eager", "eager as on a GPU", _TRITON])
def any_route(request, monkeypatch, poisoned_buffers):
    yield from _backend(request.param, monkeypatch)
