"""`AttentionMemory`: the encoder's side of attention, built once and queried at every decoder step."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_seq2seq_kernels.interface import Options, Source, Step

from .. import backends
from ..deferred import Loop, PerLoop, Slots
from ..modes import is_traced, needs_plain_ops
from . import arguments, reference
from .arguments import Lengths
from .autograd import Bound
from .compiled import Compiled
from .factors import Call, differentiable
from .scores import DOT, Additive, Score
from .source import choose_backend, load_backend, prepare, select, swap_batch_and_positions


class _Settings(NamedTuple):
    score: str
    scale: float
    batch_first: bool
    backend: str


class _Prepared:
    """What a memory keeps while the modes stay the same. Its slices share it, and so they share slots."""

    def __init__(self, source: Source, autocast: torch.dtype | None, loop: Loop | None) -> None:
        if autocast is None:
            parameters = {"vector": source.vector, "feature_weight": source.feature_weight}
            arguments.dtypes(source.keys.dtype, {"values": source.values}, parameters)
        self.source, self.autocast, self.dtype, self._loop = source, autocast, autocast or source.keys.dtype, loop
        self.bounds: dict[object, Bound] = {}  # by the layout of a step
        self._by_backend: dict[str | None, tuple[Source, Slots]] = {}

    def for_backend(self, name: str | None) -> tuple[Source, Slots]:
        if name not in self._by_backend:
            source = prepare(self.source, name, self.dtype)
            self._by_backend[name] = source, Slots(differentiable(source), self._loop)
        return self._by_backend[name]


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
        batch, source_length = arguments.keys_and_values(keys, values, batch_first)
        arguments.score(score, keys.shape[2], keys.device)
        additive = score if isinstance(score, Additive) else None
        name = "dot" if additive is None else additive.activation
        settings = _Settings(name, arguments.scale(scale), batch_first, backends.check_name(backend))
        source = Source(
            keys=keys,
            values=None if values is keys else values,
            vector=None if additive is None else additive.vector,
            feature_weight=None if additive is None else additive.feature_weight,
            bias=None if additive is None else additive.bias,
            lengths=arguments.lengths(lengths, batch, source_length, keys.device),
            keep_mask=arguments.source_mask(keep_mask, batch, source_length, keys.device),
        )
        self._hold(settings, source)

    def _hold(
        self,
        settings: _Settings,
        source: Source,
        per_loop: PerLoop[_Prepared] | None = None,
        rows: tuple[int, int] | None = None,
    ) -> "AttentionMemory":
        self._settings, self._source, self._rows = settings, source, rows
        self._per_loop = PerLoop("AttentionMemory", source._asdict()) if per_loop is None else per_loop
        return self

    @property
    def shape(self) -> tuple[int, int]:
        """(B, S), whatever the layout."""
        sizes = self._source.keys.shape
        batch, source_length = (sizes[0], sizes[1]) if self._settings.batch_first else (sizes[1], sizes[0])
        return batch if self._rows is None else self._rows[1] - self._rows[0], source_length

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
        step = Step(query, features, keep_mask)
        if is_traced():
            return self._attend_traced(step, need_weights, self._per_loop.get_traced(self._prepare))
        prepared = self._per_loop.get(self._prepare)
        try:  # a step that is laid out as an earlier one needs no check and no plan
            layout: Any = (query.shape, query.stride(), query.dtype, query.device, need_weights, self._rows)
            if features is not None or keep_mask is not None:
                layout = (layout, _layout(features), _layout(keep_mask))
        except (AttributeError, TypeError):
            layout = None  # the checks will say which is not a tensor
        bound = prepared.bounds.get(layout)
        if bound is None:
            _, bound = self._bind(step, need_weights, prepared)
            prepared.bounds[layout] = bound
        if query.dim() == 2:
            return bound.run(step)  # type: ignore[no-any-return]
        return self._as_given(*bound.run(arguments.with_query_axis(step, self._settings.batch_first)))

    def select(self, index: slice | Tensor | Sequence[int]) -> "AttentionMemory":
        """The memory of some sources: a slice, which copies nothing, or indices to drop, reorder or repeat by."""
        selection, settings = object.__new__(AttentionMemory), self._settings
        if isinstance(index, slice):
            rows = range(*(self._rows or (self.shape[0],)))[index]
            if rows.step == 1:
                return selection._hold(settings, self._source, self._per_loop, (rows.start, rows.start + len(rows)))
            index = list(range(self.shape[0])[index])
        source = self._attended(self._batch_first_source())
        source = select(source, arguments.index(index, source.keys.shape[0]))
        return selection._hold(settings, source if settings.batch_first else swap_batch_and_positions(source))

    def _batch_first_source(self) -> Source:
        return self._source if self._settings.batch_first else swap_batch_and_positions(self._source)

    def _attended(self, source: Source) -> Source:
        return source if self._rows is None else select(source, slice(*self._rows))

    def _prepare(self, autocast: torch.dtype | None, loop: Loop | None) -> _Prepared:
        return _Prepared(self._batch_first_source(), autocast, loop)

    def _check(self, step: Step, need_weights: bool, prepared: _Prepared) -> tuple[Step, Options]:
        """The step and the options, in the backends' terms."""
        settings, dtype = self._settings, prepared.dtype
        arguments.step(step, self._attended(prepared.source), settings.batch_first)
        if prepared.autocast is None:
            arguments.dtypes(dtype, {"query": step.query}, {"features": step.features})
        weights_dtype = None if not need_weights else dtype if prepared.autocast is None else torch.float32
        options = Options(settings.score, settings.scale, dtype, weights_dtype, torch.is_grad_enabled())
        return step if step.query.dim() == 2 else arguments.with_query_axis(step, settings.batch_first), options

    def _bind(self, step: Step, need_weights: bool, prepared: _Prepared) -> tuple[Step, Bound]:
        step, options = self._check(step, need_weights, prepared)
        name = choose_backend(self._settings.backend, prepared.source, prepared.dtype, step.query)
        call = Call(load_backend, name, options, self._rows and slice(*self._rows))
        return step, Bound(call, *prepared.for_backend(name))

    def _attend_once(self, step: Step, need_weights: bool) -> tuple[Tensor, Tensor | None]:
        """A step that has no loop, and so nothing to keep or defer."""
        prepared = self._per_loop.get_once(self._prepare)
        if is_traced():
            return self._attend_traced(step, need_weights, prepared)
        step, bound = self._bind(step, need_weights, prepared)
        return self._as_given(*bound.run(step))

    def _attend_traced(self, step: Step, need_weights: bool, prepared: _Prepared) -> tuple[Tensor, Tensor | None]:
        """Under a trace, which keeps what it needs of a plan. On the eager backend a compiler gets plain ops."""
        step, options = self._check(step, need_weights, prepared)
        name = "eager"
        if not needs_plain_ops():
            name = choose_backend(self._settings.backend, prepared.source, prepared.dtype, step.query)
        source, slots = prepared.for_backend(None if name == "eager" else name)
        if name == "eager":
            return self._as_given(*reference.as_a_backend(self._attended(source), step, options))
        slot = slots.take() if self._rows is None else None
        results = Compiled(name, self._attended(source), options).forward(step, slot)
        return self._as_given(results.context, results.weights)

    def _as_given(self, context: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor | None]:
        return context if self._settings.batch_first or context.dim() == 2 else context.transpose(0, 1), weights


def _layout(tensor: Tensor | None) -> object:
    return None if tensor is None else (tensor.shape, tensor.stride(), tensor.dtype, tensor.device)
