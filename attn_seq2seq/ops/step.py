"""One attention step as an autograd node."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_seq2seq_kernels.interface import Options, Step

from . import plain
from .backends import Backend
from .modes import backward_needs_plain_ops, direct_apply, sum_dtype, without_autocast
from .shared_gradients import SharedGradients, widths_of


class Call(NamedTuple):
    """What a step's backward needs, apart from tensors."""

    backend: Backend
    options: Options
    bias_shape: tuple[int, ...] | None = None
    slot_shape: tuple[int, ...] | None = None  # None: nothing is deferred
    rows: slice | None = None  # the sources of the slot that this step covers; None for all


def remember(ctx: Any, call: Call, step: Step, saved: Tensor | None) -> None:
    ctx.set_materialize_grads(False)
    ctx.call = call
    ctx.save_for_backward(*step, saved)


def gradients(
    ctx: Any, grad_context: Tensor | None, grad_weights: Tensor | None, needs: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    """Gradients of (query, keys, values, vector, feature_weight, features, bias, slot); `needs` follows that order."""
    either = grad_weights if grad_context is None else grad_context
    if either is None:
        return (None,) * 8
    *tensors, saved = ctx.saved_tensors
    step, upstream = Step(*tensors), (grad_context, grad_weights)
    backend, options, bias_shape, slot_shape, rows = ctx.call
    query = step.query
    if backward_needs_plain_ops(either):
        found = plain.gradients(lambda *some: plain.attention(Step._make(some + step[6:]), options), step[:6], upstream)
        return *found, query.new_zeros(bias_shape) if needs[6] else None, None

    shape = slot_shape or (query.shape[0], query.shape[1] if query.dim() == 3 else 1, sum(widths_of(step)))
    dtype = sum_dtype(step.keys.dtype)
    factors = query.new_empty(size=shape, dtype=dtype) if rows is None else query.new_zeros(size=shape, dtype=dtype)
    own_factors = factors if rows is None else factors[rows]
    grad_query, grad_features = backend.backward(step, options, saved, upstream, own_factors, needs[5])
    if slot_shape:
        return grad_query, None, None, None, None, grad_features, None, factors
    with without_autocast(query.device.type):
        finish = SharedGradients(backend, step, options.score, bias_shape)
        *shared, grad_bias = finish([[factors]], (*needs[1:5], needs[6]))
    return grad_query, *shared, grad_features, grad_bias, None


class AttentionStep(torch.autograd.Function):
    """With a slot, the shared tensors are inputs only so that higher derivatives can reach them."""

    @staticmethod
    def forward(ctx: Any, step: Step, call: Call, *_slot_then_tensors: Any) -> tuple[Tensor, Tensor | None]:
        context, weights, saved = call.backend.forward(step, call.options, True)
        remember(ctx, call, step, saved)
        return context, weights

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> tuple[Tensor | None, ...]:
        found = gradients(ctx, upstream[0], upstream[1], ctx.needs_input_grad[3:] + _OMITTED)
        return None, None, found[7], *found[:7]


_OMITTED = (False,) * 4
_apply = direct_apply(AttentionStep)


def apply_step(step: Step, call: Call, slot: Tensor | None, bias: Tensor | None) -> Any:
    if step.vector is None:  # every input costs host time, even None
        return _apply(step, call, slot, *step[:3])
    return _apply(step, call, slot, *step[:6], bias)
