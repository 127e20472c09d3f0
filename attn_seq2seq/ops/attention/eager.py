"""The eager backend, on torch ops. Nothing here is recorded by autograd.

NaN in padding and rows with nothing kept both need extra passes. A CPU first tries without them, and looks at
its small result: only if that is not finite does it go again, carefully. Elsewhere, looking would stall the
stream, so `prepare` zeroes the padding once and every step is careful about the rest.

No matmul's result is edited in place, since selective checkpointing may keep it.
"""

import math
from typing import Any

import torch
from torch import Tensor

from attn_seq2seq_kernels.interface import AdditiveGradients, Options, Results, Source, Step, StepGradients, Upstream
from attn_seq2seq_kernels.rows import FactorParts, join_factors, saved_row

from ..modes import cast, without_autocast
from . import eager_additive, reference

_NEGATIVE_INFINITY = torch.tensor(-math.inf, dtype=torch.float32, device="cpu")  # `where` is slower on a float


def may_look(keys: Tensor) -> bool:
    return keys.is_cpu and not torch.compiler.is_compiling()


def prepare(source: Source) -> Source:
    """Wide, with one mask. It can happen inside a checkpointed step, so it saves no tensor for backward."""
    keep = reference.source_mask(source)
    if keep is not None and may_look(keep) and keep.all():
        keep = None
    source = reference.widen_source(source).replace(lengths=None, keep_mask=keep)
    if keep is None or may_look(source.keys):
        return source
    return source.replace(keys=_zeroed(source.keys, keep), values=_zeroed(source.values, keep))


def _zeroed(tensor: Tensor | None, keep: Tensor) -> Any:
    if tensor is None:
        return None
    copy = tensor.clone()
    copy.detach().masked_fill_(~keep[..., None], 0)  # unseen by autograd: padding's gradient is zero anyway
    return copy


