"""Attention for a single step, with no state."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from . import backends, custom_ops
from .checks import Lengths
from .memory import AttentionMemory
from .modes import needs_plain_ops
from .scores import DOT, Score
from .step import Call, gradients, remember


def attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor | None = None,
    *,
    score: Score = DOT,
    scale: float = 1.0,
    lengths: Lengths | None = None,
    keep_mask: Tensor | None = None,
    features: Tensor | None = None,
    batch_first: bool = True,
    need_weights: bool = True,
    backend: str = "auto",
) -> tuple[Tensor, Tensor | None]:
    """(context, weights) for one step. `AttentionMemory` documents the arguments, and is faster in a loop."""
    memory = AttentionMemory(
        keys, values, score=score, scale=scale, lengths=lengths, batch_first=batch_first, backend=backend
    )
    return memory._attend(query, keep_mask, features, need_weights, defer=False)


class FusedAttention(torch.autograd.Function):
    """Dot-score attention, batch first, as an autograd Function. The arguments are those of `attend`.

    >>> context, weights = FusedAttention.apply(query, keys, values, lengths, keep_mask, scale, backend)
    """

    @classmethod
    def apply(
        cls,
        query: Tensor,
        keys: Tensor,
        values: Tensor | None = None,
        lengths: Lengths | None = None,
        keep_mask: Tensor | None = None,
        scale: float = 1.0,
        backend: str = "auto",
    ) -> Any:
        if needs_plain_ops() or torch.compiler.is_compiling():  # the compiler gets here only after a graph break
            return attend(query, keys, values, scale=scale, lengths=lengths, keep_mask=keep_mask, backend=backend)
        return super().apply(query, keys, values, lengths, keep_mask, scale, backend)

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        keys: Tensor,
        values: Tensor | None = None,
        lengths: Lengths | None = None,
        keep_mask: Tensor | None = None,
        scale: float = 1.0,
        backend: str = "auto",
    ) -> tuple[Tensor, Tensor | None]:
        compiling = torch.compiler.is_compiling()
        memory = AttentionMemory(keys, values, scale=scale, lengths=lengths, backend=backend)
        # Casts of the keys are recorded, so that higher derivatives find their way back through them.
        with contextlib.nullcontext() if compiling else torch.enable_grad():
            prepared, step, options = memory._resolve(query, keep_mask, None, True, False, compiling)
        name = prepared.backend if query.numel() else "eager"
        chosen = custom_ops.TRACEABLE[name] if compiling else backends.load(name)
        context, weights, saved = chosen.forward(step, options, True)
        remember(ctx, Call(chosen, options), step, saved)
        # Where each input's gradient goes. Compiled by torch 2.11, a tensor passed twice gets only the last one.
        ctx.positions = (2 if query is values else 1 if query is keys else 0, 2 if keys is values else 1, 2)
        ctx.has_values = step.values is not None
        return context, weights

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> tuple[Tensor | None, ...]:
        needs = (*ctx.needs_input_grad[:2], ctx.has_values and ctx.needs_input_grad[2], False, False, False, False)
        results: list[Tensor | None] = [None] * 7
        for position, grad in zip(ctx.positions, gradients(ctx, upstream[0], upstream[1], needs)[:3], strict=True):
            if grad is not None:
                results[position] = grad if results[position] is None else results[position] + grad
        return tuple(results)
