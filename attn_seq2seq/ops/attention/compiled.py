"""Register the kernels as `torch.library` operators, which is how they enter a `torch.compile` graph.

An autograd.Function will not do: compiled by torch 2.11, it gets wrong gradients for a tensor passed twice.
An operator takes its records' fields one by one, and gives an empty tensor for an absent result.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.library import custom_op

from attn_seq2seq_kernels.interface import (
    AdditiveGradients,
    Backend,
    Options,
    Results,
    Source,
    Step,
    StepFields,
    StepGradients,
    Upstream,
    factor_shape,
    result_shapes,
)

from .. import gate
from ..deferred import collector_of
from .autograd import Gradients, remember, step_gradients, whole_gradients
from .factors import SharedGradients, StepPlan
from .source import load_backend


class _OperatorArguments(NamedTuple):
    """This regroups an operator's flat arguments into those that all operators start with, and the rest."""

    backend: str
    options: Options
    source: Source
    rest: tuple[Any, ...]

    def load(self) -> Backend:
        gate.require(*self.source, *self.rest)
        return load_backend(self.backend, self.source, self.options)


_OPTIONS_END = 1 + len(Options._fields)
_SOURCE_END = _OPTIONS_END + len(Source._fields)
_LEADING = (
    "str backend, str score, float scale, ScalarType context_dtype, ScalarType? weights_dtype, bool save, str part, "
    "Tensor keys, Tensor? values, Tensor? vector, Tensor? feature_weight, Tensor? bias, Tensor? lengths, "
    "Tensor? keep_mask"
)
_STEP = "Tensor query, Tensor? features, Tensor? step_mask"
_ATTEND = f"{_STEP}, Tensor? slot"
_ATTEND_ARGUMENTS = [argument.split()[1] for argument in f"{_LEADING}, {_ATTEND}".split(", ")]


def _operator(name: str, rest: str) -> Any:
    schema = f"({_LEADING}, {rest}) -> (Tensor, Tensor, Tensor)"
    return custom_op(f"attn_seq2seq::{name}", mutates_args=(), schema=schema)


def _unpack(flat: tuple[Any, ...]) -> _OperatorArguments:
    options = Options(*flat[1:_OPTIONS_END])
    source = Source(*flat[_OPTIONS_END:_SOURCE_END])
    return _OperatorArguments(flat[0], options, source, flat[_SOURCE_END:])


def _filled(results: tuple[Tensor | None, ...]) -> tuple[Tensor, ...]:
    like = next(result for result in results if result is not None)
    return tuple(like.new_empty(0, dtype=torch.float32) if result is None else result for result in results)


@_operator("attend", _ATTEND)  # type: ignore[untyped-decorator]
def attend(*flat: Any) -> tuple[Tensor, ...]:
    given = _unpack(flat)
    *step, _ = given.rest
    return _filled(given.load().forward(Step(*step)))


@attend.register_fake  # type: ignore[untyped-decorator]
def _(*flat: Any) -> tuple[Tensor, ...]:
    _, options, source, (query, *_) = _unpack(flat)
    dtypes = options.context_dtype, options.weights_dtype, torch.float32
    pairs = zip(result_shapes(source, query, options), dtypes, strict=True)
    return _filled(tuple(None if shape is None else query.new_empty(shape, dtype=dtype) for shape, dtype in pairs))


@_operator("attend_backward", f"{_STEP}, Tensor? saved, Tensor? grad_context, Tensor? grad_weights, bool need_features")  # type: ignore[untyped-decorator]
def attend_backward(*flat: Any) -> tuple[Tensor, ...]:
    given = _unpack(flat)
    *step, saved, grad_context, grad_weights, need_features = given.rest
    return _filled(given.load().backward(Step(*step), saved, (grad_context, grad_weights), need_features))


@attend_backward.register_fake  # type: ignore[untyped-decorator]
def _(*flat: Any) -> tuple[Tensor, ...]:
    _, options, source, (query, features, *_, need_features) = _unpack(flat)
    shape = factor_shape(source, query, options.part)
    grad_features = features.new_empty(features.shape) if need_features else None
    factors = query.new_empty(shape, dtype=torch.float32)
    return _filled((query.new_empty(query.shape), grad_features, factors))


@_operator("additive_gradients", "Tensor factors")  # type: ignore[untyped-decorator]
def additive_gradients(*flat: Any) -> tuple[Tensor, ...]:
    given = _unpack(flat)
    keys, vector, feature_weight = _filled(given.load().additive_gradients(*given.rest))
    return keys, *(view.clone(memory_format=torch.contiguous_format) for view in (vector, feature_weight))


@additive_gradients.register_fake  # type: ignore[untyped-decorator]
def _(*flat: Any) -> tuple[Tensor, ...]:
    _, _, source, (factors,) = _unpack(flat)
    keys = source.keys
    assert source.vector is not None
    feature_weight = None if source.feature_weight is None else factors.new_empty(source.feature_weight.shape)
    return _filled(
        AdditiveGradients(keys.new_empty(keys.shape), factors.new_empty(source.vector.shape), feature_weight)
    )


class OperatorBackend:
    """This `interface.Backend` calls the named backend through the operators."""

    def __init__(self, name: str, source: Source, options: Options) -> None:
        self._has_weights = options.weights_dtype is not None
        self._has_features = source.feature_weight is not None
        self._part = options.part
        self._leading = (name, *options._replace(save=True), *source)  # a graph's shapes cannot depend on a plan

    def forward(self, given: StepFields, slot: Tensor | None = None) -> Results:
        context, weights, saved = attend(*self._leading, *given, slot)
        return None if self._part == "scores" else context, weights if self._has_weights else None, saved

    def backward(
        self, given: StepFields, saved: Tensor | None, upstream: Upstream, need_features: bool
    ) -> StepGradients:
        query, features, factors = attend_backward(*self._leading, *given, saved, *upstream, bool(need_features))
        return query, features if need_features else None, factors

    def additive_gradients(self, factors: Tensor) -> AdditiveGradients:
        keys, vector, feature_weight = additive_gradients(*self._leading, factors)
        return AdditiveGradients(keys, vector, feature_weight if self._has_features else None)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    backend, options, source, (*step, slot) = _unpack(inputs)
    _, _, saved = output
    ctx.mark_non_differentiable(saved)
    remember(
        ctx, StepPlan(OperatorBackend, backend, options), source, Step(*step), None if options.part == "sum" else saved
    )
    ctx.collector = collector_of(slot)


def _gradients(
    ctx: Any, grad_context: Tensor | None, grad_weights: Tensor | None, _saved: Tensor | None
) -> tuple[Tensor | None, ...]:
    needs = dict(zip(_ATTEND_ARGUMENTS, ctx.needs_input_grad, strict=True))
    options = ctx.plan.options
    grad_weights = None if options.weights_dtype is None else grad_weights
    upstream = None if options.part == "scores" else grad_context, grad_weights
    if ctx.collector is None:
        shared = SharedGradients(*(needs[name] for name in SharedGradients._fields))
        query, features, shared = whole_gradients(ctx, upstream, Gradients(needs["query"], needs["features"], shared))
    else:
        query, features, _ = step_gradients(ctx, ctx.collector, upstream, needs["features"])
        shared = SharedGradients()
    return tuple(map({"query": query, "features": features, **shared._asdict()}.get, _ATTEND_ARGUMENTS))


attend.register_autograd(_gradients, setup_context=_remember)
