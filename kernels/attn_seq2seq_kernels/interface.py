"""What every backend takes and gives."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .rows import FactorRow, factor_row

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
MAX_WIDTH = 4096
MAX_FEATURES = 64


class KernelError(RuntimeError):
    """A kernel could not be compiled or launched."""


class Source(NamedTuple):
    """What the steps of a loop share. A backend gets it checked, batch first, on one device."""

    keys: Tensor  # (B,S,K)
    values: Tensor | None = None  # (B,S,V); None means the keys
    vector: Tensor | None = None  # (K,), for the additive scores
    feature_weight: Tensor | None = None  # (K,F)
    bias: Tensor | None = None  # one element
    lengths: Tensor | None = None  # (B,)
    keep_mask: Tensor | None = None  # (B,S)

    def replace(self, **changes: Tensor | None) -> "Source":
        """Not `_replace`, whose result torch 2.11 cannot return from a compiled function."""
        return Source(**{**self._asdict(), **changes})

    @property
    def summed(self) -> Tensor:
        """What the weights sum: the values, or the keys."""
        return self.keys if self.values is None else self.values

    @property
    def feature_width(self) -> int:
        return 0 if self.feature_weight is None else self.feature_weight.shape[-1]

    @property
    def factor_row(self) -> FactorRow:
        return factor_row(self.keys.shape[-2], self.keys.shape[-1], self.summed.shape[-1], self.feature_width)


class Step(NamedTuple):
    """What one step brings."""

    query: Tensor  # (B,K) or (B,N,K)
    features: Tensor | None = None  # (B,S,F) or (B,N,S,F), following the query
    keep_mask: Tensor | None = None  # (B,S), (B,1,S) or (B,N,S)


class Options(NamedTuple):
    score: str  # "dot", "tanh" or "relu"
    scale: float
    context_dtype: torch.dtype
    weights_dtype: torch.dtype | None  # None: the weights are not wanted
    save: bool = True  # whether a backward step may follow


class Results(NamedTuple):
    context: Tensor
    weights: Tensor | None
    saved: Tensor | None  # for the same backend's backward step


class Upstream(NamedTuple):
    """The gradients of a step's results."""

    context: Tensor | None
    weights: Tensor | None


class StepGradients(NamedTuple):
    query: Tensor
    features: Tensor | None
    factors: Tensor  # (B,N,width): a `rows.FactorRow` per query, in fp32 or better


class AdditiveGradients(NamedTuple):
    keys: Tensor
    vector: Tensor
    feature_weight: Tensor | None


class Backend(Protocol):
    """Attention on one kind of processor, made from (a source, the options).

    Every `forward` of one instance gets a step of the same shapes, strides and dtypes, so it may plan once. Its
    `backward` steps have the same shapes too, but hooks may have changed the rest.
    """

    def forward(self, step: Step) -> Results: ...

    def backward(self, step: Step, saved: Tensor, upstream: Upstream, need_features: bool) -> StepGradients: ...

    def additive_gradients(self, factors: Tensor) -> AdditiveGradients:
        """From the factors (B, steps, width) of many steps."""


State = tuple[Tensor, ...]  # a recurrent cell's, each part (B,H); the first is the hidden state


class GateGradients(NamedTuple):
    from_input: Tensor
    from_hidden: Tensor
    state: State  # through the gates alone


class Gates(Protocol):
    """A cell's gates on one kind of processor. They get its two affine maps' results, each (B, gates * H)."""

    def forward(self, from_input: Tensor, from_hidden: Tensor, state: State) -> State: ...

    def backward(self, from_input: Tensor, from_hidden: Tensor, state: State, upstream: State) -> GateGradients: ...
