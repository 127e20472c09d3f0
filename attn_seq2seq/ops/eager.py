"""The eager backend: the kernels' interface, on torch ops. Nothing here is recorded by autograd.

NaN in padding and rows with nothing kept both need extra passes. A CPU first tries without them, and looks at
its small result: only if that is not finite does it go again, carefully. Elsewhere, looking would stall the
stream, so the memory has zeroed its padding and every step is careful about the rest.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from attn_seq2seq_kernels.interface import Options, Step

from . import eager_additive, eager_rows, reference
from .modes import cast, without_autocast
from .plain import widen

_NEGATIVE_INFINITY = torch.tensor(-math.inf, dtype=torch.float32, device="cpu")  # `where` is slower on a float


def forward(step: Step, options: Options, save: bool) -> tuple[Tensor, Tensor | None, Tensor | None]:
    single = step.query.dim() == 2
    step = widen(step)
    keep = reference.kept_positions(step)
    with without_autocast(step.keys.device.type):
        if keep is None or may_look(step.keys):
            context, weights = _hopeful_forward(step, options, keep, save or options.weights_dtype is not None)
        if keep is not None and (not may_look(step.keys) or not context.numel() or not math.isfinite(context.sum())):
            step = _without_padding(step, keep)
            weights = reference.masked_softmax(_scores(step, options), keep)
            context = torch.bmm(weights, _values(step))
    context = cast(_drop_query_axis(context) if single else context, options.context_dtype)
    if options.weights_dtype is None:
        return context, None, weights
    result = cast(weights.squeeze(1) if single else weights, options.weights_dtype)
    # Backward keeps weights of its own, so that the caller may edit the result in place.
    return context, result.clone() if save else result, weights


def backward(
    step: Step,
    options: Options,
    saved: Tensor,
    upstream: tuple[Tensor | None, Tensor | None],
    factors: Tensor,
    need_features: bool,
) -> tuple[Tensor, Tensor | None]:
    single = step.query.dim() == 2
    step, weights = widen(step), saved
    keep = reference.kept_positions(step)
    grad_context, grad_weights = upstream
    if grad_context is None:
        grad_context = weights.new_zeros(*weights.shape[:2], _values(step).shape[2])
    else:  # a stride-0 gradient, as from sum(), would send bmm down a slow path
        grad_context = cast(grad_context.unsqueeze(1) if single else grad_context, weights.dtype).contiguous()
    if grad_weights is not None:
        grad_weights = cast(grad_weights.unsqueeze(1) if single else grad_weights, weights.dtype)
        if keep is not None:
            grad_weights = torch.where(keep, grad_weights, 0.0)
    if keep is not None and step.features is not None:
        step = step._replace(features=reference.zero_padding(step.features, keep))

    with without_autocast(step.keys.device.type):
        known = (options, weights, grad_context, grad_weights, need_features)
        if keep is None or may_look(step.keys):
            grad_scores, grad_query, grad_features = _backward(step, keep, *known)
        if keep is not None and (not may_look(step.keys) or not math.isfinite(grad_query.sum())):
            grad_scores, grad_query, grad_features = _backward(_without_padding(step, keep), None, *known)
        parts = [step.query, grad_scores, grad_context, weights]
        torch.cat(parts if step.features is None else [*parts, step.features.flatten(2)], -1, out=factors)
    if single:
        return grad_query.squeeze(1), None if grad_features is None else grad_features.squeeze(1)
    return grad_query, grad_features


def may_look(keys: Tensor) -> bool:
    """If not, the caller must have zeroed the padding that the lengths and `keep_mask` describe."""
    return keys.is_cpu and not torch.compiler.is_compiling()


def _values(step: Step) -> Tensor:
    return step.keys if step.values is None else step.values


def _without_padding(step: Step, keep: Tensor) -> Step:
    if step.step_mask is None and not may_look(step.keys):
        return step
    return step._replace(keys=reference.zero_padding(step.keys, keep), values=reference.zero_padding(step.values, keep))


def _scores(step: Step, options: Options) -> Tensor:
    scores = torch.bmm(step.query, step.keys.mT) if step.vector is None else eager_additive.scores(step, options.score)
    return scores if options.scale == 1 else scores.mul_(options.scale)


def _hopeful_forward(step: Step, options: Options, keep: Tensor | None, need_weights: bool) -> tuple[Tensor, Any]:
    if may_look(step.keys) and eager_rows.suits(step):
        if not need_weights and step.keys.shape == _values(step).shape:
            return _context_only(step, options.scale, keep), None
        return eager_rows.forward(step, options.scale, keep)
    scores = _scores(step, options)
    weights = (scores if keep is None else torch.where(keep, scores, _NEGATIVE_INFINITY)).softmax(-1)
    if keep is not None and may_look(step.keys) and eager_rows.is_long(_values(step)):
        return eager_rows.weighted_sum(weights, _values(step), keep), weights
    return torch.bmm(weights, _values(step)), weights


def _context_only(step: Step, scale: float, keep: Tensor | None) -> Tensor:
    """With no weights to give or keep, torch's own fused CPU kernel makes one pass."""
    keys, values = step.keys.unsqueeze(1), _values(step).unsqueeze(1)
    mask = None if keep is None else keep.unsqueeze(1)
    return scaled_dot_product_attention(step.query.unsqueeze(1), keys, values, mask, scale=scale).squeeze(1)


def _backward(
    step: Step,
    keep: Tensor | None,
    options: Options,
    weights: Tensor,
    grad_context: Tensor,
    grad_weights: Tensor | None,
    need_features: bool,
) -> tuple[Tensor, Tensor, Any]:
    """The gradients of the scores, the query and the features."""
    if may_look(step.keys) and eager_rows.suits(step):
        return *eager_rows.backward(step, options.scale, keep, weights, grad_context, grad_weights), None
    if keep is not None and may_look(step.keys) and eager_rows.is_long(_values(step)):
        total = eager_rows.dot_with_each(grad_context, _values(step), keep)
    else:
        total = torch.bmm(grad_context, _values(step).mT)
    total = total if grad_weights is None else total.add_(grad_weights)
    grad_scores = torch._softmax_backward_data(total, weights, -1, weights.dtype)
    if options.scale != 1:
        grad_scores.mul_(options.scale)
    if step.vector is None:
        return grad_scores, torch.bmm(grad_scores, step.keys), None
    return grad_scores, *eager_additive.step_gradients(step, options.score, grad_scores, need_features)


def _drop_query_axis(tensor: Tensor) -> Tensor:
    # Autograd forbids in-place edits of a view that a Function returns; detach makes it a tensor of its own.
    return tensor.squeeze(1).detach()
