"""What the launchers take and give. The eager backend speaks the same terms."""

from typing import NamedTuple

import torch
from torch import Tensor

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
MAX_WIDTH = 4096
MAX_FEATURES = 64


class KernelError(RuntimeError):
    """Triton could not compile or launch a kernel."""


class Step(NamedTuple):
    """The tensors of one attention step: checked, batch first, on one device."""

    query: Tensor  # (B,K) or (B,N,K)
    keys: Tensor  # (B,S,K)
    values: Tensor | None  # (B,S,V); None means the keys
    vector: Tensor | None  # (K,), for the additive scores
    feature_weight: Tensor | None  # (K,F)
    features: Tensor | None  # (B,S,F) or (B,N,S,F), following the query
    lengths: Tensor | None  # (B,)
    keep_mask: Tensor | None  # (B,S)
    step_mask: Tensor | None  # (B,1,S) or (B,N,S)


class Options(NamedTuple):
    score: str  # "dot", "tanh" or "relu"
    scale: float
    context_dtype: torch.dtype
    weights_dtype: torch.dtype | None  # None: the weights are not wanted


def saved_width(source_length: int, value_width: int) -> int:
    """Floats that the forward kernel keeps per query: [scores | context | peak | 1/total]."""
    return source_length + value_width + 2


def factor_widths(
    source_length: int, key_width: int, value_width: int, feature_width: int
) -> tuple[int, int, int, int, int]:
    """Floats that a backward step leaves per query: [query | dScores | dContext | weights | features].

    The gradient of everything that the steps share follows from these factors.
    """
    return key_width, source_length, value_width, source_length, source_length * feature_width


def value_width_of(factor_width: int, source_length: int, key_width: int, feature_width: int) -> int:
    """The value width that gives a row of factors this width."""
    return factor_width - sum(factor_widths(source_length, key_width, 0, feature_width))
