"""A few rows times a large weight, on the CPU."""

import ctypes
import mmap
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from attn_seq2seq.nn import GRUStep, LinearStep, LSTMStep
from machine import child_environment

pytest.importorskip("numba")

from attn_seq2seq_kernels import maker
from attn_seq2seq_kernels.cpu import launch, panels, processor, streams, thin

pytestmark = [pytest.mark.numba, pytest.mark.skipif(not processor.HAS_AVX2, reason="it is used on x86 alone")]
OWN_BACKWARD = thin.thin_backward if processor.HAS_AVX512 else streams.stream_backward


@pytest.fixture
def launched(monkeypatch):
    """The kernels that have run."""
    kernels = set()
    call = launch.Kernel.__call__

    def spy(kernel, *arguments):
        kernels.add(kernel)
        call(kernel, *arguments)

    monkeypatch.setattr(launch.Kernel, "__call__", spy)
    return kernels


@pytest.fixture(params=["tiles", "streams"])
def either_backward(request, launched, monkeypatch):
    """Both kernels run on any processor."""
    monkeypatch.setattr(thin, "HAS_AVX512", request.param == "tiles")
    yield
    assert (thin.thin_backward if request.param == "tiles" else streams.stream_backward) in launched


def whole_numbers(*shape):
    """Their sums are exact in any order."""
    return torch.randint(-8, 9, shape).float()


def before_a_protected_page(tensor):
    """A copy, which ends where readable memory does."""
    if sys.platform != "linux":
        return tensor
    size = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.float32)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.data_ptr() + size), mmap.PAGESIZE, 0) == 0
    return pages[size // 4 - tensor.numel() : size // 4].view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (5, 15), (7, 48), (64, 97), (389, 131), (25, 2063)])
def test_every_edge_of_a_tile(threads, poisoned_buffers, either_backward, monkeypatch, count, outputs, inputs):
    threads(count)
    monkeypatch.setattr(launch, "_WORK_PER_TASK", 1)
    weight = before_a_protected_page(whole_numbers(outputs, inputs))
    bias = before_a_protected_page(whole_numbers(outputs))
    for rows in (*range(1, 18), 31, 64):
        x = before_a_protected_page(whole_numbers(rows, inputs))
        grad = before_a_protected_page(whole_numbers(rows, outputs))
        assert torch.equal(thin.forward(x, weight), x @ weight.T)
        assert torch.equal(thin.forward(x, weight, bias), x @ weight.T + bias)
        assert torch.equal(thin.backward(grad, weight), grad @ weight)


def test_backward_refuses_more_rows_than_it_has_room_for():
    with pytest.raises(ValueError, match="up to 64 rows, got 65"):
        thin.backward(torch.ones(5, 13, 8), torch.ones(8, 8))


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(("outputs", "inputs"), [(72, 16), (73, 18), (96, 256), (389, 526)])
def test_every_edge_of_a_panel(threads, poisoned_buffers, launched, monkeypatch, count, outputs, inputs):
    threads(count)
    monkeypatch.setattr(launch, "_WORK_PER_TASK", 1)
    weight = before_a_protected_page(whole_numbers(outputs, inputs))
    bias = before_a_protected_page(whole_numbers(outputs))
    for rows in (28, 31, 32, 57, 64):
        x = before_a_protected_page(whole_numbers(rows, inputs))
        assert torch.equal(thin.forward(x, weight), x @ weight.T)
        assert torch.equal(thin.forward(x, weight, bias), x @ weight.T + bias)
    assert launched == {panels.panel_forward}


@pytest.mark.parametrize(
    ("rows", "outputs", "inputs", "count"),
    [
        (0, 48, 16, 1),
        (27, 48, 16, 1),
        (32, 15, 16, 1),
        (32, 47, 16, 3),
        (32, 48, 6, 1),
        (32, 48, 17, 1),
        (64, 48, 2050, 1),
    ],
)
def test_sizes_that_panels_do_not_suit(threads, launched, monkeypatch, rows, outputs, inputs, count):
    threads(count)
    monkeypatch.setattr(launch, "_WORK_PER_TASK", 1)
    x, weight = whole_numbers(rows, inputs), whole_numbers(outputs, inputs)
    assert torch.equal(thin.forward(x, weight), x @ weight.T)
    assert launched == {thin.thin_forward}


@pytest.mark.parametrize("rows", [3, 13, 30])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("where", ["rows", "weight"])
@pytest.mark.parametrize("index", [(0, 0), (1, 0), (-1, -1)])
def test_what_is_not_finite_shows_as_in_a_matmul(either_backward, rows, poison, where, index):
    given = {"rows": whole_numbers(rows, 54), "weight": whole_numbers(54, 54)}
    given[where][index] = poison
    x, weight = given.values()
    torch.testing.assert_close(thin.forward(x, weight), (x[:, None] * weight).sum(2), equal_nan=True)
    torch.testing.assert_close(thin.backward(x, weight), (x[..., None] * weight).sum(1), equal_nan=True)


@pytest.mark.skipif(not processor.HAS_AVX512, reason="the other tests run on those tiles")
def test_the_tiles_for_avx2():
    avx2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"}
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "(every_edge or not_finite) and not tiles-"]
    done = subprocess.run(command, env=child_environment() | avx2, cwd=Path(__file__).parent, capture_output=True)
    assert done.returncode == 0 and b"skipped" not in done.stdout, done.stdout.decode()


