"""The eager backend runs on torch ops. Nothing here is recorded by autograd.

NaN in padding and rows with nothing kept both need extra passes. A CPU first tries without them, and repeats
the step with them only if its result is not finite. Elsewhere, reading the result would stall the stream, so
`prepare` zeroes the padding once and every step handles empty rows.

No matmul's result is edited in place, since selective checkpointing may keep it.
"""

import math

import torch
from torch import Tensor

from attn_seq2seq_kernels.interface import (
    AdditiveGradients,
    Options,
    Results,
    Source,
    Step,
    StepFields,
    StepGradients,
    Upstream,
)
from attn_seq2seq_kernels.rows import FactorParts, join_factors

from .. import compat
from ..modes import cast, device_type_of, is_recording, without_autocast
from . import eager_additive, reference

NEGATIVE_INFINITY = torch.tensor(-math.inf, dtype=torch.float32, device="cpu")  # `where` is slower on a float


def may_read_values(keys: Tensor) -> bool:
    return keys.is_cpu and not torch.compiler.is_compiling() and not is_recording()


def masked(scores: Tensor, keep: Tensor | None) -> Tensor:
    """Return the scores with -inf at masked positions. A GPU gets a float, since it would wait for a host tensor."""
    return scores if keep is None else torch.where(keep, scores, NEGATIVE_INFINITY if scores.is_cpu else -math.inf)


def prepare(source: Source) -> Source:
    """Return the source in fp32 or better, with one mask. This may be checkpointed, so it saves no tensor."""
    keep = reference.source_mask(source)
    if keep is not None and may_read_values(keep) and keep.all():
        keep = None
    source = reference.widen_source(source).replace(lengths=None, keep_mask=keep)
    if keep is None or may_read_values(source.keys):
        return source
    return source.replace(keys=_zeroed(source.keys, keep), values=_zeroed(source.values, keep))


def _zeroed(tensor: Tensor | None, keep: Tensor) -> Tensor | None:
    if tensor is None:
        return None
    padding = ~keep[..., None] if tensor.dim() == 3 else ~keep[:, None, :, None]
    if is_recording():  # work that is edited in place would be done at every step
        return tensor.masked_fill(padding, 0)
    copy = tensor.clone()
    copy.detach().masked_fill_(padding, 0)  # unseen by autograd: padding's gradient is zero anyway
    return copy


