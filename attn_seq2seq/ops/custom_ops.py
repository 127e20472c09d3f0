"""The kernels as `torch.library` operators, which is how they enter a `torch.compile` graph.

An autograd.Function will not do: compiled by torch 2.11, it gets wrong gradients for a tensor passed twice.
Operators cannot return None, so an absent result is an empty tensor.
"""

from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from attn_seq2seq_kernels.interface import Options, Step, saved_width

from . import backends
from .backends import Backend
from .shared_gradients import widths_of
from .step import Call, gradients, remember

_STEP = (
    "Tensor query, Tensor keys, Tensor? values, Tensor? vector, Tensor? feature_weight, Tensor? features, "
    "Tensor? lengths, Tensor? keep_mask, Tensor? step_mask"
)
_OPTIONS = "str score, float scale, ScalarType context_dtype, ScalarType? weights_dtype"
_THREE = "(Tensor, Tensor, Tensor)"


def _unpack(arguments: tuple[Any, ...]) -> tuple[Step, Options, tuple[Any, ...]]:
    return Step(*arguments[:9]), Options(*arguments[9:13]), arguments[13:]


def _or_empty(result: Tensor | None, like: Tensor) -> Tensor:
    return like.new_empty(0) if result is None else result


def _empty_factors(step: Step) -> Tensor:
    queries = step.query.shape[1] if step.query.dim() == 3 else 1
    return step.query.new_empty((step.query.shape[0], queries, sum(widths_of(step))), dtype=torch.float32)


@custom_op(
    "attn_seq2seq::attend", mutates_args=(), schema=f"({_STEP}, {_OPTIONS}, Tensor? bias, str backend) -> {_THREE}"
)
def attend(*arguments: Any) -> tuple[Tensor, Tensor, Any]:
    step, options, (_, backend) = _unpack(arguments)
    context, weights, saved = backends.load(backend).forward(step, options, True)
    return context, _or_empty(weights, context), saved