@pytest.mark.parametrize(
    ("rows", "weight"),
    [
        (torch.empty(8, 1024), torch.empty(1024, 1024).T),
        (torch.empty(8, 1024), torch.empty(1024).expand(1024, 1024)),
        (torch.empty(8, 1024), torch.empty(1, 1024, 1024)),
        (torch.empty(8, 1024), torch.empty(1 << 20)),
        (torch.empty(8, 1024), torch.empty(1024, 1024).bfloat16()),
        (torch.empty(8, 1024).half(), torch.empty(1024, 1024)),
        (torch.empty(8, 1000), torch.empty(1024, 1024)),
        (torch.empty(8, 0), torch.empty(1024, 1024)),
        (torch.empty(()), torch.empty(1024, 1024)),
    ],
)
def test_what_the_kernels_cannot_take(rows, weight):
    assert thin.suits(torch.empty(8, 1024), torch.empty(1024, 1024))
    assert not thin.suits(rows, weight)


@pytest.mark.parametrize(
    ("rows", "sizes", "count", "by_kernel"),
    [
        ((4,), (528, 1004), 1, True),
        ((5, 3), (523, 1007), 3, True),
        ((64,), (1024, 1024), 2, True),
        ((32,), (512, 1024), 1, True),
        ((3,), (131072, 4), 3, True),
        ((), (528, 4004), 3, maker.IS_AMD),
        ((), (1024, 1024), 1, maker.IS_AMD),
        ((), (528, 1004), 1, False),
        ((0,), (528, 1004), 1, False),
        ((65,), (1024, 1024), 1, False),
        ((4,), (512, 512), 1, maker.IS_AMD),
        ((32,), (256, 512), 1, False),
        ((32,), (64, 8192), 1, False),
    ],
)
def test_a_linear_step(threads, poisoned_buffers, launched, rows, sizes, count, by_kernel):
    threads(count)
    linear = torch.nn.Linear(*sizes)
    x = torch.randn(*rows, 2 * sizes[0])[..., ::2].requires_grad_()
    upstream = torch.randn(sizes[1], *rows).movedim(0, -1)

    def outcome(step):
        result = step(x)
        with torch.no_grad():
            inferred = step(x)
        for_x = torch.autograd.grad(result, x, upstream, retain_graph=True)
        return result, inferred, for_x, torch.autograd.grad(result, [*linear.parameters()], upstream)

    torch.testing.assert_close(outcome(LinearStep(linear)), outcome(linear))
    forward = panels.panel_forward if rows in ((32,), (64,)) else thin.thin_forward
    assert launched == ({forward, OWN_BACKWARD} if by_kernel else set())


@pytest.mark.parametrize("kind", ["GRU", "LSTM"])
def test_cells_with_large_weights(poisoned_buffers, launched, kind):
    cell = getattr(torch.nn, f"{kind}Cell")(512, 448)
    x = torch.randn(7, 512, requires_grad=True)

    def outcome(step):
        state = torch.ones(7, 448) if kind == "GRU" else (torch.ones(7, 448),) * 2
        result = step(x, step(x, state))[0 if kind == "LSTM" else ...]
        return result, torch.autograd.grad(result.square().sum(), [x, *cell.parameters()])

    got = outcome((GRUStep if kind == "GRU" else LSTMStep)(cell, backend="numba"))
    torch.testing.assert_close(got, outcome(cell), atol=1e-4, rtol=1e-5)
    assert launched >= {thin.thin_forward, OWN_BACKWARD}
