"""Attend for a single step, with no state."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from attn_seq2seq_kernels.interface import Step

from .. import gate
from .arguments import Lengths, keys_and_values
from .autograd import Gradients, remember, whole_gradients
from .compiled import OperatorBackend
from .factors import SharedGradients, StepPlan
from .memory import AttentionMemory
from .scores import DOT, Score
from .source import load_backend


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
    """Return (context, weights) for one step. `AttentionMemory` documents the arguments, and is faster in a loop."""
    memory = AttentionMemory(
        keys, values, score=score, scale=scale, lengths=lengths, batch_first=batch_first, backend=backend
    )
    return memory._run_once(Step(query, features, keep_mask), "attend" if need_weights else "context")  # type: ignore[no-any-return]


class FusedAttention(torch.autograd.Function):
    """This autograd Function runs dot-score attention, batch first. The arguments are those of `attend`.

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
        keys_and_values(keys, values, batch_first=True)  # no heads
        tensors = [given for given in (query, keys, values, lengths, keep_mask) if isinstance(given, Tensor)]
        if gate.is_traced() or not all(map(gate.is_ordinary, tensors)):  # a compiler gets here after a graph break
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
            prepared = memory._loop_cache.get_once(memory._prepare)
            step = Step(query, keep_mask=keep_mask)
            options = prepared.check(step, "attend", None)
            name = prepared.choose(query)
            source, _ = prepared.for_backend(name)
        options = options._replace(save=True)
        plan = StepPlan(OperatorBackend if compiling and name != "eager" else load_backend, name, options)
        context, weights, saved = plan.load(source).forward(step)
        remember(ctx, plan, source, step, saved)
        # Where each input's gradient goes. Compiled by torch 2.11, a tensor passed twice gets only the last one.
        ctx.positions = (2 if query is values else 1 if query is keys else 0, 2 if keys is values else 1, 2)
        ctx.has_values = source.values is not None
        return context, weights

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> tuple[Tensor | None, ...]:
        need_query, need_keys, need_values, *others = ctx.needs_input_grad
        needs = Gradients(need_query, False, SharedGradients(need_keys, need_values and ctx.has_values))
        found = whole_gradients(ctx, upstream, needs)
        results: list[Tensor | None] = [None] * (3 + len(others))
        for position, grad in zip(ctx.positions, (found.query, found.shared.keys, found.shared.values), strict=True):
            if grad is not None:
                results[position] = grad if results[position] is None else results[position] + grad
        return tuple(results)
