"""Deferring the gradient of what every step of a loop shares.

A step's share of that gradient is a product of thin factors. Instead of multiplying them out at every step,
the step takes *slots* as inputs and returns its factors as their gradients. The one autograd node that made the
slots receives the factors of many steps, and multiplies once.

The factors travel through autograd, not through a log, so `retain_graph` and `autograd.grad` stay right.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .modes import without_autocast

STEPS_PER_NODE = 32

# (for each kind of factor, those of the steps that were used; which gradients are needed) -> the gradients
Finish = Callable[[list[list[Tensor]], Sequence[bool]], Sequence[Tensor | None]]


class Slots:
    """Hands each step one zero-stride placeholder per factor. Use it only while gradients are on."""

    def __init__(
        self, shared: Sequence[Tensor | None], shapes: Sequence[tuple[int, ...]], dtype: torch.dtype, finish: Finish
    ) -> None:
        self._shared, self._shapes, self._dtype, self._finish = shared, shapes, dtype, finish
        self._free: list[tuple[Tensor, ...]] = []

    def take(self) -> tuple[Tensor, ...]:
        if not self._free:
            flat = CollectFactors.apply(self._finish, self._shapes, self._dtype, *self._shared)
            self._free = [flat[step::STEPS_PER_NODE] for step in range(STEPS_PER_NODE)]
        return self._free.pop()


class CollectFactors(torch.autograd.Function):
    # It saves no tensors: a checkpointed step would not save them again, and a second backward pass would fail.

    @staticmethod
    def forward(
        ctx: Any, finish: Finish, shapes: Sequence[tuple[int, ...]], dtype: torch.dtype, *shared: Any
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.finish = finish
        element = shared[0].new_empty((), dtype=dtype)
        return tuple(slot for shape in shapes for slot in element.expand(STEPS_PER_NODE, *shape).unbind())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        factors = [
            [grad for grad in grads[start : start + STEPS_PER_NODE] if grad is not None]
            for start in range(0, len(grads), STEPS_PER_NODE)
        ]
        if not factors[0]:
            return (None,) * len(ctx.needs_input_grad)
        with without_autocast(factors[0][0].device.type):
            return None, None, None, *ctx.finish(factors, ctx.needs_input_grad[3:])


def join(factors: list[Tensor], dim: int) -> Tensor:
    return factors[0] if len(factors) == 1 else torch.cat(factors, dim)


def outer_sum(left: Tensor, right: Tensor) -> Tensor:
    """Sum over rows of left[row] (x) right[row], for (..., rows, M) and (..., rows, N)."""
    # A matmul with inner size 1 is slow on a CPU, and on CUDA goes through Triton, which may be what is missing.
    return left.mT * right if left.shape[-2] == 1 else left.mT @ right
