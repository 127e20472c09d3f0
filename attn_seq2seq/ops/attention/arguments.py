"""Check attention's arguments, and convert them to what the backends take."""

import math
import numbers
from collections.abc import Sequence

import torch
from torch import Tensor

from attn_seq2seq_kernels.interface import Source, Step

from ..checks import floating, shape, tensor
from ..modes import can_read, is_capturing
from .scores import Additive, Dot

Lengths = Tensor | Sequence[int]


def keys_and_values(
    keys: Tensor, values: Tensor | None, batch_first: bool, name: str = "keys", heads: bool = False
) -> tuple[int, int]:
    """Check the keys and values, and return (B, S). With `heads`, the keys may also be (B,H,S,K)."""
    axes = "B,S" if batch_first else "S,B"
    floating(name, keys)
    if heads and keys.dim() == 4:
        if not batch_first or keys.shape[1] == 0:
            raise ValueError(
                f"{name} with heads must be (B,H,S,K), with batch_first and H > 0; got {tuple(keys.shape)}"
            )
        axes = "B,H,S"
    elif keys.dim() != 3:
        hint = "; with heads, (B,H,S,K)" if heads else ""
        if keys.dim() == 4:
            hint = "; heads are for attend and AttentionMemory"
        raise ValueError(f"{name} must have shape ({axes},K), got {tuple(keys.shape)}{hint}")
    if values is not None:
        floating("values", values, keys.device)
        if values.dim() != keys.dim() or values.shape[:-1] != keys.shape[:-1]:
            raise ValueError(
                f"values must have shape ({axes},V) with ({axes}) = {tuple(keys.shape[:-1])} as in keys, "
                f"got {tuple(values.shape)}"
            )
    return (keys.shape[0], keys.shape[-2]) if batch_first else (keys.shape[1], keys.shape[0])


def score(value: object, keys: Tensor) -> None:
    if isinstance(value, Dot):
        return
    if not isinstance(value, Additive):
        raise TypeError(f"score must be Dot() or Additive(...), got {value!r}")
    width = keys.shape[-1]
    heads = keys.shape[1:-2]
    floating("vector", value.vector, keys.device)
    shape(
        "vector", value.vector, {"(K,)": (width,), "(1,K)": (1, width), **({"(H,K)": (*heads, width)} if heads else {})}
    )
    if value.bias is not None:
        floating("bias", value.bias, keys.device)
        if value.bias.numel() != 1 and not (heads and value.bias.shape == heads):
            per_head = f", or shape (H,) = {tuple(heads)}" if heads else ""
            raise ValueError(f"bias must have one element{per_head}, got shape {tuple(value.bias.shape)}")
    if value.feature_weight is not None:
        floating("feature_weight", value.feature_weight, keys.device)
        got = tuple(value.feature_weight.shape)
        if got[:-1] != (width,) and got[:-1] != (*heads, width):
            per_head = f", or (H,K,F) with H = {heads[0]}" if heads else ""
            raise ValueError(f"feature_weight must have shape (K,F) with K = {width}{per_head}, got {got}")


def scale(value: object) -> float:
    if not isinstance(value, (float, int, numbers.Real, torch.SymFloat)):
        raise TypeError(f"scale must be a number, got {type(value).__name__}; to learn one, multiply the query by it")
    if not torch.compiler.is_compiling() and not math.isfinite(value):
        raise ValueError(f"scale must be finite, got {value}")
    return float(value)


def lengths(value: Lengths | None, batch: int, source_length: int, device: torch.device) -> Tensor | None:
    """Check the lengths, and return them as a contiguous int32 or int64 tensor on `device`."""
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
        if value.is_cpu and not torch.compiler.is_compiling() and is_capturing(device):
            raise ValueError(f"lengths is on the host, which a CUDA graph cannot replay; pass a tensor on {device}")
        # Only CUDA has read the source by the time that such a copy returns.
        value = value.to(device, non_blocking=value.is_cpu and device.type == "cuda")
    return (value if value.dtype in (torch.int32, torch.int64) else value.long()).contiguous()


