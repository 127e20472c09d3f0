"""Check a tensor argument's type, device and shape. Each error names the argument and what it needs."""

import torch
from torch import Tensor

_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def tensor(name: str, value: object, device: torch.device | None = None) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device}, but must be on {device} with the other inputs")


def floating(name: str, value: Tensor, device: torch.device | None = None) -> None:
    tensor(name, value, device)
    if value.dtype not in _FLOATS:
        raise TypeError(f"{name} must be floating point (float16, bfloat16, float32 or float64), got {value.dtype}")


def shape(name: str, value: Tensor, allowed: dict[str, tuple[int, ...]]) -> None:
    for expected in allowed.values():
        if value.dim() == len(expected) and value.shape == expected:
            return
    options = " or ".join(f"{label} = {tuple(expected)}" for label, expected in allowed.items())
    raise ValueError(f"{name} must have shape {options}, got {tuple(value.shape)}")
