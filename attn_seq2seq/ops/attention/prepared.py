"""Prepare a memory under one set of modes, and check and plan each step the first time that its layout is seen."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from attn_seq2seq_kernels.interface import Options, Source, Step, StepFields

from .. import backends, gate
from ..deferred import Slots
from ..gate import needs_plain_ops
from ..loops import Loop
from ..modes import sum_dtype
from . import arguments, reference
from .autograd import Bound
from .compiled import OperatorBackend
from .factors import StepPlan, differentiable
from .source import choose_backend, load_backend, prepare, select, swap_batch_and_positions

Rows = tuple[int, int] | None  # the range of sources that a slice of a memory covers; None for all


class AttentionSettings(NamedTuple):
    score: str
    scale: float
    batch_first: bool
    backend: str


Settings = AttentionSettings  # the name in memories that earlier releases pickled


class Prepared:
    """`Prepared` holds a memory's source for one loop and one set of modes. Its slices share this, and so its slots.

    What is `asked` of a step is "attend", "context" for that without the weights, "scores" or "sum".
    """

    def __init__(
        self, settings: AttentionSettings, source: Source, autocast: torch.dtype | None, loop: Loop | None
    ) -> None:
        if autocast is None:
            parameters = {"vector": source.vector, "feature_weight": source.feature_weight}
            arguments.dtypes(source.keys.dtype, {"values": source.values}, parameters)
        self._source = source if settings.batch_first else swap_batch_and_positions(source)
        self._settings = settings
        self._autocast = autocast
        self._loop = loop
        self._dtype = autocast or source.keys.dtype
        self._by_backend: dict[str | None, tuple[Source, Slots]] = {}
        self._bounds: dict[object, list[tuple[gate.CheckedLayouts, Bound]]] = {}  # the latest first
        self.single_rank = source.keys.dim() - 1  # of one query per source

    def for_backend(self, name: str | None) -> tuple[Source, Slots]:
        if name not in self._by_backend:
            source = prepare(self._source, name, self._dtype)
            if not gate.source_fits(source):
                raise ValueError("the keys, values, masks or score were given other shapes after their memory was made")
            self._by_backend[name] = (
                source,
                Slots(differentiable(source), self._loop, (source.lengths, source.keep_mask)),
            )
        return self._by_backend[name]

    def check(self, step: Step, asked: str, rows: Rows) -> Options:
        settings = self._settings
        dtype = self._dtype
        source = attended(self._source, rows)
        if asked == "sum":
            arguments.weights(step.weights, source)
            return Options("dot", 1.0, dtype, None, torch.is_grad_enabled(), asked)
        arguments.step(step, source, settings.batch_first)
        if self._autocast is None:
            arguments.dtypes(dtype, {"query": step.query}, {"features": step.features})
        if asked == "scores":  # in half precision they would overflow
            return Options(settings.score, settings.scale, dtype, sum_dtype(dtype), torch.is_grad_enabled(), asked)
        weights_dtype = None if asked == "context" else dtype if self._autocast is None else torch.float32
        return Options(settings.score, settings.scale, dtype, weights_dtype, torch.is_grad_enabled())

    def arrange(self, step: Step, asked: str) -> Step:
        """Return a checked step laid out as the backends take it."""
        if step.query.dim() == self.single_rank or asked == "sum":
            return step
        return arguments.with_query_axis(step, self._settings.batch_first)

    def as_given(self, context: Tensor | None, weights: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        if not self._settings.batch_first and context is not None and context.dim() == 3:
            context = context.transpose(0, 1)
        return context, weights

    def choose(self, query: Tensor) -> str:
        return choose_backend(self._settings.backend, self._source, self._dtype, query)

    def bound_for(self, given: StepFields, asked: str, rows: Rows) -> Bound | None:
        """Get or build the `Bound` for this step's layout. Return None if no kernel may read the step's tensors."""
        query, features, keep_mask = given
        tensors = [query]
        if features is not None:
            tensors.append(features)
        if keep_mask is not None:
            tensors.append(keep_mask)
        kind = asked, rows, features is None
        for checked, bound in self._bounds.get(kind, ()):
            if checked.covers(tensors):
                return bound
        if not gate.is_ordinary(query) or not gate.admits(query.device, features, keep_mask):
            return None
        bound = self.bind(Step(*given), asked, rows)
        self._bounds.setdefault(kind, []).insert(0, (gate.CheckedLayouts(tensors), bound))
        return bound

    def bind(self, step: Step, asked: str, rows: Rows) -> Bound:
        options = self.check(step, asked, rows)
        name = self.choose(self.arrange(step, asked).query)
        return Bound(
            StepPlan(load_backend, name, options, None if rows is None else slice(*rows)), *self.for_backend(name)
        )

    def refused(self, step: Step, asked: str, rows: Rows) -> Sequence[Tensor | None]:
        """Run a step that no kernel may read on plain ops. A named kernel backend raises for a wrapper subclass."""
        options = self.check(step, asked, rows)
        step = self.arrange(step, asked)
        if backends.resolve(self._settings.backend) in ("numba", "triton"):
            name = self.choose(step.query)
            for argument, tensor in (*self._source._asdict().items(), *step._asdict().items()):
                if gate.is_wrapper(tensor):
                    raise TypeError(
                        f"backend={name!r} cannot read {argument}, a {type(tensor).__name__} with no storage of its "
                        "own; use 'auto', which runs plain PyTorch on it"
                    )
        return self._by_formula(step, options, rows)

    def _by_formula(self, step: Step, options: Options, rows: Rows) -> Sequence[Tensor | None]:
        source, _ = self.for_backend(None)
        return self.as_given(*reference.as_a_backend(attended(source, rows), step, options))

    def trace(self, step: Step, asked: str, rows: Rows) -> Sequence[Tensor | None]:
        """Run a step under a tracer, which gets our operators, or plain ops on the eager backend."""
        options = self.check(step, asked, rows)
        step = self.arrange(step, asked)
        name = "eager" if needs_plain_ops() or gate.has_subclass(*self._source, *step) else self.choose(step.query)
        if name == "eager":
            return self._by_formula(step, options, rows)
        source, slots = self.for_backend(name)
        slot = None if rows else slots.take(options.part)
        context, weights, _ = OperatorBackend(name, attended(source, rows), options).forward(step, slot)
        return self.as_given(context, weights)


def attended(source: Source, rows: Rows) -> Source:
    return source if rows is None else select(source, slice(*rows))
