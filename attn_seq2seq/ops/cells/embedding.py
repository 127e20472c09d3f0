"""Defer an embedding's gradient to the end of a loop. Torch would write and add a whole table's at every step."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .. import compat, gate
from ..deferred import Handover, Slots, collector_of, factors_of, hand_over_rows, join
from ..loops import Loop, LoopCache
from .affine import own_copy


class EmbeddingFactors(list[tuple[Tensor, Tensor]]):
    """These `deferred.Factors` of a table's gradient are each step's (gradient of the result, tokens), as rows."""

    def __init__(self, words: int, steps: Iterable[tuple[Tensor, Tensor]] = ()) -> None:
        super().__init__(steps)
        self._words = words

    def hand_over(self) -> Handover:
        return hand_over_rows(self, functools.partial(EmbeddingFactors, self._words))

    def finish(self, needs: Sequence[bool]) -> tuple[Tensor]:
        grads, tokens = map(list, zip(*self, strict=True))
        backward = torch.ops.aten.embedding_dense_backward  # unlike `index_add_`, it repeats bit for bit on a GPU
        return (backward(join(grads, 0), join(tokens, 0), self._words, padding_idx=-1, scale_grad_by_freq=False),)


@compat.without_wrappers
class EmbeddingNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor, slot: Tensor | None, padding: int | None) -> Tensor:
        ctx.collector = collector_of(slot)
        ctx.words = len(weight)
        ctx.padding = padding
        ctx.save_for_backward(tokens)
        return functional.embedding(tokens, weight).detach()  # a view that a Function returns may not be edited

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        (tokens,) = ctx.saved_tensors
        (grad,) = upstream
        defers = ctx.collector is not None and gate.admits_backward(grad.device, grad, tokens)
        rows = (grad.to_dense() if grad.is_sparse else grad).reshape(tokens.numel(), grad.shape[-1])
        tokens = own_copy(tokens.reshape(-1))
        rows = own_copy(rows) if ctx.padding is None else rows.masked_fill((tokens == ctx.padding)[:, None], 0)
        factors = factors_of(ctx.collector, EmbeddingFactors, ctx.words) if defers else EmbeddingFactors(ctx.words)
        factors.append((rows, tokens))
        return None, None if defers else factors.finish([True])[0], None, None


class EmbeddingLoop:
    """Runs the lookups of one loop in an embedding table, and defers the table's gradient."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        (weight,) = self.weights = weights
        self._loop_cache: LoopCache[Slots] = LoopCache(None, {"weight": weight})

    def step(self, tokens: Tensor, padding: int | None) -> Any:
        """Look the tokens up in a table that has passed `gate.admits`. The row `padding` gets no gradient."""
        slots: Any = self._loop_cache.get(self._prepare)  # never None, since the table has passed the gate
        return EmbeddingNode.apply(tokens, *self.weights, slots.take(), padding)

    def _prepare(self, _: torch.dtype | None, loop: Loop | None) -> Slots:
        return Slots(self.weights, loop)