class Attend:
    """This `interface.Backend` runs whole steps without heads, on a source from `prepare`. It saves the weights."""

    def __init__(self, source: Source, options: Options) -> None:
        self._source = source
        self._options = options
        self._hidden = None if source.vector is None else eager_additive.HiddenLayer(source, options.score)
        self._keep = None if source.keep_mask is None else source.keep_mask.unsqueeze(1)
        self._columns = source.keys.detach().mT
        self._offsets = None
        if self._keep is not None and source.vector is None and may_read_values(source.keys):
            self._offsets = torch.where(self._keep, source.keys.new_zeros(()), NEGATIVE_INFINITY)

    def forward(self, given: StepFields) -> Results:
        step = Step(*given)
        options = self._options
        single = step.query.dim() == 2
        with without_autocast(device_type_of(step.query)):
            context, weights, saved = self._forward(*self._widen(step))
        if single and context is not None:
            # Autograd forbids in-place edits of a view that a Function returns; detach makes it a tensor of its own.
            context = context.squeeze(1).detach() if options.save else context.squeeze(1)
        context = cast(context, options.context_dtype)
        if options.weights_dtype is None:
            return context, None, saved
        # Backward keeps weights of its own, so that the caller may edit the result in place.
        weights = cast(weights.squeeze(1) if single else weights, options.weights_dtype)
        return context, weights.clone() if options.save else weights, saved

    def backward(
        self, given: StepFields, saved: Tensor | None, upstream: Upstream, need_features: bool
    ) -> StepGradients:
        step = Step(*given)
        single = step.query.dim() == 2
        step, keep = self._widen(step)
        grad_context, grad_weights = (
            None if grad is None else cast(grad.unsqueeze(1) if single else grad, step.query.dtype) for grad in upstream
        )
        if grad_context is not None:  # a stride-0 gradient, as from sum(), would send bmm down a slow path
            grad_context = grad_context.contiguous()
        if keep is not None:
            grad_weights = None if grad_weights is None else torch.where(keep, grad_weights, 0.0)
            step = step._replace(features=reference.zero_padding(step.features, keep))
        with without_autocast(device_type_of(step.query)):
            query, features, factors = self._backward(step, keep, saved, (grad_context, grad_weights), need_features)
        if not single:
            return query, features, factors
        return query[:, 0], None if features is None else features[:, 0], factors

    def additive_gradients(self, factors: Tensor) -> AdditiveGradients:
        return eager_additive.shared_gradients(self._source, self._options.score, factors)

    def _widen(self, step: Step) -> tuple[Step, Tensor | None]:
        """Return the step in the keys' dtype and with a query axis, and the mask of the positions that it keeps."""
        keep = self._keep if step.keep_mask is None else reference.kept_positions(self._source, step)
        return reference.widen_step(step, self._source.keys.dtype), keep

    def _forward(self, step: Step, keep: Tensor | None) -> Results:
        source = self._source
        if keep is None or may_read_values(source.keys):
            weights = self._masked_scores(step, keep).softmax(-1)
            context = torch.bmm(weights, source.summed)
            if keep is None or is_finite(context):
                return context, weights, weights
        source = self._without_padding(step, keep)
        weights = reference.masked_softmax(self._scores(source, step), keep)
        return torch.bmm(weights, source.summed), weights, weights

    def _masked_scores(self, step: Step, keep: Tensor | None) -> Tensor:
        if self._offsets is not None and keep is self._keep:
            return torch.baddbmm(self._offsets, step.query, self._columns, alpha=self._options.scale)
        return masked(self._scores(self._source, step), keep)

    def _scores(self, source: Source, step: Step) -> Tensor:
        scores = torch.bmm(step.query, source.keys.mT) if source.vector is None else self._layer(source).scores(step)
        return scores if self._options.scale == 1 else scores * self._options.scale

    def _backward(
        self, step: Step, keep: Tensor | None, saved: Tensor | None, upstream: Upstream, need_features: bool
    ) -> StepGradients:
        source = self._source
        weights = step.query.new_zeros(*step.query.shape[:2], source.keys.shape[1]) if saved is None else saved
        grad_context, grad_weights = upstream
        if grad_context is None:
            grad_context = weights.new_zeros(*weights.shape[:2], source.summed.shape[2])

        def attempt(source: Source) -> StepGradients:
            grad_scores = self._grad_scores(source, weights, grad_context, grad_weights)
            if self._options.scale != 1:
                grad_scores = grad_scores * self._options.scale
            if source.vector is None:
                grad_query = torch.bmm(grad_scores, source.keys)
                grad_features = None
            else:
                grad_query, grad_features = self._layer(source).step_gradients(step, grad_scores, need_features)
            factors = join_factors(FactorParts(step.query, grad_scores, grad_context, weights, step.features))
            return grad_query, grad_features, factors

        if keep is None or may_read_values(source.keys):
            grad_query, grad_features, factors = attempt(source)
            if keep is None or is_finite(grad_query):
                return grad_query, grad_features, factors
        return attempt(self._without_padding(step, keep))

    def _grad_scores(
        self, source: Source, weights: Tensor, grad_context: Tensor, grad_weights: Tensor | None
    ) -> Tensor:
        total = torch.bmm(grad_context, source.summed.mT)
        total = total if grad_weights is None else total + grad_weights
        return compat.softmax_backward(total, weights, -1, weights.dtype)  # type: ignore[no-any-return]

    def _without_padding(self, step: Step, keep: Tensor | None) -> Source:
        if step.keep_mask is None and not may_read_values(self._source.keys):
            return self._source  # `prepare` has zeroed the padding
        return reference.without_padding(self._source, keep)

    def _layer(self, source: Source) -> eager_additive.HiddenLayer:
        if source is self._source and self._hidden is not None:
            return self._hidden
        return eager_additive.HiddenLayer(source, self._options.score)


def is_finite(result: Tensor) -> bool:
    """True if the result's sum is finite. False for an empty result, which would hide a NaN in the weights."""
    return result.numel() > 0 and math.isfinite(result.sum())
