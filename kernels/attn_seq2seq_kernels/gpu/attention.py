"""Launchers for the attention kernels.

They run at every step, so host time counts: `size=` alone saves torch's argument parser a microsecond.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..interface import Options, Step, saved_width, value_width_of
from . import tiles
from .additive_gradients import additive_gradients as additive_gradients_kernel
from .backward import attention_backward, attention_backward_merge
from .forward import attention_forward, attention_forward_merge
from .launch import SMALL_KERNEL, Launch, Layout, Site, plan
from .spec import Spec, aligned_strides, specialise

_SMALL_TENSORS = [Step._fields.index(name) for name in ("vector", "feature_weight", "lengths", "keep_mask")]


def forward(step: Step, options: Options, save: bool) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """(context, weights, what `backward` needs)."""
    step = _with_dense_small_tensors(step)
    query, keys, values, *rest = step
    save = save or options.weights_dtype is not None or step.features is not None  # the scores pass through it
    chosen: _Forward = plan(_plan_forward, step, options, save)
    context = query.new_empty(size=chosen.context_shape, dtype=options.context_dtype)
    weights = saved = partials = None
    if options.weights_dtype is not None:
        weights = query.new_empty(size=chosen.weights_shape, dtype=options.weights_dtype)
    if save:
        saved = query.new_empty(size=chosen.saved_shape, dtype=torch.float32)
    if chosen.merge:
        partials = query.new_empty(chosen.partials, dtype=torch.float32)
    chosen.main(query, keys, keys if values is None else values, *rest, context, weights, saved, partials)
    if chosen.merge:
        chosen.merge(step.lengths, context, weights, saved, partials)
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
    query, keys, values, vector, feature_weight, features, lengths, keep_mask, step_mask = _with_dense_small_tensors(
        step
    )
    rest = (vector, feature_weight, features, lengths, *upstream)
    masked = keep_mask is not None or step_mask is not None
    chosen: _Backward = plan(_plan_backward, (query, keys, values, *rest), options, masked, need_features)
    grad_query = query.new_empty(size=query.shape)
    grad_features = features.new_empty(size=features.shape) if need_features and features is not None else None
    partials = query.new_empty(chosen.partials, dtype=torch.float32) if chosen.merge else None
    results = (saved.contiguous(), factors, grad_query, grad_features, partials)
    chosen.main(query, keys, keys if values is None else values, *rest, *results)
    if chosen.merge:
        chosen.merge(features, lengths, *results)
    return grad_query, grad_features


def additive_gradients(step: Step, score: str, factors: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """The gradients of the keys, vector and feature weight, from the factors (B, steps, width) of many steps.

    Only what the steps share is read from `step`.
    """
    _, keys, _, vector, feature_weight, _, lengths, keep_mask, _ = _with_dense_small_tensors(step)
    tensors = (factors.contiguous(), keys, vector, feature_weight, lengths, keep_mask)
    launch, partials_shape = plan(_plan_additive_gradients, tensors, score)
    grad_keys = keys.new_empty(keys.shape)
    partials = factors.new_empty(partials_shape)
    launch(*tensors, grad_keys, partials)
    sums, width = partials.sum(0), keys.shape[2]
    return grad_keys, sums[:width], None if feature_weight is None else sums[width:].view(width, -1)


def _with_dense_small_tensors(step: Step) -> Step:
    """These are indexed without strides. A memory makes them contiguous, but a compiler or a hook may not."""
    for index in _SMALL_TENSORS:
        small = step[index]
        if small is not None and not small.is_contiguous():
            step = step._replace(**{Step._fields[index]: small.contiguous()})
    return step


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
    chunks: int  # passed at run time too: the compiler would unroll a constant loop, and spill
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
        additive=score != "dot",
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
        chunks=tiles.ceil_div(key_width, tile.block_k),
        strides=(*_query_strides(query, 3), *aligned_strides(keys), *aligned_strides(values or keys)),
        feature_strides=_query_strides(features, 4),
    )


def _plan_forward(site: Site, layouts: Sequence[Any], options: Options, _save: bool) -> _Forward:
    problem, tile, spec, grid, sizes, chunks, strides, feature_strides = _geometry(site, layouts, options.score)
    strides += (*feature_strides, *_query_strides(layouts[-1], 3))
    leading, value_width = layouts[0].shape[:-1], problem.value_width
    bound = 8 if tile.splits <= 8 else 64
    merge = Launch(
        site,
        attention_forward_merge,
        (grid[0], max(tile.splits, tiles.ceil_div(value_width * bound, 2048)), 1),
        SMALL_KERNEL,
        *sizes,
        tile.splits,
        bound,
        value_width,
    )
    return _Forward(
        main=Launch(site, attention_forward, grid, tile.threads, *sizes, chunks, options.scale, *strides, spec),
        merge=merge if tile.splits > 1 else None,
        partials=problem.rows * tile.splits * (value_width + 2),
        context_shape=(*leading, value_width),
        weights_shape=(*leading, problem.source_length),
        saved_shape=(*leading, saved_width(problem.source_length, value_width)),
    )


def _plan_backward(
    site: Site, layouts: Sequence[Any], options: Options, masked: bool, _need_features: bool
) -> _Backward:
    problem, tile, spec, grid, sizes, chunks, strides, feature_strides = _geometry(site, layouts, options.score)
    strides += (*feature_strides, *_query_strides(layouts[-2], 3), *_query_strides(layouts[-1], 3))
    constants = (masked, spec)
    bound = 8 if tile.splits <= 8 else 64
    merge = Launch(
        site,
        attention_backward_merge,
        (grid[0], max(tile.splits, tiles.ceil_div(problem.key_width * bound, 2048)), 1),
        SMALL_KERNEL,
        *sizes,
        tile.splits,
        options.scale,
        *feature_strides,
        bound,
        spec,
    )
    return _Backward(
        main=Launch(site, attention_backward, grid, tile.threads, *sizes, chunks, options.scale, *strides, *constants),
        merge=merge if tile.splits > 1 else None,
        partials=problem.rows * tile.splits * (2 * problem.key_width + 1),
    )


def _plan_additive_gradients(site: Site, layouts: Sequence[Any], score: str) -> tuple[Launch, tuple[int, int]]:
    factors, keys, _, feature_weight, *_ = layouts
    batch, source_length, key_width = keys.shape
    feature_width = feature_weight.shape[1] if feature_weight else 0
    value_width = value_width_of(factors.shape[2], source_length, key_width, feature_width)
    values = keys._replace(shape=(batch, source_length, value_width))  # only their width matters here
    tile = tiles.choose_for_additive_gradients(
        keys.shape, feature_width > 1, keys.dtype.itemsize, tiles.processors(site.device)
    )
    spec = specialise(site, score, keys, values, feature_width, tile)
    grid = (batch, tile.splits, spec.key_chunks.value)
    scalars = (factors.shape[1], source_length, *aligned_strides(keys), spec)
    launch = Launch(site, additive_gradients_kernel, grid, tile.threads, *scalars)
    return launch, (batch * tile.splits, key_width * (1 + feature_width))
