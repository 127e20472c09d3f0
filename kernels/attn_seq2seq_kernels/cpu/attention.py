"""The Numba backend: it lays out the attention kernels' arguments, and launches them."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..allocation import allocator, buffer
from ..interface import AdditiveGradients, Options, Results, Source, Step, StepGradients, Upstream
from ..rows import saved_row
from . import additive_gradients as replay
from .arguments import Shared, View, pack_arguments, scratch_floats
from .backward import additive_backward, dot_backward
from .blocks import BLOCK, padded
from .forward import additive_forward, dot_forward
from .launch import address, count_tasks

_ABSENT = View(0, 0, 0, 0, 0)
_TANH_WORK = 8  # in multiply-adds


def _dense(tensor: Tensor | None, dtype: torch.dtype = torch.float32) -> Any:
    return None if tensor is None else (tensor if tensor.dtype == dtype else tensor.to(dtype)).contiguous()


def _with_dense_columns(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 or tensor.shape[-1] == 1 else tensor.contiguous()


def _padded(tensor: Tensor) -> Tensor:
    return pad(tensor, (0, padded(tensor.shape[-1]) - tensor.shape[-1])).contiguous()


def _view(tensor: Tensor | None, has_queries: bool, has_columns: bool = True) -> View:
    if tensor is None:
        return _ABSENT
    batch, *rest = tensor.stride()
    query = rest.pop(0) * (tensor.shape[1] > 1) if has_queries else 0
    return View(tensor.data_ptr(), batch, query, rest[0], rest[1] if has_columns else 0)


class Attention:
    """An `interface.Backend`, for a source in fp32."""

    def __init__(self, source: Source, options: Options) -> None:
        self._source, self._options, self._empty = source, options, allocator(source.keys)
        with torch.no_grad():
            keys = _with_dense_columns(source.keys)
            values = keys if source.values is None else _with_dense_columns(source.values)
            vector, weight = source.vector, source.feature_weight
            self._held = (  # the kernels get only addresses
                _dense(source.lengths, torch.int64),
                _dense(source.keep_mask, torch.bool),
                None if vector is None else _padded(vector),
                None if weight is None else _padded(weight.T),
                None if weight is None or vector is None else _padded(weight * vector[:, None]),
                keys,
                values,
            )
        sizes = (*keys.shape[1:], values.shape[-1], source.feature_width)
        views, tensors = (_view(keys, False), _view(values, False)), map(address, self._held[:-2])
        flags = (source.values is None, options.score == "relu")
        self._sizes = shared = Shared._make((*views, *tensors, len(keys), *sizes, *flags, options.scale))
        self._shared = (*shared.keys, *shared.values, *shared[2:])
        self._scratch_floats = scratch_floats(*sizes)
        per_key = 1 if vector is None else _TANH_WORK + shared.feature_width
        self._work = shared.source_length * (shared.key_width * per_key + shared.value_width)
        self._forward: tuple[Any, ...] | None = None

    def _launch(self, kernel: Any, step: Step, *tensors: Tensor | None) -> None:
        """`tensors` are the last of `Arguments`, from `saved` on."""
        query, features, mask = _dense(step.query), step.features, step.keep_mask
        queries = query.shape[1] if query.dim() == 3 else 1
        rows = self._sizes.batch * queries
        tasks = count_tasks(rows, rows * self._work)
        scratch = self._empty((tasks * self._scratch_floats,), (1,), torch.float32)
        feature_view = mask_view = _ABSENT
        if features is not None:
            features = features if features.dtype == torch.float32 else features.float()
            feature_view = _view(features, features.dim() == 4)
        if mask is not None:
            mask_view = _view(mask, mask.dim() == 3, has_columns=False)
        own = (queries, tasks, scratch.data_ptr(), query.data_ptr(), *map(address, tensors))
        kernel(tasks, pack_arguments(*self._shared, *feature_view, *mask_view, *own))

    def forward(self, step: Step) -> Results:
        options, sizes, empty = self._options, self._sizes, self._empty
        if self._forward is None:
            leading = step.query.shape[:-1]
            self._forward = (
                buffer((*leading, sizes.value_width)),
                options.weights_dtype and buffer((*leading, sizes.source_length)),
                buffer((*leading, saved_row(sizes.source_length, sizes.value_width).width)) if options.save else None,
            )
        context, weights, saved = self._forward
        context, weights, saved = empty(*context), weights and empty(*weights), saved and empty(*saved)
        kernel = dot_forward if options.score == "dot" else additive_forward
        self._launch(kernel, step, saved, context, weights, None, None, None)
        if options.context_dtype != torch.float32:
            context, weights = (
                _dense(context, options.context_dtype),
                _dense(weights, options.weights_dtype or torch.float32),
            )
        return Results(context, weights, saved)

    def backward(self, step: Step, saved: Tensor, upstream: Upstream, need_features: bool) -> StepGradients:
        query, features, sizes = step.query, step.features, self._sizes
        queries = query.shape[1] if query.dim() == 3 else 1
        factors = saved.new_empty(size=(sizes.batch, queries, self._source.factor_row.width))
        grad_query = saved.new_empty(size=query.shape)
        grad_features = saved.new_empty(size=features.shape) if need_features and features is not None else None
        kernel = dot_backward if self._options.score == "dot" else additive_backward
        given = (saved.contiguous(), _dense(upstream.context), _dense(upstream.weights))
        self._launch(kernel, step, *given, factors, grad_query, grad_features)
        if features is not None:
            grad_features = _dense(grad_features, features.dtype)
        return StepGradients(_dense(grad_query, query.dtype), grad_features, factors)

    def additive_gradients(self, factors: Tensor) -> AdditiveGradients:
        sizes, factors, vector = self._sizes, factors.contiguous(), self._source.vector
        assert vector is not None
        steps, units = factors.shape[1], sizes.batch * math.ceil(sizes.source_length / BLOCK)
        tasks = count_tasks(units, sizes.batch * steps * self._work)
        shares = math.ceil(tasks / sizes.batch)
        grad_keys, scratch = factors.new_empty(self._source.keys.shape), factors.new_empty(tasks, self._scratch_floats)
        partials = factors.new_empty(sizes.batch * shares, 1 + padded(sizes.feature_width), padded(sizes.key_width))
        tensors = map(address, (scratch, factors, grad_keys, partials))
        arguments = replay.pack_arguments(*self._shared, steps, shares, tasks, *tensors, partials.stride(0))
        replay.additive_gradients(tasks, arguments)
        sums = partials[:, : 1 + sizes.feature_width, : sizes.key_width].sum(0)
        grad_feature_weight = (sums[1:] * vector).T.contiguous() if sizes.feature_width else None
        return AdditiveGradients(grad_keys, sums[0], grad_feature_weight)
