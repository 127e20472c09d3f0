"""`AttentionMemory` is the encoder's side of attention, built once and queried at every decoder step."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attn_seq2seq_kernels.interface import Source, Step, StepFields

from .. import backends
from ..gate import admits, is_traced
from ..loops import Loop, LoopCache
from . import arguments
from .arguments import Lengths
from .prepared import AttentionSettings, Prepared, Rows, attended
from .scores import DOT, Additive, Score
from .source import select, swap_batch_and_positions


class AttentionMemory:
    """A memory holds encoder outputs, ready to be attended to at every step of a decoder loop.

    The gradient of the keys and values is formed once, after the loop, instead of at every step.

    Args:
        keys: (B,S,K), any strides. With heads (B,H,S,K); the values, queries and results then have H after B too.
        values: (B,S,V). None means the keys.
        score: `Dot()` or `Additive(...)`.
        scale: Multiplies the scores.
        lengths: (B,) integers: a list, or a tensor on any device.
        keep_mask: Boolean (B,S) or (B,1,S). True means attend.
        batch_first: If False, keys and values are (S,B,.), and a 3-D query and its context are (N,B,.).
            Masks, features and weights are always batch first.
        backend: "auto", "eager", "triton" or "numba".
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
        batch, source_length = arguments.keys_and_values(keys, values, batch_first, heads=True)
        arguments.score(score, keys)
        additive = score if isinstance(score, Additive) else None
        name = "dot" if additive is None else additive.activation
        settings = AttentionSettings(name, arguments.scale(scale), batch_first, backends.check_name(backend))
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
        settings: AttentionSettings,
        source: Source,
        loop_cache: LoopCache[Prepared] | None = None,
        rows: Rows = None,
    ) -> "AttentionMemory":
        self._settings = settings
        self._source = source
        self._rows = rows
        self._loop_cache = LoopCache("AttentionMemory", source._asdict()) if loop_cache is None else loop_cache
        return self

    @property
    def shape(self) -> tuple[int, int]:
        """Return the batch size and the source length, (B, S), whatever the layout."""
        sizes = self._source.keys.shape
        batch, source_length = (sizes[0], sizes[-2]) if self._settings.batch_first else (sizes[1], sizes[0])
        return batch if self._rows is None else self._rows[1] - self._rows[0], source_length

    def attend(
        self,
        query: Tensor,
        *,
        keep_mask: Tensor | None = None,
        features: Tensor | None = None,
        need_weights: bool = True,
    ) -> tuple[Tensor, Tensor | None]:
        """Attend to the memory for one decoder step.

        Args:
            query: (B,K), or (B,N,K) for N queries per source.
            keep_mask: (B,S), (B,1,S) or (B,N,S). It applies with the memory's lengths and mask.
            features: (B,S,F) or (B,N,S,F), for a score with a `feature_weight`.
            need_weights: If False, the weights are None.

        Returns:
            The context, (B,V) or (B,N,V), and the weights, (B,S) or (B,N,S).
        """
        return self._run((query, features, keep_mask), "attend" if need_weights else "context")  # type: ignore[no-any-return]

    def scores(self, query: Tensor, *, keep_mask: Tensor | None = None, features: Tensor | None = None) -> Tensor:
        """Return the input of `attend`'s softmax: scaled, with the bias, -inf where masked, and in fp32 or better."""
        _, scores = self._run((query, features, keep_mask), "scores")
        return scores  # type: ignore[no-any-return]

    def weighted_sum(self, weights: Tensor) -> Tensor:
        """Return the context for any weights, (B,S) or (B,N,S). Positions that the memory drops add nothing."""
        context, _ = self._run((weights, None, None), "sum")
        return context  # type: ignore[no-any-return]

    def _sum_of_kept(self, weights: Tensor, keep_mask: Tensor) -> Tensor:
        """Return the context for weights that are zero where this mask is False. Forward reads no values there.

        Unlike the memory's own mask, this one leaves the weights their whole gradient.
        """
        context, _ = self._run((weights, None, keep_mask), "sum")
        return context  # type: ignore[no-any-return]

    def select(self, index: slice | Tensor | Sequence[int]) -> "AttentionMemory":
        """Return the memory of some sources. A slice copies nothing; indices may drop, reorder or repeat sources."""
        selection = object.__new__(AttentionMemory)
        settings = self._settings
        if isinstance(index, slice):
            rows = range(*(self._rows or (self.shape[0],)))[index]
            if rows.step == 1:
                return selection._hold(settings, self._source, self._loop_cache, (rows.start, rows.start + len(rows)))
            index = list(range(self.shape[0])[index])
        source = self._source if settings.batch_first else swap_batch_and_positions(self._source)
        source = select(attended(source, self._rows), arguments.index(index, self.shape[0]))
        return selection._hold(settings, source if settings.batch_first else swap_batch_and_positions(source))

    def _prepare(self, autocast: torch.dtype | None, loop: Loop | None) -> Prepared:
        return Prepared(self._settings, self._source, autocast, loop)

    def _run(self, given: StepFields, asked: str) -> Any:
        """Return (context, weights) for one step. `Prepared` lists what may be `asked`."""
        if is_traced():
            return self._loop_cache.get_traced(self._prepare).trace(Step(*given), asked, self._rows)
        prepared = self._loop_cache.get(self._prepare)
        bound = None if prepared is None else prepared.bound_for(given, asked, self._rows)
        if prepared is None or bound is None:
            return self._run_once(Step(*given), asked)
        query, _, _ = given
        if query.dim() == prepared.single_rank:
            return bound.run(given)
        return prepared.as_given(*bound.run(prepared.arrange(Step(*given), asked)))

    def _run_once(self, step: Step, asked: str) -> Any:
        """Run a step with nothing cached or deferred, since it has no loop or no kernel may read its tensors."""
        prepared = self._loop_cache.get_once(self._prepare)
        if is_traced():
            return prepared.trace(step, asked, self._rows)
        if not admits(self._source.keys.device, *self._source, *step):
            return prepared.refused(step, asked, self._rows)
        return prepared.as_given(*prepared.bind(step, asked, self._rows).run(prepared.arrange(step, asked)))


def take_apart(memory: AttentionMemory) -> tuple[AttentionSettings, Source]:
    """Return the constants and the tensors of a memory that is not a slice of another."""
    assert memory._rows is None
    return memory._settings, memory._source


def put_together(settings: AttentionSettings, source: Source) -> AttentionMemory:
    """Rebuild a memory from the results of `take_apart`, or from other tensors of the same shapes and dtypes."""
    return object.__new__(AttentionMemory)._hold(settings, source)
