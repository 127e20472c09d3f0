"""The Triton backend: it plans the attention kernels' launches, and makes them. Host time counts here."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from ..allocation import Allocate, Buffer, buffer
from ..interface import (
    AdditiveGradients,
    Options,
    Results,
    Source,
    Step,
    StepFields,
    StepGradients,
    Upstream,
    factor_shape,
    result_shapes,
    source_for,
    strides_of,
)
from . import tiles
from .additive_gradients import additive_gradients
from .backward import attention_backward, attention_backward_merge
from .forward import attention_forward, attention_forward_merge
from .launch import SMALL_KERNEL, Launch, Site, plan
from .spec import Spec, aligned_strides, specialise


class _Plan(NamedTuple):
    main: Launch
    merge: Launch | None
    buffers: tuple[Buffer | None, ...]  # for each tensor that the kernels may write


class TritonAttention:
    """An `interface.Backend`."""

    def __init__(self, source: Source, options: Options, allocate: Allocate) -> None:
        source = source_for(source, options.part)
        # The kernels take no strides for these. A memory leaves them contiguous, but a compiler or a hook may not.
        small = source.vector, source.feature_weight, source.lengths, source.keep_mask
        if not all(tensor is None or tensor.is_contiguous() for tensor in small):
            vector, weight, lengths, keep_mask = (None if tensor is None else tensor.contiguous() for tensor in small)
            source = source.replace(vector=vector, feature_weight=weight, lengths=lengths, keep_mask=keep_mask)
        self._source = source
        self._options = options
        self._allocate = allocate
        self._shared = (
            source.keys,
            source.summed,
            source.vector,
            source.feature_weight,
            source.lengths,
            source.keep_mask,
        )
        self._forward: _Plan | None = None
        self._backward: tuple[object, Any] = (None, None)  # the last step's layouts, and their plan

    def forward(self, given: StepFields) -> Results:
        if self._forward is None:
            self._forward = plan(_plan_forward, (self._source, Step(*given)), self._options)
        main, merge, (for_context, for_weights, for_saved, for_partials) = self._forward
        allocate = self._allocate
        context = None if for_context is None else allocate(*for_context)
        weights = None if for_weights is None else allocate(*for_weights)
        saved = None if for_saved is None else allocate(*for_saved)
        partials = None if for_partials is None else allocate(*for_partials)
        main(*self._shared, self._source.bias, *given, context, weights, saved, partials)
        if merge:
            merge(self._source.lengths, context, weights, saved, partials)
        return context, weights, saved

    def backward(
        self, given: StepFields, saved: Tensor | None, upstream: Upstream, need_features: bool
    ) -> StepGradients:
        # Less than `plan` looks at: only strides differ between steps, and none of these need be aligned.
        query, features, _ = given
        grad_context, grad_weights = upstream
        last_layouts, chosen = self._backward
        layouts = (
            query.stride(), features is None or features.stride(), need_features,
            grad_context is None or grad_context.stride(), grad_weights is None or grad_weights.stride(),
        )  # fmt: skip
        if layouts != last_layouts:
            chosen = plan(_plan_backward, (self._source, Step(*given), upstream), self._options, need_features)
            self._backward = layouts, chosen
        main, merge, (for_factors, for_query, for_features, for_partials) = chosen
        allocate = self._allocate
        factors = allocate(*for_factors)
        grad_query = allocate(*for_query)
        grad_features = None if for_features is None else allocate(*for_features)
        partials = None if for_partials is None else allocate(*for_partials)
        saved = None if saved is None else saved.contiguous()
        main(*self._shared, query, features, *upstream, saved, factors, grad_query, grad_features, partials)
        if merge:
            merge(features, self._source.lengths, saved, factors, grad_query, grad_features, partials)
        return grad_query, grad_features, factors

    def additive_gradients(self, factors: Tensor) -> AdditiveGradients:
        source = self._source
        factors = factors.contiguous()
        keys = source.keys
        feature_weight = source.feature_weight
        launch, partials_shape = plan(
            _plan_additive_gradients, (source, (factors,)), self._options._replace(part="attend")
        )
        grad_keys = keys.new_empty(keys.shape)
        partials = factors.new_empty(partials_shape)
        launch(factors, keys, source.vector, feature_weight, source.lengths, source.keep_mask, grad_keys, partials)
        sums = partials.sum((0, -2))
        width = keys.shape[-1]
        grad_feature_weight = None if feature_weight is None else sums[..., width:].reshape(feature_weight.shape)
        return AdditiveGradients(grad_keys, sums[..., :width], grad_feature_weight)


class _Geometry(NamedTuple):
    """What the forward and backward plans have in common."""

    tile: tiles.Tile
    spec: Spec
    rows: int
    sizes: tuple[int, int, int]  # heads, queries, source_length
    scalars: tuple[float, ...]  # with which both kernels' arguments start


def _geometry(site: Site, source: Source, step: Step, options: Options, may_split: bool) -> _Geometry:
    *leading, source_length, key_width = source.keys.shape
    heads = source.has_heads
    problem = tiles.Problem(
        rows=math.prod(step.query.shape[:-1]),
        source_length=source_length,
        key_width=key_width,
        value_width=key_width if options.part == "scores" else source.summed.shape[-1],
        feature_width=source.feature_width,
        additive=options.score != "dot",
        shared=source.values is None or options.part == "scores",
        itemsize=source.keys.itemsize,
        processors=tiles.processors(site.device),
    )
    tile = tiles.choose(problem) if may_split else tiles.choose(problem)._replace(splits=1)
    sizes = (leading[1] if heads else 1, problem.rows // math.prod(leading), source_length)
    chunks = tiles.ceil_div(key_width, tile.block_k)  # at run time too: a constant loop would unroll, and spill
    strides = (*strides_of(step.query, 1, heads), *aligned_strides(source.keys), *aligned_strides(source.summed))
    scalars = (*sizes, chunks, options.scale, *strides, *strides_of(step.features, 2, heads))
    return _Geometry(tile, specialise(site, options, source, tile), problem.rows, sizes, scalars)


def _plan_forward(site: Site, source: Source, step: Step, options: Options) -> _Plan:
    """A half is split only in the direction that needs no merge."""
    tile, spec, rows, (heads, queries, length), scalars = _geometry(site, source, step, options, options.part != "sum")
    scalars += strides_of(step.keep_mask, 1, source.has_heads)
    width = source.summed.shape[-1]
    shapes = result_shapes(source, step.query, options)
    merge = None
    if tile.splits > 1 and options.part == "attend":
        bound, programs = tiles.choose_for_merge(tile.splits, width)
        merge_scalars = (heads * queries, length, tile.splits, bound, width)
        merge = Launch(site, attention_forward_merge, (rows, programs, 1), SMALL_KERNEL, *merge_scalars)
    # The scores pass through the saved row on their way to the weights, or to a second pass.
    scores_pass_through = shapes.weights is not None or bool(tile.score_block)
    save = options.save or (options.part == "attend" and scores_pass_through)
    buffers = (
        buffer(shapes.context, options.context_dtype),
        buffer(shapes.weights, options.weights_dtype),
        buffer(shapes.saved if save else None),
        buffer(None if merge is None else (rows, tile.splits, width + 2)),
    )
    return _Plan(Launch(site, attention_forward, (rows, tile.splits, 1), tile.threads, *scalars, spec), merge, buffers)


def _plan_backward(
    site: Site, source: Source, step: Step, upstream: Upstream, options: Options, need_features: bool
) -> _Plan:
    tile, spec, rows, sizes, scalars = _geometry(site, source, step, options, options.part != "scores")
    width = source.keys.shape[-1]
    heads = source.has_heads
    merge = None
    masked = source.keep_mask is not None or step.keep_mask is not None
    grad_context, grad_weights = upstream
    scalars += (*strides_of(grad_context, 1, heads), *strides_of(grad_weights, 1, heads), masked)
    if tile.splits > 1 and options.part == "attend":
        bound, programs = tiles.choose_for_merge(tile.splits, width)
        merge_scalars = (*sizes, tile.splits, options.scale, *strides_of(step.features, 2, heads), bound, spec)
        merge = Launch(site, attention_backward_merge, (rows, programs, 1), SMALL_KERNEL, *merge_scalars)
    features = step.features if need_features else None
    buffers = (
        buffer(factor_shape(source, step.query, options.part)),
        buffer(step.query.shape, step.query.dtype),
        None if features is None else buffer(features.shape, features.dtype),
        buffer(None if merge is None else (rows, tile.splits, 2 * width + 1)),
    )
    return _Plan(Launch(site, attention_backward, (rows, tile.splits, 1), tile.threads, *scalars, spec), merge, buffers)


def _plan_additive_gradients(
    site: Site, source: Source, factors: tuple[Tensor], options: Options
) -> tuple[Launch, tuple[int, ...]]:
    keys = source.keys
    feature_width = source.feature_width
    *leading, source_length, key_width = keys.shape
    flat_shape = (math.prod(leading), source_length, key_width)
    tile = tiles.choose_for_additive_gradients(
        flat_shape, feature_width > 1, keys.itemsize, tiles.processors(site.device)
    )
    spec = specialise(site, options, source, tile)
    grid = (flat_shape[0], tile.splits, spec.key_chunks.value)
    scalars = (math.prod(leading[1:]), factors[0].shape[-2], source_length, *aligned_strides(keys), spec)
    partials_shape = (*leading, tile.splits, key_width * (1 + feature_width))
    return Launch(site, additive_gradients, grid, tile.threads, *scalars), partials_shape


BACKEND = TritonAttention  # the name that both packages of kernels share
