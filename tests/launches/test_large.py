"""Sizes past 16- and 32-bit limits, and lengths that only a kernel sees."""

import numpy as np
import pytest
import torch

import rig
from attn_seq2seq import attend
from machine import DEVICE, HAS_GPU, running_kernels
from oracle import assert_as_reference, one_step, tensors

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize("score", ["dot", "coverage"])
def test_a_batch_of_70000(score):
    assert_as_reference(
        one_step(), tensors(score, 70_000, 2, 4), "triton" if HAS_GPU else "eager", needs=["query", "keys"]
    )


@pytest.mark.parametrize("score", ["dot", "tanh"])
@pytest.mark.parametrize("far_axis", [0, 1, 2])
def test_offsets_past_two_to_the_31(score, far_axis):
    strides = [9, 3, 1]
    strides[far_axis] = 2**30 + 32
    program = one_step()

    def spread(make, t):
        far = torch.empty(2**31 + 128, dtype=torch.float16, device=DEVICE).as_strided((3, 3, 3), strides)

        class Spread(torch.autograd.Function):  # the 4 GB are never touched, not even by a gradient
            forward = staticmethod(lambda ctx, keys: far.copy_(keys).detach())
            backward = staticmethod(lambda ctx, grad: grad)

        return program(make, type(t)(**vars(t) | {"keys": Spread.apply(t.keys)}))

    with np.errstate(all="ignore"), running_kernels() if HAS_GPU else rig.interpret():
        assert_as_reference(program, tensors(score, 3, 3, 3), "triton", torch.float16, ours_program=spread)


def test_lengths_that_cannot_be_checked_are_clamped(monkeypatch):
    monkeypatch.setattr("attn_seq2seq.ops.attention.arguments.can_read", lambda tensor: False)
    inputs = tensors().leaves()
    with running_kernels():
        got = attend(inputs.query, inputs.keys, lengths=torch.tensor([2**40, -3], device=DEVICE), backend="triton")
    torch.testing.assert_close(got, attend(inputs.query, inputs.keys, lengths=[5, 0], backend="eager"))
