"""The attention modules share one interface, and keep nothing of a batch on the module:

memory = attention.memory(encoder_outputs, lengths=lengths)       # once per batch of sources
context, weights, history = attention(query, memory, history)     # once per step; history starts as None
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from attn_seq2seq_kernels.interface import Source

from ..ops import backends, checks
from ..ops.attention import arguments, reference
from ..ops.attention.arguments import Lengths
from ..ops.attention.memory import AttentionMemory
from ..ops.attention.scores import DOT, Additive, Score
from . import layers

Attended = tuple[Tensor, Tensor, Tensor | None]


class Attention(nn.Module):
    """The attention modules derive from this. The encoder outputs are the values, so the context has their width."""

    key: nn.Linear | None

    def __init__(self, query_size: int, encoder_size: int, key: nn.Linear | None, scale: float, backend: str) -> None:
        super().__init__()
        self.query_size = query_size
        self.encoder_size = encoder_size
        self.scale = arguments.scale(scale)
        self.backend = backends.check_name(backend)
        self.key = key

    @property
    def has_history(self) -> bool:
        """True if a step depends on the weights of earlier steps."""
        return False

    def memory(
        self,
        encoder_outputs: Tensor,
        *,
        lengths: Lengths | None = None,
        keep_mask: Tensor | None = None,
        batch_first: bool = True,
    ) -> AttentionMemory:
        """Project the keys, once for all steps. The arguments are those of `AttentionMemory`."""
        batch, source_length = arguments.keys_and_values(encoder_outputs, None, batch_first, "encoder_outputs")
        if encoder_outputs.shape[2] != self.encoder_size:
            raise ValueError(f"encoder_outputs must have width {self.encoder_size}, got {tuple(encoder_outputs.shape)}")
        keys = encoder_outputs
        if self.key is not None:
            lengths = arguments.lengths(lengths, batch, source_length, keys.device)
            keep_mask = arguments.source_mask(keep_mask, batch, source_length, keys.device)
            source = Source(keys if batch_first else keys.transpose(0, 1), lengths=lengths, keep_mask=keep_mask)
            keep = reference.source_mask(source)
            if keep is not None:  # NaN in padding would otherwise reach the projection's gradient
                keys = torch.where((keep if batch_first else keep.T)[..., None], keys, 0.0)
            if layers.is_plain(self.key, nn.Linear):
                layers.check_whole(self.key, "the attention's key layer")
            keys = self.key(keys)
        keys, score = self._score(keys)
        return AttentionMemory(
            keys,
            encoder_outputs,
            score=score,
            scale=self.scale,
            lengths=lengths,
            keep_mask=keep_mask,
            batch_first=batch_first,
            backend=self.backend,
        )

    def forward(self, query: Tensor, memory: AttentionMemory, history: Tensor | None = None) -> Attended:
        """Return (context, weights, the history to pass to the next step), for a query (B,Q) or (B,N,Q)."""
        return attend_without_history(query, memory)

    def _score(self, keys: Tensor) -> tuple[Tensor, Score]:
        return keys, DOT


def _attend(memory: AttentionMemory, query: Tensor, features: Tensor | None = None) -> tuple[Tensor, Tensor]:
    result: Any = memory.attend(query, features=features)
    return result[0], result[1]


def attend_without_history(query: Tensor, memory: AttentionMemory) -> Attended:
    return *_attend(memory, query), None


def attend_with_coverage(projected: Tensor, memory: AttentionMemory, history: Tensor | None) -> Attended:
    coverage = projected.new_zeros(memory.shape) if history is None else history
    context, weights = _attend(memory, projected, coverage.unsqueeze(-1))
    return context, weights, weights if history is None else history + weights


def attend_by_location(
    projected: Tensor, memory: AttentionMemory, history: Tensor | None, convolve: Callable[[Tensor], Tensor]
) -> Attended:
    batch, source_length = memory.shape
    seen = projected.new_zeros(batch, 2, source_length) if history is None else history
    features = convolve(seen.flatten(0, -3)).mT.unflatten(0, seen.shape[:-2])
    context, weights = _attend(memory, projected, features)
    cumulative = weights if history is None else history.select(-2, 1) + weights
    return context, weights, torch.stack((weights, cumulative), -2)


class DotAttention(Attention):
    """Dot attention has score = query . encoder_output"""

    def __init__(self, size: int, *, scale: float = 1.0, backend: str = "auto") -> None:
        super().__init__(size, size, None, scale, backend)


class GeneralAttention(Attention):
    """General attention has score = query . (W encoder_output)    (Luong et al., 2015)"""

    def __init__(self, query_size: int, encoder_size: int, *, scale: float = 1.0, backend: str = "auto") -> None:
        super().__init__(query_size, encoder_size, nn.Linear(encoder_size, query_size, bias=False), scale, backend)


class _AdditiveBase(Attention):
    feature: nn.Linear | None

    def __init__(self, query_size: int, encoder_size: int, hidden_size: int, features: int, backend: str) -> None:
        # The hidden layer's bias sits with the keys, where it is added once and not at every step.
        super().__init__(query_size, encoder_size, nn.Linear(encoder_size, hidden_size), 1.0, backend)
        self.query = nn.Linear(query_size, hidden_size, bias=False)
        self.energy = nn.Linear(hidden_size, 1, bias=False)
        self.feature = nn.Linear(features, hidden_size, bias=False) if features else None

    @property
    def has_history(self) -> bool:
        return self.feature is not None

    def _score(self, keys: Tensor) -> tuple[Tensor, Score]:
        energy = layers.folded_linear(self.energy, "the attention's energy layer")
        if self.feature is None:
            return keys, Additive(energy.weight, bias=energy.bias)
        feature = layers.folded_linear(self.feature, "the attention's feature layer")
        keys = keys if feature.bias is None else keys + feature.bias
        return keys, Additive(energy.weight, bias=energy.bias, feature_weight=feature.weight)

    def _project(self, query: Tensor) -> Tensor:
        checks.floating("query", query)
        if query.dim() == 0 or query.shape[-1] != self.query_size:
            raise ValueError(f"query must have width {self.query_size}, got shape {tuple(query.shape)}")
        projected: Tensor = self.query(query)
        return projected


class AdditiveAttention(_AdditiveBase):
    """Additive attention has score = v . tanh(W query + U encoder_output + b)    (Bahdanau et al., 2015)

    With `coverage`, the sum of the earlier steps' weights, times a learned vector, joins that sum
    (See et al., 2017). The history is then the coverage, (B,S) or (B,N,S).
    """

    def __init__(
        self, query_size: int, encoder_size: int, hidden_size: int, *, coverage: bool = False, backend: str = "auto"
    ) -> None:
        super().__init__(query_size, encoder_size, hidden_size, 1 if coverage else 0, backend)

    def forward(self, query: Tensor, memory: AttentionMemory, history: Tensor | None = None) -> Attended:
        projected = self._project(query)
        if self.feature is None:
            return attend_without_history(projected, memory)
        return attend_with_coverage(projected, memory, history)


class LocationAttention(_AdditiveBase):
    """Location attention is additive, and also sees a convolution of the previous and the cumulative weights.

    It follows Chorowski et al. (2015), in Tacotron 2's form. The history is those two, (B,2,S) or (B,N,2,S).
    """

    def __init__(
        self,
        query_size: int,
        encoder_size: int,
        hidden_size: int,
        *,
        filters: int = 32,
        kernel_size: int = 31,
        backend: str = "auto",
    ) -> None:
        if filters < 1 or kernel_size < 1 or kernel_size % 2 == 0:
            raise ValueError(f"filters must be positive and kernel_size odd, got {filters} and {kernel_size}")
        super().__init__(query_size, encoder_size, hidden_size, filters, backend)
        self.convolution = nn.Conv1d(2, filters, kernel_size, padding=kernel_size // 2, bias=False)

    def forward(self, query: Tensor, memory: AttentionMemory, history: Tensor | None = None) -> Attended:
        return attend_by_location(self._project(query), memory, history, self.convolution)
