"""The kernels, compiled for real GPUs through the real launch path. Nothing here is run."""

import pytest
import torch

import rig
from attn_seq2seq.nn import GRUStep, LSTMStep
from oracle import one_step, ours, results, tensors, through_halves

pytestmark = [pytest.mark.kernels, pytest.mark.rig]


def compile_step(target, inputs, dtype, masked=False, step=one_step):
    batch, source = len(inputs.keys), inputs.keys.shape[-2]
    keep = torch.ones(batch, source, dtype=torch.bool) if masked else None
    with rig.offline(target) as launches:
        program = step(keep, lengths=[source] * batch, keep_mask=keep)
        results(program, ours("triton"), inputs.leaves(dtype, device="cpu"))
    return launches


@pytest.mark.parametrize("target", rig.TARGETS)
def test_every_kernel_compiles(target):
    launches = [
        *compile_step(target, tensors("dot", 1, 300, 512), torch.float16, masked=True),
        *compile_step(target, tensors("coverage", 1, 1, 1, 1, queries=1), torch.float32),
        *compile_step(target, tensors("location", 2, 20, 128, 512, features=32), torch.bfloat16),
        *compile_step(target, tensors("dot", 1, 2, 4096, 4096), torch.float32),  # the most shared memory
        *compile_step(target, tensors("location", 1, 1, 1, heads=1), torch.float16, step=through_halves),
    ]
    with rig.offline(target) as gru_launches:
        GRUStep(torch.nn.GRUCell(1, 1), backend="triton")(torch.ones(1, 1), torch.ones(1, 1)).backward()
        LSTMStep(torch.nn.LSTMCell(1, 1), backend="triton")(torch.ones(1, 1), (torch.ones(1, 1),) * 2)[0].backward()
    assert {found.name for found in launches + gru_launches} == {
        "attention_forward",
        "attention_forward_merge",
        "attention_backward",
        "attention_backward_merge",
        "additive_gradients",
        "gru_forward",
        "gru_backward",
        "lstm_forward",
        "lstm_backward",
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


@pytest.mark.parametrize(
    ("target", "score", "features"), [("sm_80", "dot", None), ("sm_90", "tanh", 0), ("sm_90", "tanh", 32)]
)
def test_halves_heads_and_the_lstm_have_no_spills(target, score, features):
    launches = compile_step(
        target, tensors(score, 2, 50, 512, 512, features=features), torch.bfloat16, step=through_halves
    )
    launches += compile_step(target, tensors(score, 2, 50, 64, 64, features=features, heads=8), torch.bfloat16)
    with rig.offline(target) as cell_launches:
        state = torch.ones(2, 1024).bfloat16()
        LSTMStep(torch.nn.LSTMCell(1024, 1024).bfloat16(), backend="triton")(state, (state, state))[0].sum().backward()
    assert [found.name for found in launches + cell_launches if found.resources()["stack"]] == []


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
