"""Which backend runs, and what happens when the kernels cannot."""

import subprocess
import sys
import warnings

import pytest
import torch

from attn_seq2seq import AttentionMemory, attend
from attn_seq2seq.nn import GRUStep
from attn_seq2seq.ops import backends
from attn_seq2seq.ops.attention import eager
from machine import DEVICE, Ops, child_environment, running_kernels
from oracle import SCORES, assert_as_reference, one_step, tensors, through_halves


@pytest.fixture
def as_if_on_a_gpu(monkeypatch):
    monkeypatch.setattr(backends, "_is_gpu", lambda device: True)
    monkeypatch.setattr(backends, "_obstacles", {})
    monkeypatch.setattr(backends, "_capability", lambda device: (9, 0))  # Triton's driver would keep a fake of torch's
    backends._kernels.cache_clear()
    with running_kernels():
        yield
    backends._kernels.cache_clear()


def ran_eager(query, keys, **options):
    with Ops() as ops:
        attend(query.to(DEVICE), keys.to(DEVICE), **options)
    return "bmm" in ops.names


@pytest.fixture
def without_numba(monkeypatch):
    monkeypatch.setitem(sys.modules, "attn_seq2seq_kernels.cpu.attention", None)
    for cached in (backends._kernels, backends._imports):
        cached.cache_clear()
    yield
    backends._imports.cache_clear()


def test_a_cpu_runs_eager_without_a_word(without_numba):
    with warnings.catch_warnings(), Ops() as ops:
        warnings.simplefilter("error")
        attend(torch.ones(2, 8), torch.ones(2, 5, 8))
    assert "bmm" in ops.names


def test_numba_says_what_to_do_where_it_cannot_run(without_numba):
    with pytest.raises(RuntimeError, match=r"need Numba.*pip install '.\[cpu\]'"):
        attend(torch.ones(2, 8), torch.ones(2, 5, 8), backend="numba")
    for where, got in ((DEVICE if DEVICE.type == "cuda" else "meta", "on (cuda|meta)"), (torch.float64, "float64")):
        with pytest.raises(ValueError, match=f"backend='numba' takes .* on the CPU, got .*{got}.*use 'auto'"):
            attend(torch.ones(2, 8).to(where), torch.ones(2, 5, 8).to(where), backend="numba")