class Eager:
    """An `interface.Backend`, for a source from `prepare`. It saves the weights."""

    def __init__(self, source: Source, options: Options) -> None:
        self._source, self._options = source, options
        self._hidden = None if source.vector is None else eager_additive.HiddenLayer(source, options.score)
        self._keep = None if source.keep_mask is None else source.keep_mask.unsqueeze(1)
        self._columns, self._offsets = source.keys.detach().mT, None
        if self._keep is not None and source.vector is None and may_look(source.keys):
            self._offsets = torch.where(self._keep, source.keys.new_zeros(()), _NEGATIVE_INFINITY)

    def _layer(self, source: Source) -> eager_additive.HiddenLayer:
        if source is self._source and self._hidden is not None:
            return self._hidden
        return eager_additive.HiddenLayer(source, self._options.score)

    def _kept(self, step: Step) -> Tensor | None:
        return self._keep if step.keep_mask is None else reference.kept_positions(self._source, step)

    def forward(self, step: Step) -> Results:
        source, options, single = self._source, self._options, step.query.dim() == 2
        step, keep = reference.widen_step(step, source.keys.dtype), self._kept(step)
        hopeful = keep is None or may_look(source.keys)
        with without_autocast(source.keys.device.type):
            if hopeful:
                weights = self._masked_scores(step, keep).softmax(-1)
                context = torch.bmm(weights, source.summed)
            if keep is not None and not (hopeful and context.numel() and math.isfinite(context.sum())):
                source = _without_padding(source, step, keep)
                weights = reference.masked_softmax(self._scores(source, step), keep)
                context = torch.bmm(weights, source.summed)
        # Autograd forbids in-place edits of a view that a Function returns; detach makes it a tensor of its own.
        if single:
            context = context.squeeze(1).detach() if options.save else context.squeeze(1)
        context = cast(context, options.context_dtype)
        if options.weights_dtype is None:
            return Results(context, None, weights)
        # Backward keeps weights of its own, so that the caller may edit the result in place.
        result = cast(weights.squeeze(1) if single else weights, options.weights_dtype)
        return Results(context, result.clone() if options.save else result, weights)

    def _masked_scores(self, step: Step, keep: Tensor | None) -> Tensor:
        if self._offsets is not None and keep is self._keep:
            return torch.baddbmm(self._offsets, step.query, self._columns, alpha=self._options.scale)
        scores = self._scores(self._source, step)
        return scores if keep is None else torch.where(keep, scores, _NEGATIVE_INFINITY)

    def _scores(self, source: Source, step: Step) -> Tensor:
        scores = torch.bmm(step.query, source.keys.mT) if source.vector is None else self._layer(source).scores(step)
        return scores if self._options.scale == 1 else scores * self._options.scale

    def backward(self, step: Step, saved: Tensor, upstream: Upstream, need_features: bool) -> StepGradients:
        source, single, weights = self._source, step.query.dim() == 2, saved
        step, keep = reference.widen_step(step, weights.dtype), self._kept(step)
        grad_context, grad_weights = upstream
        if grad_context is None:
            grad_context = weights.new_zeros(*weights.shape[:2], source.summed.shape[2])
        else:  # a stride-0 gradient, as from sum(), would send bmm down a slow path
            grad_context = cast(grad_context.unsqueeze(1) if single else grad_context, weights.dtype).contiguous()
        if grad_weights is not None:
            grad_weights = cast(grad_weights.unsqueeze(1) if single else grad_weights, weights.dtype)
            if keep is not None:
                grad_weights = torch.where(keep, grad_weights, 0.0)
        if keep is not None and step.features is not None:
            step = step._replace(features=reference.zero_padding(step.features, keep))

        hopeful, known = keep is None or may_look(source.keys), (step, weights, grad_context, grad_weights)
        with without_autocast(source.keys.device.type):
            if hopeful:
                grad_scores, grad_query, grad_features = self._gradients(source, *known, need_features)
            if keep is not None and not (hopeful and math.isfinite(grad_query.sum())):
                source = _without_padding(source, step, keep)
                grad_scores, grad_query, grad_features = self._gradients(source, *known, need_features)
            factors = join_factors(FactorParts(step.query, grad_scores, grad_context, weights, step.features))
        if single:
            grad_query, grad_features = grad_query.squeeze(1), None if grad_features is None else grad_features[:, 0]
        return StepGradients(grad_query, grad_features, factors)

    def _gradients(
        self,
        source: Source,
        step: Step,
        weights: Tensor,
        grad_context: Tensor,
        grad_weights: Tensor | None,
        need_features: bool,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Of the scores, the query and the features."""
        total = torch.bmm(grad_context, source.summed.mT)
        total = total if grad_weights is None else total + grad_weights
        grad_scores = torch._softmax_backward_data(total, weights, -1, weights.dtype)
        if self._options.scale != 1:
            grad_scores.mul_(self._options.scale)
        if source.vector is None:
            return grad_scores, torch.bmm(grad_scores, source.keys), None
        return grad_scores, *self._layer(source).step_gradients(step, grad_scores, need_features)

    def additive_gradients(self, factors: Tensor) -> AdditiveGradients:
        return eager_additive.shared_gradients(self._source, self._options.score, factors)


def _without_padding(source: Source, step: Step, keep: Tensor) -> Source:
    if step.keep_mask is None and not may_look(source.keys):
        return source  # `prepare` has seen to it
    keys, values = reference.zero_padding(source.keys, keep), reference.zero_padding(source.values, keep)
    return source.replace(keys=keys, values=values)


class Substitute(Eager):
    """It takes over from the kernels, on a source that was prepared for them."""

    def __init__(self, source: Source, options: Options) -> None:
        super().__init__(prepare(source), options)
        self._dtype = source.keys.dtype

    def forward(self, step: Step) -> Results:
        context, weights, _ = super().forward(step)
        shape = (*context.shape[:-1], saved_row(self._source.keys.shape[1], context.shape[-1]).width)
        # Only its shape is needed: the backward step that follows is the substitute's too, and recomputes.
        return Results(context, weights, context.new_full(shape, math.nan, dtype=torch.float32))

    def backward(self, step: Step, saved: Tensor, upstream: Upstream, need_features: bool) -> StepGradients:
        weights: Any = super().forward(step).saved
        found = super().backward(step, weights, upstream, need_features)
        features = None if step.features is None else cast(found.features, step.features.dtype)
        return StepGradients(cast(found.query, step.query.dtype), features, found.factors)

    def additive_gradients(self, factors: Tensor) -> AdditiveGradients:
        found = super().additive_gradients(factors)
        return found._replace(keys=cast(found.keys, self._dtype))
