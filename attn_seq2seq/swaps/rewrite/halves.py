"""Running a `Half` on a memory that is kept from step to step."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from attn_seq2seq_kernels.interface import MAX_WIDTH

from ...ops.attention.memory import AttentionMemory
from ...ops.attention.scores import Additive
from ...ops.cells.affine import own_copy
from ...ops.modes import cast, without_autocast
from .. import pays
from ..memories import can_keep_a_memory
from .findings import SCORES, WEIGHTED_SUM
from .forms import Leaf, Projection, Term
from .hoisting import Layer, project, weight_of
from .layouts import arrange
from .patterns import Half
from .step import WatchedStep, is_prefix


def fuse(step: WatchedStep, half: Half, leaves: Sequence[Tensor]) -> tuple[Tensor, Hashable] | None:
    """The result and its site. None unless it pays, and the keys or values are steady."""
    source, layout = half.large
    gain = 0.0
    if step.is_weighed:
        gain = pays.gain_of_fusing(leaves[0], math.prod(source.shape), half.activation is not None, half.is_matmul)
        if gain < pays.cost_of_a_half():
            step.findings.is_too_small = True
            return None
    kind = half.activation, layout[-1][-1][1] == 1  # a dot score and a sum of the same tensor differ in this
    layer = None
    if isinstance(source, Leaf):
        large = leaves[source.place]
        site = step.site(kind, large)
        is_steady, is_repeated = step.findings.see(site, large)
    else:
        layer = Layer(step, source, leaves)
        site = kind, layer.site
        is_steady, is_repeated = layer.is_steady, layer.is_repeated
    if not is_steady or site in step.record.second_uses:
        step.explain(step.record.second_uses.get(site, "its keys or values change at every call"))
        return None
    large = arrange(large if layer is None else layer.hoist(), layout)
    # In a product, the axis that lies dense in memory is the width.
    is_sum = half.activation is None and large.stride(-2) == 1
    large = large.mT if is_sum else large
    small = [_value(term, leaves) for term in half.small]
    dtype = half.dtype if half.activation is None else torch.promote_types(large.dtype, small[0].dtype)
    with without_autocast(step.device_type):
        is_read_in_place = step.modes.grad or layer is not None or _is_read_in_place(large, dtype)
        if not is_read_in_place or (large.is_cuda and large.shape[-1] > MAX_WIDTH):
            return None
        memory = _memory(step, site, half, leaves, large, dtype)
        query = _query(half, small, leaves, dtype, copy=step.modes.grad)
        if is_sum:
            result = memory.weighted_sum(query)
        else:
            result = memory.scores(query, features=cast(_features(half, leaves), dtype))
    step.did(WEIGHTED_SUM if is_sum else SCORES, gain, is_repeated)
    result = cast(result if layer is None else layer.lend(result), half.dtype)
    return arrange(result, half.result).contiguous(), site


def _is_read_in_place(large: Tensor, dtype: torch.dtype) -> bool:
    """A copy would miss an edit that leaves no trace."""
    return large.dtype == dtype and can_keep_a_memory(large, large)


def _value(term: Term, leaves: Sequence[Tensor]) -> Tensor:
    source, layout = term
    return arrange(leaves[source.place] if isinstance(source, Leaf) else project(source, leaves), layout)


def _query(half: Half, parts: list[Tensor], leaves: Sequence[Tensor], dtype: torch.dtype, copy: bool) -> Tensor:
    """Or the weights. Torch's ops might not have saved it, so that the module may edit it: hence the copy."""
    if half.location is not None and half.location.bias is not None:
        parts = [*parts, leaves[half.location.bias.place]]
    if len(parts) > 1:
        return cast(sum(parts[1:], parts[0]), dtype)  # type: ignore[no-any-return]
    return parts[0].to(dtype, copy=True) if copy else cast(parts[0], dtype)


def _features(half: Half, leaves: Sequence[Tensor]) -> Tensor | None:
    layer = half.location
    if layer is None:
        return None
    input = arrange(leaves[layer.input.place], layer.input_layout)
    return arrange(input if layer.convolution is None else _windows(layer, input), half.features)


def _windows(layer: Projection, image: Tensor) -> Tensor:
    """What a convolution multiplies by its weight: (B, channels times the kernel's size, positions)."""
    assert layer.convolution is not None
    _, padding, dilation, _ = layer.convolution
    kernel = layer.weight.shape[2:]
    if len(kernel) == 1:
        return functional.unfold(image.unsqueeze(2), (1, *kernel), (1, *dilation), (0, *padding))
    return functional.unfold(image, kernel, dilation, padding)


class _Kept(NamedTuple):
    memory: AttentionMemory
    shape: torch.Size
    strides: tuple[int, ...]
    copies: list[Tensor]


def _memory(
    step: WatchedStep, site: Hashable, half: Half, leaves: Sequence[Tensor], large: Tensor, dtype: torch.dtype
) -> AttentionMemory:
    vector: Any = None if half.vector is None else half.vector.source
    location = half.location
    places = (vector, half.bias, None if location is None else location.weight)
    parameters = [None if leaf is None else leaves[leaf.place] for leaf in places]
    # The CPU's backends lay the parameters out anew, once per memory, and would miss an edit through `.data`.
    compared = [parameter for parameter in parameters if parameter is not None] if large.is_cpu else []

    def make(keys: Tensor, *own_parameters: Any) -> _Kept:
        memory = _make_memory(step, half, cast(keys, dtype), *own_parameters)
        return _Kept(memory, large.shape, large.stride(), [parameter.detach().clone() for parameter in compared])

    def still_serves(kept: _Kept) -> bool:
        fits = large.shape[1:] == kept.shape[1:] and is_prefix(large, kept.shape, kept.strides)
        return fits and all(map(torch.equal, compared, kept.copies))

    settings = [dtype, None if half.vector is None else half.vector.layout, None if location is None else location.use]
    kept = step.keep(site, (large, *parameters), settings, make, still_serves)
    rows = large.shape[0]
    return kept.memory if kept.shape[0] == rows else kept.memory.select(slice(rows))


def _make_memory(step: WatchedStep, half: Half, keys: Tensor, vector: Any, bias: Any, weight: Any) -> AttentionMemory:
    if half.vector is None or half.activation is None:
        return AttentionMemory(keys, backend=step.backend)
    if step.modes.grad:  # torch's ops may have saved none of these, so they may be edited before backward
        keys = keys.clone() if isinstance(half.large.source, Leaf) else keys
        vector, bias, weight = map(own_copy, (vector, bias, weight))
    dtype = torch.float32 if vector.dtype == torch.float32 else keys.dtype  # the kernels take fp32 as it is
    score = Additive(
        cast(arrange(vector, half.vector.layout), dtype),
        bias=bias,
        feature_weight=None if half.location is None else cast(weight_of(half.location, weight).flatten(1), dtype),
        activation=half.activation,
    )
    return AttentionMemory(keys, score=score, backend=step.backend)
