"""The eager backend: the kernels' interface, on torch ops. Nothing here is recorded by autograd."""

import math

import torch
from torch import Tensor

from attn_seq2seq_kernels.interface import Options, Step

from . import eager_additive, reference
from .modes import can_read, cast, without_autocast
from .plain import widen


def forward(step: Step, options: Options, save: bool) -> tuple[Tensor, Tensor | None, Tensor | None]:
    single = step.query.dim() == 2
    step = widen(step)
    keep = reference.kept_positions(step)
    values = step.keys if step.values is None else step.values
    with without_autocast(values.device.type):
        if step.vector is None:
            scores = torch.bmm(step.query, step.keys.mT)
        else:
            scores = eager_additive.scores(step, options.score)
        weights = reference.masked_softmax(scores if options.scale == 1 else scores.mul_(options.scale), keep)
        context = torch.bmm(weights, values)
        if keep is not None and _padding_may_have_leaked(context, step):
            context = torch.bmm(weights, reference.zero_padding(values, keep))
    context = cast(_drop_query_axis(context) if single else context, options.context_dtype)
    if options.weights_dtype is None:
        return context, None, weights
    # Backward gets a copy of its own, so that the caller may edit the result in place.
    result = weights.to(options.weights_dtype, copy=save)
    return context, _drop_query_axis(result) if single else result, weights


def backward(
    step: Step,
    options: Options,
    saved: Tensor,
    upstream: tuple[Tensor | None, Tensor | None],
    factors: Tensor,
    need_features: bool,
) -> tuple[Tensor, Tensor | None]:
    query_shape, features_shape = step.query.shape, None if step.features is None else step.features.shape
    step, weights = widen(step), saved
    keep = reference.kept_positions(step)
    values = step.keys if step.values is None else step.values
    context_shape = (*weights.shape[:2], values.shape[2])
    grad_context, grad_weights = upstream
    if grad_context is None:
        grad_context = weights.new_zeros(context_shape)
    # A stride-0 gradient, as from sum(), would send bmm down a slow path.
    grad_context = cast(grad_context, weights.dtype).reshape(context_shape).contiguous()

    with without_autocast(values.device.type):
        grad_scores = torch.bmm(grad_context, values.mT)
        if grad_weights is not None:
            grad_scores += grad_weights.reshape(weights.shape)
        if keep is not None:
            grad_scores = torch.where(keep, grad_scores, 0.0)
        grad_scores.sub_((grad_scores * weights).sum(-1, keepdim=True)).mul_(weights)
        if options.scale != 1:
            grad_scores.mul_(options.scale)
        if keep is not None and step.features is not None:
            step = step._replace(features=reference.zero_padding(step.features, keep))
        grad_query, grad_features = _score_backward(step, options.score, grad_scores, need_features)
        if keep is not None and _padding_may_have_leaked(grad_query, step):
            step = step._replace(keys=reference.zero_padding(step.keys, keep))
            grad_query, grad_features = _score_backward(step, options.score, grad_scores, need_features)
        parts = [step.query, grad_scores, grad_context, weights]
        torch.cat(parts if step.features is None else [*parts, step.features.flatten(2)], -1, out=factors)
    if grad_features is not None and features_shape is not None:
        grad_features = grad_features.view(features_shape)
    return grad_query.view(query_shape), grad_features


def _score_backward(step: Step, score: str, grad_scores: Tensor, need_features: bool) -> tuple[Tensor, Tensor | None]:
    if step.vector is None:
        return torch.bmm(grad_scores, step.keys), None
    return eager_additive.step_gradients(step, score, grad_scores, need_features)


def _padding_may_have_leaked(result: Tensor, step: Step) -> bool:
    """NaN or inf in padding survives a zero weight. Looking at the small result spares a pass over the keys.

    Where looking would stall a stream, the memory has zeroed its own padding, which leaves only the step's.
    """
    return not math.isfinite(result.sum()) if can_read(result) else step.step_mask is not None


def _drop_query_axis(tensor: Tensor) -> Tensor:
    # Autograd forbids in-place edits of a view that a Function returns; detach makes it a tensor of its own.
    return tensor.squeeze(1).detach()
