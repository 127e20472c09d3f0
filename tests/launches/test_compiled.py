"""The kernels, compiled for real GPUs through the real launch path. Nothing here is run."""

import pytest
import torch

import rig
from attn_seq2seq import AttentionMemory, attend
from attn_seq2seq.nn import GRUStep
from attn_seq2seq_kernels import launch
from oracle import one_step, ours, results, tensors

pytestmark = pytest.mark.kernels


def compile_step(target, inputs, dtype, masked=False):
    batch, source, _ = inputs.keys.shape
    keep = torch.ones(batch, source, dtype=torch.bool) if masked else None
    with rig.offline(target) as launches:
        program = one_step(keep, lengths=[source] * batch, keep_mask=keep)
        results(program, ours("triton"), inputs.leaves(dtype, device="cpu"))
    return launches


@pytest.mark.parametrize("target", rig.TARGETS)
def test_every_kernel_compiles(target):
    launches = [
        *compile_step(target, tensors("dot", 1, 300, 512), torch.float16, masked=True),
        *compile_step(target, tensors("coverage", 1, 1, 1, 1, queries=1), torch.float32),
        *compile_step(target, tensors("location", 2, 20, 128, 512, features=32), torch.bfloat16),
        *compile_step(target, tensors("dot", 1, 2, 4096, 4096), torch.float32),  # the most shared memory
    ]
    with rig.offline(target) as gru_launches:
        GRUStep(torch.nn.GRUCell(1, 1), backend="triton")(torch.ones(1, 1), torch.ones(1, 1)).backward()
    assert {found.name for found in launches + gru_launches} == {
        "attention_forward",
        "attention_forward_merge",
        "attention_backward",
        "attention_backward_merge",
        "additive_gradients",
        "gru_forward",
        "gru_backward",
    }


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
@pytest.mark.parametrize(
    ("width", "value_width", "dtype", "bits"),
    [
        (500, None, torch.float16, 64),
        (512, None, torch.bfloat16, 128),
        (512, 512, torch.float32, 128),
        (1024, None, torch.float32, 128),
        (2048, None, torch.float16, 128),
        (2048, 2048, torch.bfloat16, 128),
    ],
    ids=str,
)
def test_dot_has_no_spills_wide_loads_and_no_tf32(target, width, value_width, dtype, bits):
    for found in compile_step(target, tensors("dot", 2, 9, width, value_width), dtype):
        assert found.resources()["stack"] == 0
        assert f"], {bits // 8:#x}" in found.asm["ptx"] and "cp.async" in found.asm["ptx"]  # the tiles, pipelined
        assert found.load_widths()[bits] >= 6
        assert "tf32" not in found.asm["ptx"]


@pytest.mark.parametrize(
    "shape",
    [(32, 160, 128, 512, 32), (8, 400, 1024, 512, 10), (16, 400, 512, 512, 1), (64, 50, 1024, 1024, 0)],
    ids=str,
)
def test_additive_has_no_spills(shape):
    *sizes, features = shape
    launches = compile_step("sm_90", tensors("tanh", *sizes, features=features), torch.bfloat16)
    assert {found.name: found.resources()["stack"] for found in launches} == {found.name: 0 for found in launches}


def test_fp32_features_do_not_use_tf32():
    launches = compile_step("sm_90", tensors("location", 2, 9, 128, features=32), torch.float32)
    assert len(launches) == 3 and not any("tf32" in found.asm["ptx"] for found in launches)


@pytest.mark.parametrize("score", ["dot", "coverage"])
def test_no_kernel_is_compiled_more_than_three_times_as_sizes_vary(score):
    compiled = {}
    for source in range(1, 201):
        for found in compile_step("sm_90", tensors(score, 1 + source % 17, source, 512), torch.float32, masked=True):
            compiled.setdefault(found.name, set()).add(found.kernel.hash)
    assert len(compiled) >= 4 and max(map(len, compiled.values())) <= 3


def test_a_huge_batch_goes_on_the_grid_axis_that_holds_it():
    launches = compile_step("sm_90", tensors("tanh", 70_000, 1, 1), torch.float32)
    assert [found.grid for found in launches] == [(70_000, 1, 1)] * 3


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


def test_a_cached_launch_calls_the_driver_as_triton_does(monkeypatch):
    monkeypatch.setattr(launch, "_plans", {})
    calls = []
    with rig.offline() as launches:
        attend(torch.ones(2, 16), torch.ones(2, 5, 16), backend="triton")
        monkeypatch.setattr(launches[0].kernel, "_run", lambda *arguments: calls.append(arguments))
        launch.forget_plans()
        for _ in range(2):
            attend(torch.ones(2, 16), torch.ones(2, 5, 16), backend="triton")
        monkeypatch.setattr(launch._LAUNCH_HOOKS, "calls", [print])
        attend(torch.ones(2, 16), torch.ones(2, 5, 16), backend="triton")
    first, cached, profiled = calls
    assert cached[:6] == first[:6] and len(cached) == len(first)  # grid, stream, function, metadata
    assert (first[7], cached[7], profiled[7]) == (launch._LAUNCH_HOOKS, None, launch._LAUNCH_HOOKS)


def test_plans_are_not_shared_between_targets():
    for target in ("sm_80", "sm_90"):
        with rig.offline(target) as launches:
            attend(torch.ones(2, 16), torch.ones(2, 5, 16), backend="triton")
        assert f".target {target}" in launches[0].asm["ptx"]