def test_importing_and_running_eager_loads_neither_triton_nor_the_extras():
    code = (
        "import sys, torch, attn_seq2seq; "
        "attn_seq2seq.attend(torch.ones(1, 2), torch.ones(1, 3, 2), backend='eager'); "
        "print(*{'triton', 'numba', 'sacrebleu', 'safetensors', 'matplotlib'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], env=child_environment(), text=True).strip() == ""


@pytest.mark.kernels
def test_auto_uses_the_kernels_within_their_limits(as_if_on_a_gpu):
    assert not ran_eager(torch.ones(2, 8), torch.ones(2, 5, 8))
    assert ran_eager(torch.ones(2, 8).double(), torch.ones(2, 5, 8).double())
    assert ran_eager(torch.ones(1, 4097), torch.ones(1, 2, 4097))
    assert ran_eager(torch.ones(1, 17, 8), torch.ones(1, 5, 8))  # many queries are a matmul's job


@pytest.mark.kernels
def test_many_queries_neither_copy_the_keys_at_each_step_nor_lose_the_deferred_gradient(as_if_on_a_gpu, monkeypatch):
    monkeypatch.setattr(eager, "may_read_values", lambda keys: False)
    inputs, writes = tensors("dot", 2, 2000, 800, queries=32).leaves(), []
    for steps in (2, 20):
        with Ops() as ops:
            memory = AttentionMemory(inputs.keys, lengths=[2000, 7])
            torch.autograd.grad(sum(memory.attend(inputs.query)[0].sum() for _ in range(steps)), inputs.keys)
        writes.append([*sorted(set(ops.writing(inputs.keys.numel())) - {"cat"}), ops.sizes.count(inputs.keys.numel())])
    assert writes[0] == writes[1] == ["bmm", "clone", "masked_fill_", 3]


@pytest.mark.parametrize(("width", "dtype"), [(4097, torch.float32), (8, torch.float64)])
def test_triton_refuses_what_is_past_its_limits(width, dtype):
    with pytest.raises(ValueError, match=f"widths up to 4096.*got {dtype}, width {width}"):
        attend(torch.ones(1, width, dtype=dtype), torch.ones(1, 2, width, dtype=dtype), backend="triton")


@pytest.mark.kernels
def test_the_environment_overrides_only_auto(monkeypatch):
    query, keys = torch.ones(2, 8), torch.ones(2, 5, 8)
    monkeypatch.setenv("ATTN_SEQ2SEQ_BACKEND", "triton")
    with running_kernels():
        assert not ran_eager(query, keys)
        assert ran_eager(query, keys, backend="eager")
    monkeypatch.setenv("ATTN_SEQ2SEQ_BACKEND", "fast")
    with pytest.raises(ValueError, match="ATTN_SEQ2SEQ_BACKEND must be"):
        attend(query, keys)


@pytest.mark.kernels
def test_triton_says_why_it_cannot_run_cpu_tensors():
    with pytest.raises(RuntimeError, match=r"could not run attention_forward on cpu tensors.*need a GPU"):
        attend(torch.ones(2, 8), torch.ones(2, 5, 8), backend="triton")


@pytest.mark.kernels
def test_tritons_own_interpreter_switch():
    code = (
        "import torch; from attn_seq2seq.nn import GRUStep; cell, x = torch.nn.GRUCell(4, 4), torch.randn(2, 4); "
        "print(float((GRUStep(cell, backend='triton')(x, x) - cell(x, x)).detach().abs().max()))"
    )
    environment = child_environment() | {"TRITON_INTERPRET": "1"}
    assert float(subprocess.check_output([sys.executable, "-c", code], env=environment)) < 1e-5


def _falls_back_with_one_warning(score, cause):
    program = one_step(lengths=[5, 2])

    def poisoned(make, t):
        t.keys.detach()[1, 2:] = torch.nan
        return program(make, t)

    with pytest.warns(RuntimeWarning, match=cause) as caught:
        for _ in range(2):
            assert_as_reference(program, tensors(score), "auto", torch.float16, ours_program=poisoned)
    assert sum("running eager" in str(warning.message) for warning in caught) == 1


@pytest.mark.kernels
def test_an_old_gpu(as_if_on_a_gpu, monkeypatch):
    monkeypatch.setattr(backends, "_capability", lambda device: (7, 5))
    _falls_back_with_one_warning("dot", "compute capability is 7.5")


@pytest.mark.kernels
def test_no_triton(as_if_on_a_gpu, monkeypatch):
    monkeypatch.setitem(sys.modules, "attn_seq2seq_kernels.gpu.attention", None)
    _falls_back_with_one_warning("dot", "need Triton")
    with pytest.raises(RuntimeError, match="need Triton"):
        attend(torch.ones(2, 8), torch.ones(2, 5, 8), backend="triton")


def _break(monkeypatch, name):
    from triton.runtime.jit import JITFunction

    from attn_seq2seq_kernels.gpu import launch

    run = JITFunction.run

    def failing(kernel, *arguments, **options):
        if kernel.__name__ == name:
            raise RuntimeError("Failed to find C compiler")
        return run(kernel, *arguments, **options)

    monkeypatch.setattr(JITFunction, "run", failing)
    launch.forget_plans()


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("score", "kernel"),
    [(score, kernel) for score in SCORES for kernel in ("attention_forward", "attention_backward")]
    + [("location", "additive_gradients")],
)
def test_a_kernel_that_fails_to_compile(as_if_on_a_gpu, score, kernel):
    with pytest.MonkeyPatch.context() as patch:
        _break(patch, kernel)
        _falls_back_with_one_warning(score, "Failed to find C compiler")
        with pytest.raises(RuntimeError, match=f"{kernel}.*Failed to find C compiler"):
            assert_as_reference(one_step(), tensors(score), "triton")


@pytest.mark.kernels
@pytest.mark.parametrize("kernel", ["attention_forward", "attention_backward", "additive_gradients"])
def test_halves_with_heads_fall_back_too(as_if_on_a_gpu, kernel):
    with pytest.MonkeyPatch.context() as patch, pytest.warns(RuntimeWarning, match="C compiler"):
        _break(patch, kernel)
        assert_as_reference(through_halves(lengths=[5, 2]), tensors("location", heads=2), "auto", torch.float16)


@pytest.mark.kernels
@pytest.mark.parametrize("kernel", ["gru_forward", "gru_backward"])
def test_a_gru_kernel_that_fails_to_compile(as_if_on_a_gpu, kernel):
    cell, state = torch.nn.GRUCell(4, 4).to(DEVICE), torch.randn(2, 4, device=DEVICE)
    with pytest.MonkeyPatch.context() as patch, pytest.warns(RuntimeWarning, match="C compiler"):
        _break(patch, kernel)
        got = torch.autograd.grad(GRUStep(cell)(state, state).sum(), list(cell.parameters()))
    torch.testing.assert_close(got, torch.autograd.grad(cell(state, state).sum(), list(cell.parameters())))


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (AssertionError("libcuda.so cannot found!"), "libcuda.so cannot found"),
        (subprocess.CalledProcessError(1, ["gcc", "cuda_utils.c"]), "gcc"),
        (FileNotFoundError(2, "No such file", "/sbin/ldconfig"), "ldconfig"),
    ],
    ids=["no libcuda", "no Python.h", "no ldconfig"],
)
def test_a_driver_that_cannot_start(monkeypatch, fault, cause):
    from triton.runtime import driver

    def start(_):
        raise fault

    monkeypatch.setattr(type(driver), "active", property(start))
    monkeypatch.setattr(backends, "_is_gpu", lambda device: True)
    monkeypatch.setattr(backends, "_obstacles", {})
    monkeypatch.setattr(backends, "_capability", lambda device: (9, 0))
    _falls_back_with_one_warning("dot", cause)
    with pytest.raises(RuntimeError, match=f"Triton could not run .*{cause}"):
        assert_as_reference(one_step(), tensors(), "triton")
