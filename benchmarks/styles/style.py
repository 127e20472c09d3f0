"""What every style's builder returns."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

SCORES = "scores"
WEIGHTED_SUM = "weighted sum"
KEY_PROJECTION = "key projection"  # of unchanged keys, repeated at every step

BOTH_HALVES = frozenset({SCORES, WEIGHTED_SUM})
ALL_PARTS = BOTH_HALVES | {KEY_PROJECTION}


class Style(NamedTuple):
    model: nn.Module
    inputs: tuple[Any, ...]  # the encoder's outputs come first, and no other floating input has over two axes
    run: Callable[..., tuple[Tensor, ...]]  # (model, *inputs) -> its floating outputs
    attention: str  # the module or method that a user would name
    parts: frozenset[str]  # what that holds that can be fused or hoisted


def call(model: nn.Module, *inputs: Any) -> tuple[Tensor, ...]:
    return model(*inputs)


def falling_lengths(batch: int, longest: int) -> Tensor:
    """Evenly spread from full to half."""
    return torch.linspace(longest, longest / 2, batch).ceil().long()


def padding_mask(lengths: Tensor, source: int) -> Tensor:
    """(B,S), true at padding."""
    return torch.arange(source, device=lengths.device) >= lengths[:, None]
