"""Launchers for the attention kernels."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import tiles
from .additive_gradients import additive_gradients as additive_gradients_kernel
from .backward import attention_backward, attention_backward_merge
from .forward import attention_forward, attention_forward_merge
from .interface import Options, Step, saved_width
from .launch import Launch, Layout, Site, plan
from .spec import Spec, aligned_strides, specialise

_MERGE_WARPS = 4


def forward(step: Step, options: Options, save: bool) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """(context, weights, what `backward` needs)."""
    query, keys, values, vector, feature_weight, features, lengths, keep_mask, step_mask = step
    lengths = _dense(lengths)
    rest = (_dense(vector), _dense(feature_weight), features, lengths, _dense(keep_mask), step_mask)
    save = save or options.weights_dtype is not None  # the weights are made from the saved scores
    chosen: _Forward = plan(_plan_forward, (query, keys, values, *rest), options, save)
    context = query.new_empty(chosen.context_shape, dtype=options.context_dtype)
    weights = saved = partials = None
    if options.weights_dtype is not None:
        weights = query.new_empty(chosen.weights_shape, dtype=options.weights_dtype)
    if save:
        saved = query.new_empty(chosen.saved_shape, dtype=torch.float32)
    if chosen.merge:
        partials = query.new_empty(chosen.partials, dtype=torch.float32)
    chosen.main(query, keys, keys if values is None else values, *rest, context, weights, saved, partials)
    if chosen.merge:
        chosen.merge(lengths, context, weights, saved, partials)
    return context, weights, saved


def backward(
    step: Step,
    options: Options,
    saved: Tensor,
    upstream: tuple[Tensor | None, Tensor | None],
    factors: Tensor,
    need_features: bool,
) -> tuple[Tensor, Tensor | None]:
    """Fill the contiguous `factors`, and return the gradients of the query and the features.

    `upstream` holds the gradients of the context and of the weights.
    """
    query, keys, values, vector, feature_weight, features, lengths, keep_mask, step_mask = step
    saved = saved.contiguous()
    rest = (_dense(vector), _dense(feature_weight), features, _dense(lengths), saved, *upstream)
    masked = keep_mask is not None or step_mask is not None
    chosen: _Backward = plan(_plan_backward, (query, keys, values, *rest), options, masked, need_features)
    grad_query = query.new_empty(query.shape)
    grad_features = features.new_empty(features.shape) if need_features and features is not None else None
    partials = query.new_empty(chosen.partials, dtype=torch.float32) if chosen.merge else None
    results = (factors, grad_query, grad_features, partials)
    chosen.main(query, keys, keys if values is None else values, *rest, *results)
    if chosen.merge:
        chosen.merge(features, saved, *results)
    return grad_query, grad_features


def additive_gradients(step: Step, score: str, factors: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """The gradients of the keys, vector and feature weight, from the factors (B, steps, width) of many steps.

    Only what the steps share is read from `step`.
    """
    keys, feature_weight = step.keys, step.feature_weight
    tensors = (
        factors.contiguous(),
        keys,
        _dense(step.vector),
        _dense(feature_weight),
        _dense(step.lengths),
        _dense(step.keep_mask),
    )
    launch, partials_shape = plan(_plan_additive_gradients, tensors, score)
    grad_keys = keys.new_empty(keys.shape)
    partials = factors.new_empty(partials_shape)
    launch(*tensors, grad_keys, partials)
    sums, width = partials.sum(0), keys.shape[2]
    return grad_keys, sums[:width], None if feature_weight is None else sums[width:].view(width, -1)


def _dense(small: Tensor | None) -> Tensor | None:
    """The small tensors are indexed without strides. A memory has made them contiguous already."""
    return None if small is None else small.contiguous()


class _Forward(NamedTuple):
    main: Launch
    merge: Launch | None
    partials: int
    context_shape: tuple[int, ...]
    weights_shape: tuple[int, ...]
    saved_shape: tuple[int, ...]


class _Backward(NamedTuple):
    main: Launch
    merge: Launch | None
    partials: int


class _Geometry(NamedTuple):
    """What the forward and backward plans have in common."""

    problem: tiles.Problem
    tile: tiles.Tile
    spec: Spec
    grid: tuple[int, int, int]
    sizes: tuple[int, int]
    strides: tuple[int, ...]
    feature_strides: tuple[int, ...]


def _query_strides(layout: Layout | None, rank: int) -> tuple[int, ...]:
    """Strides as (batch, query, ...); the query axis may be absent or broadcast."""
    if layout is None:
        return (0,) * rank
    if len(layout.shape) < rank:
        return (layout.strides[0], 0, *layout.strides[1:])
    return (layout.strides[0], layout.strides[1] if layout.shape[1] > 1 else 0, *layout.strides[2:])


def _geometry(site: Site, layouts: Sequence[Any], score: str) -> _Geometry:
    query, keys, values, _, _, features, *_ = layouts
    batch, source_length, key_width = keys.shape
    rows = math.prod(query.shape[:-1])
    problem = tiles.Problem(
        rows=rows,
        source_length=source_length,
        key_width=key_width,
        value_width=(values or keys).shape[2],
        feature_width=features.shape[-1] if features else 0,
        shared=values is None,
        itemsize=keys.dtype.itemsize,
        processors=tiles.processors(site.device),
    )
    tile = tiles.choose(problem)
    return _Geometry(
        problem,
        tile,
        specialise(site, score, keys, values, problem.feature_width, tile),
        grid=(rows, tile.splits, 1),
        sizes=(rows // batch, source_length),
        strides=(*_query_strides(query, 3), *aligned_strides(keys), *aligned_strides(values or keys)),
        feature_strides=_query_strides(features, 4),
    )


def _plan_forward(site: Site, layouts: Sequence[Any], options: Options, _save: bool) -> _Forward:
    problem, tile, spec, grid, sizes, strides, feature_strides = _geometry(site, layouts, options.score)
    strides += (*feature_strides, *_query_strides(layouts[-1], 3))
    leading, value_width = layouts[0].shape[:-1], problem.value_width
    merge = Launch(site, attention_forward_merge, grid, _MERGE_WARPS, *sizes, value_width)
    return _Forward(
        main=Launch(site, attention_forward, grid, tile.warps, *sizes, options.scale, *strides, spec),
        merge=merge if tile.splits > 1 else None,
        partials=problem.rows * tile.splits * (value_width + 2),
        context_shape=(*leading, value_width),
        weights_shape=(*leading, problem.source_length),
        saved_shape=(*leading, saved_width(problem.source_length, value_width)),
    )


def _plan_backward(
    site: Site, layouts: Sequence[Any], options: Options, masked: bool, _need_features: bool
) -> _Backward:
    problem, tile, spec, grid, sizes, strides, feature_strides = _geometry(site, layouts, options.score)
    strides += (*feature_strides, *_query_strides(layouts[-2], 3), *_query_strides(layouts[-1], 3))
    constants = (masked, tiles.power_of_two(spec.key_chunks.value), spec)
    merge = Launch(site, attention_backward_merge, grid, _MERGE_WARPS, *sizes, options.scale, *feature_strides, spec)
    return _Backward(
        main=Launch(site, attention_backward, grid, tile.warps, *sizes, options.scale, *strides, *constants),
        merge=merge if tile.splits > 1 else None,
        partials=problem.rows * tile.splits * (2 * problem.key_width + 1),
    )


def _plan_additive_gradients(site: Site, layouts: Sequence[Any], score: str) -> tuple[Launch, tuple[int, int]]:
    factors, keys, _, feature_weight, *_ = layouts
    batch, source_length, key_width = keys.shape
    feature_width = feature_weight.shape[1] if feature_weight else 0
    value_width = factors.shape[2] - key_width - source_length * (2 + feature_width)
    values = keys._replace(shape=(batch, source_length, value_width))  # only their width matters here
    tile = tiles.choose_for_additive_gradients(keys.shape, tiles.processors(site.device))
    spec = specialise(site, score, keys, values, feature_width, tile)
    grid = (batch, tile.splits, spec.key_chunks.value)
    scalars = (factors.shape[1], source_length, *aligned_strides(keys), spec)
    launch = Launch(site, additive_gradients_kernel, grid, tile.warps, *scalars)
    return launch, (batch * tile.splits, key_width * (1 + feature_width))
