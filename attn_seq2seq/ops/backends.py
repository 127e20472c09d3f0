"""The backends, and the choice between them."""

import functools
import math
import os
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_seq2seq_kernels.interface import (
    DTYPES,
    MAX_FEATURES,
    MAX_WIDTH,
    KernelError,
    Options,
    Step,
    saved_width,
)

from . import eager, eager_additive, eager_gru, reference
from .modes import cast

NAMES = ("auto", "eager", "triton")
ENVIRONMENT_VARIABLE = "ATTN_SEQ2SEQ_BACKEND"


class Backend(NamedTuple):
    """One interface, so that the autograd code is written once. `attn_seq2seq_kernels` documents it."""

    forward: Callable[..., tuple[Tensor, Tensor | None, Tensor | None]]
    backward: Callable[..., tuple[Tensor, Tensor | None]]
    additive_gradients: Callable[..., tuple[Tensor, Tensor, Tensor | None]]
    gru_forward: Callable[..., Tensor]
    gru_backward: Callable[..., tuple[Tensor, Tensor, Tensor]]


EAGER = Backend(eager.forward, eager.backward, eager_additive.shared_gradients, eager_gru.forward, eager_gru.backward)
_obstacles: dict[torch.device, str | None] = {}  # why a GPU cannot run the kernels; None when it can


def check_name(name: str, source: str = "backend") -> str:
    if name not in NAMES:
        raise ValueError(f"{source} must be 'auto', 'eager' or 'triton', got {name!r}")
    return name


def choose(requested: str, device: torch.device, dtype: torch.dtype, width: int = 1, features: int = 0) -> str:
    """The backend to use: "eager", "triton", or "auto" for the kernels with eager behind them."""
    if check_name(requested) == "auto":
        requested = check_name(os.environ.get(ENVIRONMENT_VARIABLE) or "auto", ENVIRONMENT_VARIABLE)
    if requested == "eager" or (requested == "auto" and not _is_gpu(device)):
        return "eager"
    if dtype not in DTYPES or width > MAX_WIDTH or features > MAX_FEATURES:
        if requested == "auto":
            return "eager"
        raise ValueError(
            f"backend='triton' takes float32, float16 or bfloat16, widths up to {MAX_WIDTH} and up to "
            f"{MAX_FEATURES} features; got {dtype}, width {width} and {features} features"
        )
    # In a compiled graph the question is left to `load`, when the graph runs.
    if requested == "auto" and not torch.compiler.is_compiling() and obstacle(device):
        return "eager"
    return requested


def load(name: str) -> Backend:
    return EAGER if name == "eager" else _kernels() if name == "triton" else _GUARDED


def obstacle(device: torch.device) -> str | None:
    """Why this GPU cannot run the kernels, if it cannot. Warns the first time."""
    if device not in _obstacles:
        _obstacles[device] = None
        try:
            _kernels()
            major, minor = _capability(device)
            if major < 8:
                _give_up(device, f"its compute capability is {major}.{minor}, and the kernels need 8.0")
        except RuntimeError as error:
            _give_up(device, str(error))
    return _obstacles[device]


def _is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def _capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


@functools.cache
def _kernels() -> Backend:
    try:
        from attn_seq2seq_kernels.gpu import attention, gru
    except ImportError as error:
        raise KernelError(f"the kernels need Triton, which could not be imported: {error}") from error
    return Backend(attention.forward, attention.backward, attention.additive_gradients, gru.forward, gru.backward)


def _give_up(device: torch.device, cause: str) -> None:
    _obstacles[device] = cause
    warnings.warn(
        f"attn_seq2seq is running eager PyTorch on {device}: {cause}. "
        "With no C compiler, torch itself may also need TORCH_DISABLE_NATIVE_JIT=1.",
        RuntimeWarning,
        stacklevel=2,
    )


def _guard(name: str, substitute: Callable[..., Any]) -> Callable[..., Any]:
    """A kernel may fail to compile at its first use, which can be in the middle of a loop or of a backward pass."""

    def guarded(first: Step | Tensor, *rest: Any) -> Any:
        device = first.device if isinstance(first, Tensor) else first.keys.device
        if not obstacle(device):
            try:
                return getattr(_kernels(), name)(first, *rest)
            except KernelError as error:
                _give_up(device, str(error))
        return substitute(first, *rest)

    return guarded


def _all_masks_as_step_mask(step: Step) -> Step:
    """Keys that were meant for the kernels still hold their padding, and the eager backend must know."""
    return step._replace(lengths=None, keep_mask=None, step_mask=reference.kept_positions(step))


def _substitute_forward(step: Step, options: Options, _save: bool) -> tuple[Tensor, Tensor | None, Tensor]:
    context, weights, _ = eager.forward(_all_masks_as_step_mask(step), options, False)
    shape = (*context.shape[:-1], saved_width(step.keys.shape[1], context.shape[-1]))
    # Only its shape is needed: the backward pass that follows is the substitute too, and recomputes.
    return context, weights, context.new_full(shape, math.nan, dtype=torch.float32)


def _substitute_backward(step: Step, options: Options, _saved: Tensor, *rest: Any) -> tuple[Tensor, Tensor | None]:
    step = _all_masks_as_step_mask(step)
    weights: Any = eager.forward(step, options, True)[2]
    grad_query, grad_features = eager.backward(step, options, weights, *rest)
    features_dtype = step.query.dtype if step.features is None else step.features.dtype
    return cast(grad_query, step.query.dtype), cast(grad_features, features_dtype)


def _substitute_additive_gradients(step: Step, *rest: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    grad_keys, grad_vector, grad_feature_weight = eager_additive.shared_gradients(step, *rest)
    return cast(grad_keys, step.keys.dtype), grad_vector, grad_feature_weight


_SUBSTITUTES = Backend(
    _substitute_forward, _substitute_backward, _substitute_additive_gradients, eager_gru.forward, eager_gru.backward
)
_GUARDED = Backend(*map(_guard, Backend._fields, _SUBSTITUTES))
