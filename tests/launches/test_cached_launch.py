"""The cached launch, beside Triton's own. Nothing here is run."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton

import rig
from attn_seq2seq import AttentionMemory, attend
from attn_seq2seq_kernels.gpu import forward, launch

pytestmark = [pytest.mark.kernels, pytest.mark.rig]


def _described(found):
    def describe(argument):
        return (argument.shape, argument.stride(), argument.dtype) if torch.is_tensor(argument) else argument

    return found.kernel.hash, found.grid, [describe(argument) for argument in found.args]


def test_a_cached_launch_is_the_launch_that_triton_would_make():
    keys = torch.randn(2 * 5 * 16 + 1, requires_grad=True)
    aligned, misaligned = keys[:-1].view(2, 5, 16), keys[1:].view(2, 5, 16)
    base = torch.randn(2, 2, 33)
    queries = [base[:, 0, :16].contiguous(), base[:, 0, 1:17], base[:, 0, :32:2], base[:, :, :16], base[:, :1, :16]]
    upstreams = [torch.ones_like, lambda context: torch.ones(1).expand_as(context), lambda c: torch.ones_like(c.mT).mT]

    def record(forget):
        with rig.offline() as launches:
            for memory in [AttentionMemory(given, backend="triton") for given in (aligned, misaligned)]:
                for query in queries:
                    for upstream in upstreams:
                        if forget:
                            launch.forget_plans()
                        context, _ = memory.attend(query)
                        torch.autograd.grad(context, keys, upstream(context), retain_graph=True)
        return [_described(found) for found in launches]

    first_launches = record(forget=True)
    record(forget=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("triton.runtime.jit.JITFunction.run", None)  # so only cached launches can work
        assert record(forget=False) == first_launches
    assert len({kernel for kernel, _, _ in first_launches}) == 4


def step():
    attend(torch.ones(2, 16), torch.ones(2, 5, 16), backend="triton")


@pytest.fixture
def driver_calls(monkeypatch):
    monkeypatch.setattr(launch, "_plans", {})
    calls = []
    with rig.offline() as launches:
        step()
        monkeypatch.setattr(launches[0].kernel, "_run", lambda *arguments: calls.append(arguments))
        launch.forget_plans()
        yield calls


def test_a_cached_launch_calls_the_driver_as_triton_does(driver_calls, monkeypatch):
    hooks = triton.knobs.runtime.launch_enter_hook
    for _ in range(2):
        step()
    monkeypatch.setattr(hooks, "calls", [print])
    step()
    first, cached, profiled = driver_calls
    assert cached[:6] == first[:6] and len(cached) == len(first)  # grid, stream, function, metadata
    assert (first[7], cached[7], profiled[7]) == (hooks, None, hooks)


@pytest.mark.parametrize(("name", "place"), [("launch_enter_hook", 7), ("launch_exit_hook", 8)])
def test_a_profiler_may_replace_a_hook_at_any_time(driver_calls, monkeypatch, name, place):
    step()
    for hook in (print, None, repr):
        monkeypatch.setattr(triton.knobs.runtime, name, hook)
        step()
        assert driver_calls[-1][place] is hook


@pytest.fixture
def nothing_compiled(monkeypatch):
    monkeypatch.setattr(launch, "_plans", {})
    forward.attention_forward.device_caches.clear()


def test_a_plan_keeps_its_kernel_loaded(nothing_compiled):
    with rig.offline() as launches:
        step()
    kernel = launches.pop().kernel
    with rig.offline():
        kernel._run, kernel = lambda *_: None, weakref.ref(kernel)  # the rig's own launcher holds the kernel
        launch.forget_plans()
        step()
    forward.attention_forward.device_caches.clear()
    gc.collect()
    assert kernel() is not None


def test_threads_that_make_the_first_call_at_once_share_one_kernel(nothing_compiled):
    together = threading.Barrier(4)

    def first_call(_):
        together.wait()
        step()

    with rig.offline() as launches, ThreadPoolExecutor(4) as pool:
        list(pool.map(first_call, range(4)))
    assert len(launches) == 4 and len({id(found.kernel) for found in launches}) == 1


def test_plans_are_not_shared_between_targets():
    for target in ("sm_80", "sm_90"):
        with rig.offline(target) as launches:
            attend(torch.ones(2, 16), torch.ones(2, 5, 16), backend="triton")
        assert f".target {target}" in launches[0].asm["ptx"]
