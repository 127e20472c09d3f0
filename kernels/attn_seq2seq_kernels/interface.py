"""What every backend takes and gives."""

from collections.abc import Collection
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .rows import FactorRow, factor_row, saved_row

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# The GPU's kernels hold whole rows in registers, which bounds both of these. Neither bound has been timed.
MAX_WIDTH = 4096
MAX_FEATURES = 64
# The layer sweep in docs/benchmarks.md times weights on both sides of these two sizes, on one thread of a CPU.
LARGE_WEIGHT = 1 << 18  # elements, from which the CPU's thin products can beat a BLAS
UNCACHED_WEIGHT = 1 << 21  # elements, from which they clearly beat it for a single row
CHECKSUM_BLOCK = 4096  # bytes; a page, so that the key stays in the first level of cache
MOST_THIN_ROWS = 64  # the most that the layer sweep times


class KernelError(RuntimeError):
    """A kernel could not be compiled or launched."""


class Source(NamedTuple):
    """What the steps of a loop share. A backend gets it checked, batch first, on one device.

    With heads, the keys and values have H after B, and each parameter of the score starts with H.
    """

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
    def has_heads(self) -> bool:
        return self.keys.dim() == 4

    @property
    def feature_width(self) -> int:
        return 0 if self.feature_weight is None else self.feature_weight.shape[-1]

    @property
    def factor_row(self) -> FactorRow:
        return factor_row(self.keys.shape[-2], self.keys.shape[-1], self.summed.shape[-1], self.feature_width)


class Step(NamedTuple):
    """What one step brings. With heads, each has H after B; a mask may still be (B,S) or (B,1,S)."""

    query: Tensor  # (B,K) or (B,N,K); but see `weights`
    features: Tensor | None = None  # (B,S,F) or (B,N,S,F), following the query
    keep_mask: Tensor | None = None  # (B,S), (B,1,S) or (B,N,S)

    @property
    def weights(self) -> Tensor:
        """The part "sum" has no query. Its weights, (B,S) or (B,N,S), take that place, as does their gradient."""
        return self.query


class Options(NamedTuple):
    score: str  # "dot", "tanh" or "relu"
    scale: float
    context_dtype: torch.dtype
    weights_dtype: torch.dtype | None  # None: the weights are not wanted
    save: bool = True  # whether a backward step may follow
    part: str = "attend"  # or a half of that: "scores", which come in place of the weights, or "sum"


# Every step makes these, and a named tuple costs the host about as much as allocating a tensor.
StepFields = tuple[Tensor, Tensor | None, Tensor | None]  # those of a `Step`
Results = tuple[Any, Any, Any]  # context, weights, and what is saved for backward; None for what a part does not give
Upstream = tuple[Tensor | None, Tensor | None]  # the gradients of the context and of the weights
StepGradients = tuple[Tensor, Tensor | None, Tensor]  # the query's, the features', and factors in fp32 or better


class ResultShapes(NamedTuple):
    context: tuple[int, ...] | None
    weights: tuple[int, ...] | None
    saved: tuple[int, ...] | None


class AdditiveGradients(NamedTuple):
    keys: Tensor
    vector: Tensor
    feature_weight: Tensor | None


def source_for(source: Source, part: str) -> Source:
    """Without what that part does not read. To the sum, the values are the keys."""
    if part == "sum":
        return Source(source.summed, lengths=source.lengths, keep_mask=source.keep_mask)
    if source.bias is not None:
        return source.replace(bias=source.bias.contiguous() if part == "scores" else None)
    return source


def result_shapes(source: Source, query: Tensor, options: Options) -> ResultShapes:
    """As the kernels give them. The scores save a copy of themselves, and the sum nothing."""
    leading, (source_length, value_width) = query.shape[:-1], source.summed.shape[-2:]
    context, weights = (*leading, value_width), (*leading, source_length)
    if options.part != "attend":
        return ResultShapes(None, weights, weights) if options.part == "scores" else ResultShapes(context, None, None)
    saved = (*leading, saved_row(source_length, value_width).width)
    return ResultShapes(context, None if options.weights_dtype is None else weights, saved)


def factor_shape(source: Source, query: Tensor, part: str) -> tuple[int, ...]:
    """(B,N,width) or (B,H,N,width). The scores leave a whole `rows.FactorRow`, and the sum [grad_context | weights]."""
    row, queries = source.factor_row, query.shape[-2] if query.dim() == source.keys.dim() else 1
    return (*source.keys.shape[:-2], queries, row.features - row.grad_context if part == "sum" else row.width)


def strides_of(tensor: Tensor | None, trailing: int, has_heads: bool) -> tuple[int, ...]:
    """(batch, head, query, and the trailing axes' strides). An axis that is absent or broadcast has 0."""
    if tensor is None:
        return (0,) * (3 + trailing)
    strides, count = tensor.stride(), tensor.dim() - trailing
    leading = [stride if size > 1 else 0 for size, stride in zip(tensor.shape[:count], strides, strict=False)]
    if not has_heads:
        leading.insert(1, 0)
    return (*leading, *[0] * (3 - len(leading)), *strides[count:])


class Backend(Protocol):
    """Attention on one kind of processor, made from (a source, the options) and, for kernels, an `allocation.Allocate`.

    Every `forward` of one instance gets a step of the same shapes, strides and dtypes, so it may plan once. Its
    `backward` steps have the same shapes and dtypes too, but any strides.
    """

    def forward(self, given: StepFields) -> Results: ...

    def backward(
        self, given: StepFields, saved: Tensor | None, upstream: Upstream, need_features: bool
    ) -> StepGradients: ...

    def additive_gradients(self, factors: Tensor) -> AdditiveGradients:
        """From the factors (B, steps, width), or (B, H, steps, width), of many steps."""


State = tuple[Tensor, ...]  # a recurrent cell's, each part (B,H); the first is the hidden state


class GateGradients(NamedTuple):
    from_input: Tensor
    from_hidden: Tensor
    state: tuple[Any, ...]  # through the gates alone; None for a part that they do not read


class ThinProduct(Protocol):
    """Multiplies a few rows by a large weight, unseen by autograd."""

    def suits(self, rows: Tensor, weight: Tensor) -> bool: ...

    def row_counts(self, weight: Tensor) -> Collection[int]: ...

    def row_counts_for(self, outputs: int, inputs: int) -> Collection[int]: ...

    def forward(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor: ...

    def backward(self, grad: Tensor, weight: Tensor) -> Tensor: ...


class Gates(Protocol):
    """A cell's gates on one kind of processor. They get its two affine maps' results, each (B, gates * H)."""

    def forward(self, from_input: Tensor, from_hidden: Tensor, state: State) -> State: ...

    def backward(self, from_input: Tensor, from_hidden: Tensor, state: State, upstream: State) -> GateGradients: ...
