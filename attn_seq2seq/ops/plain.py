"""The reference as a fallback: for tracing, for higher derivatives, and where nothing else would be faster."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attn_seq2seq_kernels.interface import Options, Step

from . import reference
from .modes import cast, sum_dtype, without_autocast


def widen(step: Step) -> Step:
    """The step in fp32 or better, with a query axis."""
    query, keys, values, vector, feature_weight, features, lengths, keep_mask, step_mask = step
    dtype = sum_dtype(keys.dtype)
    query, keys, values = cast(query, dtype), cast(keys, dtype), cast(values, dtype)
    if vector is not None:
        vector, feature_weight, features = cast(vector, dtype), cast(feature_weight, dtype), cast(features, dtype)
    if query.dim() == 2:
        query, features = query.unsqueeze(1), None if features is None else features.unsqueeze(1)
    return Step(query, keys, values, vector, feature_weight, features, lengths, keep_mask, step_mask)


def attention(step: Step, options: Options, finite: bool = False) -> tuple[Tensor, Tensor | None]:
    """`finite` promises that padding holds no NaN or inf, which saves zeroing it."""
    with without_autocast(step.keys.device.type):
        context, weights = reference.attention(widen(step), options.score, options.scale, finite)
    if step.query.dim() == 2:
        context, weights = context.squeeze(1), weights.squeeze(1)
    context = cast(context, options.context_dtype)
    return context, None if options.weights_dtype is None else cast(weights, options.weights_dtype)


def gradients(
    function: Callable[..., Sequence[Tensor | None]], inputs: Sequence[Any], upstream: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """Differentiate `function(*inputs)` with ops that can be differentiated or batched in their turn."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases stop autograd here. The query may itself depend on the keys, and that path must not count twice.
        aliases = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        pairs = [pair for pair in zip(function(*aliases), upstream, strict=True) if pair[1] is not None]
    pairs = [(output, grad) for output, grad in pairs if output is not None and output.requires_grad]
    wanted = [index for index, alias in enumerate(aliases) if alias is not None and alias.requires_grad]
    results: dict[int, Tensor] = {}
    if pairs:
        outputs, grads = zip(*pairs, strict=True)
        targets: list[Any] = [aliases[index] for index in wanted]
        found = torch.autograd.grad(outputs, targets, grads, create_graph=create_graph, allow_unused=True)
        results = dict(zip(wanted, found, strict=True))
    return [results.get(index) for index in range(len(inputs))]