def _boolean(mask: Tensor, device: torch.device) -> None:
    tensor("keep_mask", mask, device)
    if mask.dtype != torch.bool:
        raise TypeError(f"keep_mask must be torch.bool, True where attention is allowed; got {mask.dtype}")


def source_mask(mask: Tensor | None, batch: int, source_length: int, device: torch.device) -> Tensor | None:
    """Check a memory's mask, and return it as contiguous (B,S)."""
    if mask is None:
        return None
    _boolean(mask, device)
    shape("keep_mask", mask, {"(B,S)": (batch, source_length), "(B,1,S)": (batch, 1, source_length)})
    return (mask if mask.dim() == 2 else mask.squeeze(1)).contiguous()


def _leading(
    name: str, value: Tensor, source: Source, last: tuple[str, int], batch_first: bool
) -> dict[str, tuple[int, ...]]:
    """Check a query or weights. Return its leading axes: without the queries' axis, and with it if it has one."""
    floating(name, value, source.keys.device)
    axes = "B,H" if source.has_heads else "B"
    sizes = tuple(source.keys.shape[:-2])
    rank = source.keys.dim()
    got = tuple(value.shape)
    own = got if batch_first or len(got) != 3 else (got[1], got[0], got[2])
    if len(own) not in (rank - 1, rank) or own[: rank - 2] != sizes or own[-1] != last[1]:
        several = f"({axes},N,{last[0]})" if batch_first else f"(N,B,{last[0]})"
        heads = f", H = {sizes[1]} heads" if source.has_heads else ""
        raise ValueError(
            f"{name} must have shape ({axes},{last[0]}) or {several} with batch B = {sizes[0]}{heads} "
            f"and {'width' if last[0] == 'K' else 'length'} {last[0]} = {last[1]} as in keys, got {got}"
        )
    return {axes: sizes} if len(own) < rank else {axes: sizes, f"{axes},N": own[:-1]}


def weights(value: Tensor, source: Source) -> None:
    _leading("weights", value, source, ("S", source.keys.shape[-2]), True)


def step(given: Step, source: Source, batch_first: bool) -> None:
    """Check a step's query, mask and features against a source that is already batch first."""
    batch = source.keys.shape[0]
    source_length, width = source.keys.shape[-2:]
    leading = _leading("query", given.query, source, ("K", width), batch_first)
    if given.keep_mask is not None:
        _boolean(given.keep_mask, source.keys.device)
        whole = list(leading)[-1]
        options = {"B": (batch,), "B,1": (batch, 1), whole: leading[whole]}
        shape("keep_mask", given.keep_mask, {f"({axes},S)": (*sizes, source_length) for axes, sizes in options.items()})
    if given.features is None and source.feature_weight is not None:
        raise ValueError("the score has a feature_weight, so every step needs features; pass zeros at the first")
    if given.features is not None:
        if source.feature_weight is None:
            raise ValueError("features were given, but the score has no feature_weight to project them")
        floating("features", given.features, source.keys.device)
        tail = (source_length, source.feature_width)
        shape("features", given.features, {f"({axes},S,F)": (*sizes, *tail) for axes, sizes in leading.items()})


def with_query_axis(given: Step, batch_first: bool) -> Step:
    """Return a step of several queries per source as batch first, with features for each query."""
    query = given.query if batch_first else given.query.transpose(0, 1)
    features = given.features
    if features is not None and features.dim() == query.dim():
        features = features.unsqueeze(-3).expand(*query.shape[:-1], -1, -1)
    return Step(query, features, given.keep_mask)


def dtypes(dtype: torch.dtype, same: dict[str, Tensor | None], same_or_fp32: dict[str, Tensor | None]) -> None:
    """Check, outside autocast, that the inputs have the keys' dtype. Parameters and features may also be fp32."""
    for group in (same, same_or_fp32):
        for name, value in group.items():
            if value is None or value.dtype == dtype or (group is same_or_fp32 and value.dtype == torch.float32):
                continue
            raise TypeError(f"{name} is {value.dtype} but keys are {dtype}; cast one, or run under torch.autocast")


def index(value: Tensor | Sequence[int], batch: int) -> Tensor:
    """Check indices into the batch, or a boolean mask over it, and return them as a tensor."""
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
