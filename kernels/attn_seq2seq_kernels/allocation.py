"""Allocating a step's results, at little host time."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Buffer = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # shape, strides, dtype


def buffer(shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Buffer:
    return tuple(shape), tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), dtype


def allocator(like: Tensor) -> Callable[..., Tensor]:
    """A function of a `Buffer`'s parts, which allocates it on `like`'s device.

    Inductor's own allocators skip the dispatcher, which is most of the cost. They serve while no mode wants a say.
    """
    device = like.device

    def through_torch(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    direct = getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}", None)
    if direct is None or torch._C._len_torch_dispatch_stack() or torch.are_deterministic_algorithms_enabled():
        return through_torch
    if not may_be_elsewhere(device):
        return direct  # type: ignore[no-any-return]
    return lambda *parts: (direct if torch._C._cuda_getDevice() == device.index else through_torch)(*parts)


def may_be_elsewhere(device: torch.device) -> bool:
    """Whether the current GPU can be another."""
    return device.type == "cuda" and torch.cuda.device_count() > 1
