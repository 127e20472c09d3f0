"""The kernels' PTX, executed on the emulator. Unlike the interpreter, it sees what the compiler emits."""

import copy

import pytest
import torch
from torch import nn

import rig
from attn_seq2seq.nn import GRUStep, LSTMStep
from attn_seq2seq_kernels.gpu import launch
from oracle import DTYPES, SCORES, assert_as_reference, error, one_step, ours, results, tensors, through_halves

pytestmark = [pytest.mark.kernels, pytest.mark.rig]
every_target = pytest.mark.parametrize("target", ["sm_80", "sm_90"])
STEP_KERNELS = {"attention_forward", "attention_backward"}


def first_and_cached(target, check):
    """Check through Triton's own launch and then through ours. Gives the kernels' names."""
    launch.forget_plans()
    with rig.emulate(target) as launches, pytest.MonkeyPatch.context() as patch:
        check()
        first = len(launches)
        patch.setattr("triton.runtime.jit.JITFunction.run", None)
        check()
    assert len(launches) == 2 * first
    return {found.name for found in launches}


def emulated(target, program, inputs, dtype):
    return first_and_cached(target, lambda: assert_as_reference(program, inputs, "triton", dtype, device="cpu"))


@every_target
@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize(
    ("dtype", "width", "value_width"), [(torch.float32, 37, None), (torch.bfloat16, 256, 128)], ids=["fp32", "bf16"]
)
def test_every_score(poisoned_buffers, target, score, dtype, width, value_width):
    def program(make, t):
        memory = t.memory(make, lengths=[70, 9], keep_mask=keep[0], scale=0.75)
        return memory.attend(t.query, features=t.features, keep_mask=keep[1])

    keep = torch.rand(2, 2, 70) < 0.9
    names = emulated(target, program, tensors(score, 2, 70, width, value_width), dtype)
    assert names == STEP_KERNELS | (set() if score == "dot" else {"additive_gradients"})


@every_target
@pytest.mark.parametrize(("score", "features"), [("dot", None), ("location", 32)])
def test_split_rows(poisoned_buffers, short_rows_count_as_long, target, score, features):
    inputs = tensors(score, 1, 100, 128, features=features)
    names = emulated(target, one_step(lengths=[90]), inputs, torch.float16)
    assert names >= STEP_KERNELS | {f"{name}_merge" for name in STEP_KERNELS}


@pytest.mark.parametrize(("width", "features"), [(128, 64), (512, 10), (512, 64)])
def test_features_on_hoppers_tensor_cores(poisoned_buffers, width, features):
    """From 64 rows Triton uses asynchronous matmuls, and has let a load overwrite an operand of one."""
    inputs = tensors("location", 1, 100, width, 64, features=features)
    assert "additive_gradients" in emulated("sm_90", one_step(), inputs, torch.bfloat16)


@every_target
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("name", "kind", "stepper"), [("gru", nn.GRUCell, GRUStep), ("lstm", nn.LSTMCell, LSTMStep)])
def test_the_gates(poisoned_buffers, target, dtype, name, kind, stepper):
    cell, state = kind(300, 300).to(dtype), torch.randn(2, 300).to(dtype)

    def step(precision, wrap=lambda own: own):
        own, hidden = copy.deepcopy(cell).to(precision), state.to(precision).requires_grad_()
        new = [wrap(own)(hidden, hidden)] if name == "gru" else wrap(own)(hidden, (hidden, hidden))
        return *new, *torch.autograd.grad(new, [hidden, *own.parameters()], [hidden.detach()] * len(new))

    def check():
        fused = step(dtype, lambda own: stepper(own, backend="triton"))
        for exact, eager, got in zip(step(torch.float64), step(dtype), fused, strict=True):
            assert error(got, exact) <= 2 * error(eager, exact) + 1e-5

    assert first_and_cached(target, check) == {f"{name}_forward", f"{name}_backward"}


@pytest.mark.parametrize(("score", "value_width"), [("dot", None), ("tanh", 512)])
def test_an_iteration_has_three_barriers_at_most(score, value_width):
    """One for the tiles to arrive, and two to sum a score across warps."""

    def barriers(source):
        with rig.emulate("sm_90") as launches:
            inputs = tensors(score, 1, source, 512, value_width).leaves(torch.bfloat16, needs=["query"], device="cpu")
            results(one_step(), ours("triton"), inputs)
        return [found.counts.barriers for found in launches], launches[0].args[-1].block_s.value

    (few, block), (many, _) = barriers(32), barriers(64)
    forward, backward = [(more - fewer) * block / 32 for more, fewer in zip(many, few, strict=True)]
    assert 0 < forward <= 3 and 0 < backward <= 3


def test_a_tile_of_positions_shares_one_load_of_the_feature_weight():
    def loaded(width):
        with rig.emulate("sm_90") as launches:
            inputs = tensors("location", 1, 64, width, 64, features=32)
            results(one_step(), ours("triton"), inputs.leaves(torch.bfloat16, needs=["query"], device="cpu"))
        return [found.counts.traffic["load", "feature_weight"].bytes / (width * 32 * 2) for found in launches]

    assert loaded(128) == [1, 1] and loaded(512) == [2, 2]


@every_target
@pytest.mark.parametrize(
    ("score", "dtype", "width"),
    [("dot", torch.float32, 37), ("coverage", torch.float16, 64), ("location", torch.bfloat16, 256)],
    ids=str,
)
def test_heads_and_the_halves(poisoned_buffers, short_rows_count_as_long, target, score, dtype, width):
    options = {"lengths": [70], "keep_mask": torch.rand(1, 80) < 0.9, "scale": 0.5}

    def program(make, t):
        return *through_halves(**options)(make, t), *one_step(**options)(make, t)

    assert emulated(target, program, tensors(score, 1, 80, width, 32, heads=2), dtype) >= STEP_KERNELS
