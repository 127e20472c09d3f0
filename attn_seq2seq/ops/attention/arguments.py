"""Attention's arguments: checked, and put in the backends' terms."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attn_seq2seq_kernels.interface import Source, Step

from ..checks import floating, shape, tensor
from ..modes import can_read
from .scores import Additive, Dot

Lengths = Tensor | Sequence[int]


def keys_and_values(keys: Tensor, values: Tensor | None, batch_first: bool, name: str = "keys") -> tuple[int, int]:
    """Returns (B, S)."""
    axes = "B,S" if batch_first else "S,B"
    floating(name, keys)
    if keys.dim() != 3:
        hint = "; rank 4 is reserved for heads" if keys.dim() == 4 else ""
        raise ValueError(f"{name} must have shape ({axes},K), got {tuple(keys.shape)}{hint}")
    if values is not None:
        floating("values", values, keys.device)
        if values.dim() != 3 or values.shape[:2] != keys.shape[:2]:
            raise ValueError(
                f"values must have shape ({axes},V) with ({axes}) = {tuple(keys.shape[:2])} as in keys, "
                f"got {tuple(values.shape)}"
            )
    return (keys.shape[0], keys.shape[1]) if batch_first else (keys.shape[1], keys.shape[0])


def score(value: Any, width: int, device: torch.device) -> None:
    if isinstance(value, Dot):
        return
    if not isinstance(value, Additive):
        raise TypeError(f"score must be Dot() or Additive(...), got {value!r}")
    floating("vector", value.vector, device)
    shape("vector", value.vector, {"(K,)": (width,), "(1,K)": (1, width)})
    if value.bias is not None:
        floating("bias", value.bias, device)
        if value.bias.numel() != 1:
            raise ValueError(f"bias must have one element, got shape {tuple(value.bias.shape)}")
    if value.feature_weight is not None:
        floating("feature_weight", value.feature_weight, device)
        if value.feature_weight.dim() != 2 or value.feature_weight.shape[0] != width:
            got = tuple(value.feature_weight.shape)
            raise ValueError(f"feature_weight must have shape (K,F) with K = {width}, got {got}")


def scale(value: Any) -> float:
    if not isinstance(value, (float, int, numbers.Real, torch.SymFloat)):
        raise TypeError(f"scale must be a number, got {type(value).__name__}; to learn one, multiply the query by it")
    if not torch.compiler.is_compiling() and not math.isfinite(value):
        raise ValueError(f"scale must be finite, got {value}")
    return float(value)


def lengths(value: Lengths | None, batch: int, source_length: int, device: torch.device) -> Tensor | None:
    """The lengths as a contiguous int32 or int64 tensor on `device`."""
    if value is None:
        return None
    if not isinstance(value, Tensor):
        try:
            value = torch.tensor(value, device="cpu", dtype=None if len(value) else torch.int64)
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"lengths must be a tensor or a list of integers, got {value!r}") from error
    if value.dtype.is_floating_point or value.dtype.is_complex or value.dtype == torch.bool:
        raise TypeError(f"lengths must be integers, got {value.dtype}")
    shape("lengths", value, {"(B,)": (batch,)})
    if can_read(value) and batch:
        listed = value.tolist()
        if min(listed) < 0 or max(listed) > source_length:
            raise ValueError(f"lengths must lie in 0..S = 0..{source_length}, got {min(listed)}..{max(listed)}")
    if value.device != device:
        if value.is_cpu and _capturing(device):
            raise ValueError(f"lengths is on the host, which a CUDA graph cannot replay; pass a tensor on {device}")
        value = value.to(device, non_blocking=value.is_cpu)
    return (value if value.dtype in (torch.int32, torch.int64) else value.long()).contiguous()


def _capturing(device: torch.device) -> bool:
    if device.type != "cuda" or torch.compiler.is_compiling():
        return False
    return torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()


def _boolean(mask: Any, device: torch.device) -> None:
    tensor("keep_mask", mask, device)
    if mask.dtype != torch.bool:
        raise TypeError(f"keep_mask must be torch.bool, True where attention is allowed; got {mask.dtype}")


def source_mask(mask: Tensor | None, batch: int, source_length: int, device: torch.device) -> Tensor | None:
    """The mask as contiguous (B,S)."""
    if mask is None:
        return None
    _boolean(mask, device)
    shape("keep_mask", mask, {"(B,S)": (batch, source_length), "(B,1,S)": (batch, 1, source_length)})
    return (mask if mask.dim() == 2 else mask.squeeze(1)).contiguous()


def step(given: Step, source: Source, batch_first: bool) -> None:
    """`source` is batch first already."""
    query, (batch, source_length, width) = given.query, source.keys.shape
    floating("query", query, source.keys.device)
    if query.dim() not in (2, 3) or query.shape[-1] != width or query.shape[0 if batch_first else -2] != batch:
        raise ValueError(
            f"query must have shape (B,K) or {'(B,N,K)' if batch_first else '(N,B,K)'} with batch B = {batch} "
            f"and width K = {width} as in keys, got {tuple(query.shape)}"
        )
    leading: dict[str, tuple[int, ...]] = {"B": (batch,)}
    if query.dim() == 3:
        leading["B,N"] = (batch, query.shape[1 if batch_first else 0])
    if given.keep_mask is not None:
        _boolean(given.keep_mask, query.device)
        options = {"B": (batch,), "B,1": (batch, 1), **leading}
        shape("keep_mask", given.keep_mask, {f"({axes},S)": (*sizes, source_length) for axes, sizes in options.items()})
    if given.features is None and source.feature_weight is not None:
        raise ValueError("the score has a feature_weight, so every step needs features; pass zeros at the first")
    if given.features is not None:
        if source.feature_weight is None:
            raise ValueError("features were given, but the score has no feature_weight to project them")
        floating("features", given.features, query.device)
        tail = (source_length, source.feature_width)
        shape("features", given.features, {f"({axes},S,F)": (*sizes, *tail) for axes, sizes in leading.items()})


def with_query_axis(given: Step, batch_first: bool) -> Step:
    """A step of several queries per source: batch first, with features for each query."""
    query, features = given.query if batch_first else given.query.transpose(0, 1), given.features
    if features is not None and features.dim() == query.dim():
        features = features.unsqueeze(1).expand(-1, query.shape[1], -1, -1)
    return Step(query, features, given.keep_mask)


def dtypes(dtype: torch.dtype, same: dict[str, Tensor | None], same_or_fp32: dict[str, Tensor | None]) -> None:
    """Outside autocast, the inputs have the keys' dtype; parameters and features may also be fp32."""
    for group in (same, same_or_fp32):
        for name, value in group.items():
            if value is None or value.dtype == dtype or (group is same_or_fp32 and value.dtype == torch.float32):
                continue
            raise TypeError(f"{name} is {value.dtype} but keys are {dtype}; cast one, or run under torch.autocast")


def index(value: Tensor | Sequence[int], batch: int) -> Tensor:
    """Indices into the batch, or a boolean mask over it."""
    if isinstance(value, (list, tuple, range)):
        value = torch.tensor(value, dtype=None if len(value) else torch.int64)
    if not isinstance(value, Tensor) or value.dtype not in (torch.int32, torch.int64, torch.bool):
        got = value.dtype if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(f"index must be a slice or a tensor of int32, int64 or bool, got {got}")
    if value.dtype == torch.bool:
        shape("index", value, {"(B,)": (batch,)})
    elif value.dim() != 1:
        raise ValueError(f"index must be one-dimensional, got shape {tuple(value.shape)}")
    elif can_read(value) and len(value) and not -batch <= value.min() <= value.max() < batch:
        raise IndexError(f"index must pick from {batch} sources, got {int(value.min())}..{int(value.max())}")
    return value