@attend.register_fake
def _(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    step, options, _ = _unpack(arguments)
    query, (_, source_length, value_width, _, _) = step.query, widths_of(step)
    leading = query.shape[:-1]
    context = query.new_empty((*leading, value_width), dtype=options.context_dtype)
    weights = None
    if options.weights_dtype is not None:
        weights = query.new_empty((*leading, source_length), dtype=options.weights_dtype)
    saved = query.new_empty((*leading, saved_width(source_length, value_width)), dtype=torch.float32)
    return context, _or_empty(weights, context), saved


@custom_op(
    "attn_seq2seq::attend_backward",
    mutates_args=(),
    schema=f"({_STEP}, {_OPTIONS}, Tensor saved, Tensor? grad_context, Tensor? grad_weights, bool need_features, "
    f"str backend) -> {_THREE}",
)
def attend_backward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    step, options, (saved, grad_context, grad_weights, need_features, backend) = _unpack(arguments)
    factors, upstream = _empty_factors(step), (grad_context, grad_weights)
    grad_query, grad_features = backends.load(backend).backward(step, options, saved, upstream, factors, need_features)
    return grad_query, _or_empty(grad_features, grad_query), factors


@attend_backward.register_fake
def _(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    step, _, (*_, need_features, _) = _unpack(arguments)
    query, features = step.query, step.features
    grad_features = features.new_empty(features.shape) if need_features and features is not None else None
    return query.new_empty(query.shape), _or_empty(grad_features, query), _empty_factors(step)


@custom_op(
    "attn_seq2seq::additive_gradients",
    mutates_args=(),
    schema=f"({_STEP}, str score, Tensor factors, str backend) -> {_THREE}",
)
def additive_gradients(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    score, factors, backend = arguments[9:]
    grad_keys, grad_vector, grad_weight = backends.load(backend).additive_gradients(
        Step(*arguments[:9]), score, factors
    )
    # The launcher's last two results are views of one buffer, which an operator's may not be.
    return grad_keys, grad_vector.clone(), _or_empty(grad_weight, factors).clone()


@additive_gradients.register_fake
def _(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    step, factors = Step(*arguments[:9]), arguments[10]
    weight_shape = 0 if step.feature_weight is None else step.feature_weight.shape
    return step.keys.new_empty(step.keys.shape), factors.new_empty(step.keys.shape[2]), factors.new_empty(weight_shape)


@custom_op("attn_seq2seq::gru_gates", mutates_args=())
def gru_gates(from_input: Tensor, from_hidden: Tensor, hidden: Tensor, backend: str) -> Tensor:
    return backends.load(backend).gru_forward(from_input, from_hidden, hidden).contiguous()


@gru_gates.register_fake
def _(from_input: Tensor, from_hidden: Tensor, hidden: Tensor, backend: str) -> Tensor:
    return hidden.new_empty(hidden.shape)


@custom_op("attn_seq2seq::gru_gates_backward", mutates_args=())
def gru_gates_backward(
    from_input: Tensor, from_hidden: Tensor, hidden: Tensor, upstream: Tensor, backend: str
) -> tuple[Tensor, Tensor, Tensor]:
    *grad_gates, grad_hidden = backends.load(backend).gru_backward(from_input, from_hidden, hidden, upstream)
    return grad_gates[0], grad_gates[1], grad_hidden.contiguous()


@gru_gates_backward.register_fake
def _(
    from_input: Tensor, from_hidden: Tensor, hidden: Tensor, upstream: Tensor, backend: str
) -> tuple[Tensor, Tensor, Tensor]:
    return hidden.new_empty(from_hidden.shape), hidden.new_empty(from_hidden.shape), hidden.new_empty(hidden.shape)


def _traceable(name: str) -> Backend:
    """The named backend, reached through the operators."""

    def forward(step: Step, options: Options, _save: bool) -> tuple[Tensor, Tensor | None, Tensor]:
        context, weights, saved = attend(*step, *options, None, name)
        return context, None if options.weights_dtype is None else weights, saved

    def backward(
        step: Step, options: Options, saved: Tensor, upstream: tuple[Any, Any], factors: Tensor, need_features: bool
    ) -> tuple[Tensor, Tensor | None]:
        grad_query, grad_features, found = attend_backward(*step, *options, saved, *upstream, need_features, name)
        factors.copy_(found)
        return grad_query, grad_features if need_features else None

    def additive(step: Step, score: str, factors: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        grad_keys, grad_vector, grad_weight = additive_gradients(*step, score, factors, name)
        return grad_keys, grad_vector, None if step.feature_weight is None else grad_weight

    return Backend(
        forward,
        backward,
        additive,
        lambda *tensors: gru_gates(*tensors, name),
        lambda *tensors: gru_gates_backward(*tensors, name),
    )


TRACEABLE = {"auto": _traceable("auto"), "triton": _traceable("triton"), "eager": backends.EAGER}


def _remember_attend(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    step, options, (bias, backend) = _unpack(inputs)
    ctx.mark_non_differentiable(output[2])
    remember(ctx, Call(TRACEABLE[backend], options, None if bias is None else bias.shape), step, output[2])


def _attend_gradients(ctx: Any, grad_context: Tensor, grad_weights: Tensor | None, _: Any) -> tuple[Any, ...]:
    if ctx.call.options.weights_dtype is None:
        grad_weights = None
    needs = ctx.needs_input_grad
    found = gradients(ctx, grad_context, grad_weights, (*needs[:6], needs[13]))
    return *found[:6], *(None,) * 7, found[6], None


def _remember_gru(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.backend = inputs[3]


def _gru_gradients(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
    return *gru_gates_backward(*ctx.saved_tensors, upstream, ctx.backend), None


attend.register_autograd(_attend_gradients, setup_context=_remember_attend)
gru_gates.register_autograd(_gru_gradients, setup_context=_remember_gru)
