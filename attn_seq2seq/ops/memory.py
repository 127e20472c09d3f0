"""`AttentionMemory`: the encoder's side of attention, built once and queried at every decoder step."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attn_seq2seq_kernels.interface import Options, Step

from . import backends, checks, custom_ops, plain
from .checks import Lengths
from .modes import autocast_dtype, needs_plain_ops
from .per_loop import Mode, Watch
from .scores import DOT, Additive, Score
from .source import Prepared, Source
from .step import Call, apply_step

_MATMUL_QUERIES = 16  # with more dot queries per source than this, matmuls beat a program per query
_TINY_ELEMENTS = 1 << 16  # with fewer key elements than this, a CPU gains nothing from deferring
_ATTRIBUTES = (
    "_score",
    "_scale",
    "_backend",
    "_batch_first",
    "_device_type",
    "_source",
    "_rows",
    "_prepared",
    "_watch",
)


class AttentionMemory:
    """Encoder outputs, ready to be attended to at every step of a decoder loop.

    The gradient of the keys and values is formed once, after the loop, instead of at every step.

    Args:
        keys: (B,S,K), any strides.
        values: (B,S,V). None means the keys.
        score: `Dot()` or `Additive(...)`.
        scale: Multiplies the scores.
        lengths: (B,) integers: a list, or a tensor on any device.
        keep_mask: Boolean (B,S) or (B,1,S). True means attend.
        batch_first: If False, keys and values are (S,B,.), and a 3-D query and its context are (N,B,.).
            Masks, features and weights are always batch first.
        backend: "auto", "eager" or "triton".
    """

    def __init__(
        self,
        keys: Tensor,
        values: Tensor | None = None,
        *,
        score: Score = DOT,
        scale: float = 1.0,
        lengths: Lengths | None = None,
        keep_mask: Tensor | None = None,
        batch_first: bool = True,
        backend: str = "auto",
    ) -> None:
        batch, source_length = checks.keys_and_values(keys, values, batch_first)
        device = keys.device
        checks.score(score, keys.shape[2], device)
        self._score, vector, feature_weight, bias = "dot", None, None, None
        if isinstance(score, Additive):
            self._score, vector, feature_weight, bias = score.activation, score.vector, score.feature_weight, score.bias
        self._scale, self._backend = checks.scale(scale), backends.check_name(backend)
        self._batch_first, self._device_type = batch_first, device.type
        lengths = checks.lengths(lengths, batch, source_length, device)
        keep_mask = checks.source_mask(keep_mask, batch, source_length, device)
        self._hold(Source(keys, None if values is keys else values, vector, feature_weight, bias, lengths, keep_mask))

    def _hold(self, source: Source) -> None:
        self._source = source
        self._rows: slice | None = None
        self._prepared: dict[Mode, Prepared] = {}  # shared with slices of this memory, and so are its slots
        self._selected: dict[Mode, tuple[Prepared, Source]] = {}
        self._watch = Watch("AttentionMemory", zip(source._fields, source, strict=True))

    @property
    def shape(self) -> tuple[int, int]:
        """(B, S), whatever the layout."""
        sizes = self._source.keys.shape
        batch, source_length = (sizes[0], sizes[1]) if self._batch_first else (sizes[1], sizes[0])
        return batch if self._rows is None else self._rows.stop - self._rows.start, source_length

    def attend(
        self,
        query: Tensor,
        *,
        keep_mask: Tensor | None = None,
        features: Tensor | None = None,
        need_weights: bool = True,
    ) -> tuple[Tensor, Tensor | None]:
        """One step.

        Args:
            query: (B,K), or (B,N,K) for N queries per source.
            keep_mask: (B,S), (B,1,S) or (B,N,S). It applies with the memory's lengths and mask.
            features: (B,S,F) or (B,N,S,F), for a score with a `feature_weight`.
            need_weights: If False, the weights are None.

        Returns:
            The context, (B,V) or (B,N,V), and the weights, (B,S) or (B,N,S).
        """
        return self._attend(query, keep_mask, features, need_weights, defer=True)

    def select(self, index: slice | Tensor | Sequence[int]) -> "AttentionMemory":
        """The memory of some sources: a slice, which copies nothing, or indices to drop, reorder or repeat by."""
        selection = object.__new__(AttentionMemory)  # torch 2.11 cannot compile copy.copy
        for name in _ATTRIBUTES:
            setattr(selection, name, getattr(self, name))
        if isinstance(index, slice):
            batch = self._source.keys.shape[0 if self._batch_first else 1]
            rows = range(batch)[self._rows or slice(None)][index]
            if rows.step == 1:
                selection._rows = slice(rows.start, rows.start + len(rows))
                selection._selected = {}
                return selection
            index = list(range(self.shape[0])[index])
        source = self._source if self._batch_first else self._source.batch_first()
        source = source if self._rows is None else source.select(self._rows)
        source = source.select(checks.index(index, source.keys.shape[0]))
        selection._hold(source if self._batch_first else source.batch_first())
        return selection

    def _attend(
        self, query: Tensor, keep_mask: Tensor | None, features: Tensor | None, need_weights: bool, defer: bool
    ) -> tuple[Tensor, Tensor | None]:
        traced, compiling = needs_plain_ops(), torch.compiler.is_compiling()
        prepared, step, options = self._resolve(query, keep_mask, features, need_weights, traced, compiling)
        bias, queries = prepared.source.bias, step.query.shape[1] if step.query.dim() == 3 else 1
        if traced or _plain_is_best(prepared.backend, step, queries, compiling):
            context, weights = plain.attention(step, options, finite=not (traced or compiling) and prepared.is_finite)
            if bias is not None:  # ties the bias in, with a gradient of exactly zero
                context = context + bias.flatten()[:0].sum().to(context.dtype)
        elif compiling:
            context, weights, _ = custom_ops.attend(*step, *options, bias, prepared.backend)
            weights = weights if need_weights else None
        elif torch.is_grad_enabled():
            slot = prepared.take_slot(queries) if defer and prepared.needs_gradient else None
            backend = backends.load(prepared.backend)
            if slot is None:
                call = Call(backend, options, prepared.bias_shape)
            else:
                call = Call(backend, options, prepared.bias_shape, slot.shape, self._rows)
            context, weights = apply_step(step, call, slot, bias)
        else:
            context, weights, _ = backends.load(prepared.backend).forward(step, options, False)
        return context if self._batch_first or context.dim() == 2 else context.transpose(0, 1), weights

    def _resolve(
        self,
        query: Tensor,
        keep_mask: Tensor | None,
        features: Tensor | None,
        need_weights: bool,
        traced: bool,
        compiling: bool,
    ) -> tuple[Prepared, Step, Options]:
        """Check a step's arguments, and put them in the backends' terms."""
        autocast = None if self._source.keys.dtype == torch.float64 else autocast_dtype(self._device_type)
        if traced or compiling:  # nothing made under a trace may outlive it
            prepared = self._prepare(autocast, traced)
            source = prepared.source if self._rows is None else prepared.source.select(self._rows)
        else:
            prepared, source = self._cached(autocast)

        query = checks.query(query, source.keys, self._batch_first)
        if keep_mask is not None:
            keep_mask = checks.step_mask(keep_mask, query, source.keys.shape[1])
        if features is not None or source.feature_weight is not None:
            features = checks.features(features, source.feature_weight, query, source.keys.shape[1])
        dtype = prepared.dtype
        if autocast is None and (query.dtype != dtype or features is not None):
            checks.dtypes(dtype, {"query": query}, {"features": features})
        options = prepared.with_weights if need_weights else prepared.without_weights
        return prepared, source.step(query, features, keep_mask), options

    def _prepare(self, autocast: torch.dtype | None, traced: bool) -> Prepared:
        source = self._source if self._batch_first else self._source.batch_first()
        return Prepared(source, self._score, self._scale, self._backend, autocast, traced)

    def _cached(self, autocast: torch.dtype | None) -> tuple[Prepared, Source]:
        key = self._watch.mode(autocast)
        if key not in self._selected:
            if key not in self._prepared:
                self._prepared[key] = self._prepare(autocast, traced=False)
            prepared = self._prepared[key]
            self._selected[key] = (
                prepared,
                prepared.source if self._rows is None else prepared.source.select(self._rows),
            )
        return self._selected[key]


def _plain_is_best(backend: str, step: Step, queries: int, compiling: bool) -> bool:
    if step.query.numel() == 0:
        return True
    if backend == "triton":
        return False
    if backend == "auto":
        return step.vector is None and queries > _MATMUL_QUERIES
    return compiling or (step.vector is None and step.keys.is_cpu and step.keys.numel() < _TINY_ELEMENTS)
