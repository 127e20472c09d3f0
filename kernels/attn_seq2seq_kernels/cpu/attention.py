"""The Numba backend: it lays out the attention kernels' arguments, and launches them."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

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
from . import additive_gradients as replay
from . import halves
from .arguments import Shared, Strided, pack_arguments, scratch_floats
from .backward import additive_backward, dot_backward
from .blocks import BLOCK, padded
from .forward import additive_forward, dot_forward
from .launch import Kernel, address, count_tasks

KERNELS = {  # (part, whether the score is additive) -> (forward, backward)
    ("attend", False): (dot_forward, dot_backward),
    ("attend", True): (additive_forward, additive_backward),
    ("scores", False): halves.dot_scores_kernels,
    ("scores", True): halves.additive_scores_kernels,
    ("sum", False): (halves.sum_forward, halves.sum_backward),
}
_ABSENT = Strided(0, 0, 0, 0, 0, 0)
_TANH_WORK = 8  # in multiply-adds; an estimate, which only sets the number of threads


def _dense(tensor: Tensor | None, dtype: Any = torch.float32) -> Any:
    return None if tensor is None else (tensor if tensor.dtype == dtype else tensor.to(dtype)).contiguous()


def _with_dense_columns(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 or tensor.shape[-1] == 1 else tensor.contiguous()


def _padded(tensor: Tensor) -> Tensor:
    short = -tensor.shape[-1] % BLOCK
    return (pad(tensor, (0, short)) if short else tensor).contiguous()


class NumbaAttention:
    """An `interface.Backend`, for a source in fp32."""

    def __init__(self, source: Source, options: Options, allocate: Allocate) -> None:
        source = source_for(source, options.part)
        self._source = source
        self._options = options
        self._allocate = allocate
        self._heads = source.has_heads
        self._forward_kernel, self._backward_kernel = KERNELS[options.part, source.vector is not None]
        with torch.no_grad():
            keys = _with_dense_columns(source.keys)
            values = keys if source.values is None else _with_dense_columns(source.values)
            lengths = _dense(source.lengths, torch.int64)
            keep_mask = _dense(source.keep_mask, torch.bool)
            vector = None if source.vector is None else _padded(source.vector)
            feature_weight = None if source.feature_weight is None else _padded(source.feature_weight.mT)
            bias = _dense(source.bias)
        self._held = keys, values, lengths, keep_mask, vector, feature_weight, bias  # the kernels get only addresses
        shared = Shared(
            keys=self._view(keys),
            values=self._view(values),
            lengths=address(lengths),
            keep_mask=address(keep_mask),
            vector=address(vector),
            feature_weight=address(feature_weight),
            bias=address(bias),
            batch=len(keys),
            heads=keys.shape[1] if self._heads else 1,
            source_length=keys.shape[-2],
            key_width=keys.shape[-1],
            value_width=values.shape[-1],
            feature_width=source.feature_width,
            one_tile=source.values is None,
            relu=options.score == "relu",
            scale=options.scale,
        )
        self._shared = shared
        self._flat_shared = (*shared.keys, *shared.values, *shared[2:])
        self._scratch_floats = scratch_floats(
            shared.source_length, shared.key_width, shared.value_width, shared.feature_width
        )
        per_key = 1 if vector is None else _TANH_WORK + shared.feature_width
        self._work = shared.source_length * (shared.key_width * per_key + shared.value_width)
        self._buffers: list[Buffer | None] | None = None

    def _view(self, tensor: Tensor) -> Strided:
        return Strided(tensor.data_ptr(), *strides_of(tensor, 2, self._heads))

    def _launch(self, kernel: Kernel, given: StepFields, *tensors: Tensor | None) -> None:
        """`tensors` are the last of `StepArguments`, from `saved` on."""
        query, features, mask = given
        query = _dense(query)
        rows = query.numel() // query.shape[-1]
        tasks = count_tasks(rows, rows * self._work)
        scratch = self._allocate((tasks * self._scratch_floats,), (1,), torch.float32)
        feature_view = mask_view = _ABSENT
        if features is not None:
            features = features if features.dtype == torch.float32 else features.float()
            feature_view = self._view(features)
        if mask is not None:
            mask_view = Strided._make((mask.data_ptr(), *strides_of(mask, 1, self._heads), 0))
        queries = rows // (self._shared.batch * self._shared.heads)
        own = (rows, queries, tasks, scratch.data_ptr(), query.data_ptr(), *map(address, tensors))
        kernel(tasks, pack_arguments(*self._flat_shared, *feature_view, *mask_view, *own))

    def forward(self, given: StepFields) -> Results:
        options = self._options
        if self._buffers is None:
            shapes = result_shapes(self._source, Step(*given).query, options)
            shapes = shapes if options.save else shapes._replace(saved=None)
            self._buffers = [buffer(shape) for shape in shapes]
        context, weights, saved = [None if wanted is None else self._allocate(*wanted) for wanted in self._buffers]
        self._launch(self._forward_kernel, given, saved, context, weights, None, None, None)
        if options.context_dtype != torch.float32:
            context = _dense(context, options.context_dtype)
            weights = _dense(weights, options.weights_dtype)
        return context, weights, saved

    def backward(
        self, given: StepFields, saved: Tensor | None, upstream: Upstream, need_features: bool
    ) -> StepGradients:
        query, features, _ = given
        like = self._source.keys
        factors = like.new_empty(size=factor_shape(self._source, query, self._options.part))
        grad_query = like.new_empty(size=query.shape)
        grad_features = like.new_empty(size=features.shape) if need_features and features is not None else None
        read = [_dense(tensor) for tensor in (saved, *upstream)]
        self._launch(self._backward_kernel, given, *read, factors, grad_query, grad_features)
        if features is not None:
            grad_features = _dense(grad_features, features.dtype)
        return _dense(grad_query, query.dtype), grad_features, factors

    def additive_gradients(self, factors: Tensor) -> AdditiveGradients:
        sizes = self._shared
        factors = factors.contiguous()
        keys = self._source.keys
        vector = self._source.vector
        assert vector is not None
        steps = factors.shape[-2]
        sources = sizes.batch * sizes.heads
        tasks = count_tasks(sources * math.ceil(sizes.source_length / BLOCK), sources * steps * self._work)
        shares = math.ceil(tasks / sources)
        grad_keys = factors.new_empty(keys.shape)
        scratch = factors.new_empty(tasks, self._scratch_floats)
        partials = factors.new_empty(*keys.shape[:-2], shares, 1 + padded(sizes.feature_width), padded(sizes.key_width))
        tensors = map(address, (scratch, factors, grad_keys, partials))
        arguments = replay.pack_arguments(*self._flat_shared, steps, shares, tasks, *tensors, partials.stride(-3))
        replay.additive_gradients(tasks, arguments)
        sums = partials[..., : 1 + sizes.feature_width, : sizes.key_width].sum((0, -3))
        grad_feature_weight = (sums[..., 1:, :].mT * vector[..., None]).contiguous() if sizes.feature_width else None
        return AdditiveGradients(grad_keys, sums[..., 0, :].contiguous(), grad_feature_weight)


BACKEND = NumbaAttention  # the name that both packages of kernels share
