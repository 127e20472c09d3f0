"""Multiply the steps' factors out into the gradients of the keys, the values and the score's parameters."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_seq2seq_kernels.interface import Backend, Options, Source, Step, StepFields, Upstream
from attn_seq2seq_kernels.rows import stack_halves, summed_half

from .. import compat, gate
from ..deferred import Handover, join, outer_sum
from ..modes import cast, plain_gradients
from . import reference
from .source import select


class SharedGradients(NamedTuple):
    """This has one entry for each differentiable part of a `Source`: the tensor, its gradient, or a need for one."""

    keys: Any = None
    values: Any = None
    vector: Any = None
    feature_weight: Any = None
    bias: Any = None


def differentiable(source: Source) -> SharedGradients:
    return SharedGradients(source.keys, source.values, source.vector, source.feature_weight, source.bias)


class StepPlan:
    """Like steps share a `StepPlan`: their backend, options and shapes.

    It lives as long as the graph, so it holds no tensors.
    """

    def __init__(self, load: Callable[..., Backend], name: str, options: Options, rows: slice | None = None) -> None:
        self._load = load
        self._name = name
        self.options = options
        self.rows = rows  # the sources that these steps attend to; None for all
        self.source_forms: list[object] | None = None
        self.step_forms: list[object] | None = None

    def expect(self, source: Source, given: StepFields, saved: Tensor | None) -> None:
        """Record the shapes and dtypes that forward has saved, for backward to check."""
        if not compat.is_compiling_autograd():
            self.source_forms = gate.forms(source)
            self.step_forms = gate.forms((*given, saved))

    def load(self, source: Source, whole: bool = False) -> Backend:
        return self._load(self._name, source if whole else self.attended(source), self.options)

    def attended(self, source: Source) -> Source:
        return source if self.rows is None else select(source, self.rows)


class AttentionFactors:
    """Runs attention's backward steps, and holds their `deferred.Factors`.

    Its source is the one that the first step got back from autograd: checked for edits, and through any hooks.
    """

    def __init__(self, saved: Sequence[Any], is_for_one_step: bool = False) -> None:
        self.source = Source(*saved)
        self._is_for_one_step = is_for_one_step
        self._device = self.source.keys.device
        self._stamp: Any = None  # a `gate.Stamp`, once there is a backend
        self._backends: dict[StepPlan, Backend] = {}  # they hold addresses, which are good while the stamp is
        self._checked_layouts: dict[StepPlan, gate.CheckedLayouts] = {}
        self._steps: dict[str, list[tuple[StepPlan, Tensor]]] = {"attend": [], "scores": [], "sum": []}
        self._formed = SharedGradients()  # the sum of what `_add_by_formula` has found

    def add(
        self, plan: StepPlan, given: StepFields, saved: Tensor | None, upstream: Upstream, need_features: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        """Run one backward step and keep its factors. Return the query's and the features' gradients."""
        tensors = [tensor for tensor in (*given, saved, *upstream) if tensor is not None]
        checked = self._checked_layouts.get(plan)  # the modes stay as they are for a whole pass
        is_as_before = checked is not None and checked.covers(tensors) and self._stamp.holds()
        if not (is_as_before or compat.is_compiling_autograd() or self._admits_step(plan, (*given, saved), tensors)):
            return self._add_by_formula(plan, Step(*given), upstream)
        backend = self._backends.get(plan)
        if backend is None:
            backend = self._backends[plan] = plan.load(self.source)
        grad_query, grad_features, factors = backend.backward(given, saved, upstream, need_features)
        self._steps[plan.options.part].append((plan, factors))
        return grad_query, grad_features

    def _admits_step(self, plan: StepPlan, saved: Sequence[Tensor | None], tensors: Sequence[Tensor]) -> bool:
        if not gate.admits_backward(self._device, *tensors) or gate.forms(saved) != plan.step_forms:
            return False
        if not self._admits_source(plan):
            return False
        if not self._is_for_one_step:
            self._checked_layouts[plan] = gate.CheckedLayouts(tensors)
        return True

    def _admits_source(self, plan: StepPlan) -> bool:
        if self._stamp is None or not self._stamp.holds():
            self._backends.clear()
            self._checked_layouts.clear()
            if not gate.admits(self._device, *self.source):
                return False
            self._stamp = gate.Stamp(tensor for tensor in self.source if tensor is not None)
        return gate.forms(self.source) == plan.source_forms

    def _add_by_formula(self, plan: StepPlan, step: Step, upstream: Upstream) -> tuple[Tensor | None, Tensor | None]:
        """Run one backward step on plain ops, since no kernel may read its tensors. Return what `add` does."""

        def attention(query: Tensor, features: Tensor | None, *shared: Any) -> Sequence[Any]:
            source = plan.attended(self.source.replace(**SharedGradients(*shared)._asdict()))
            return reference.as_a_backend(source, Step(query, features, step.keep_mask), plan.options)

        inputs = (step.query, step.features, *differentiable(self.source))
        query, features, *shared = plain_gradients(attention, inputs, upstream)
        self._formed = _add(self._formed, shared)
        return query, features

    def hand_over(self) -> Handover:
        if any(grad is not None for grad in self._formed):
            raise RuntimeError("attention's kernels cannot read a gradient of this step")
        source = self.source
        plans = [plan for steps in self._steps.values() for plan, _ in steps]

        def resume(stacked: Sequence[Tensor]) -> AttentionFactors:
            factors = AttentionFactors(source)
            for plan, steps in zip(plans, stacked, strict=True):
                factors._steps[plan.options.part].append((plan, steps.movedim(0, -3).flatten(-3, -2)))
            return factors

        kind = tuple([(plan.options, repr(plan.rows)) for plan in plans])
        return Handover(kind, [tensor for steps in self._steps.values() for _, tensor in steps], resume)

    def finish(self, needs: Sequence[bool]) -> SharedGradients:
        if not any(self._steps.values()):
            return self._formed
        wanted = SharedGradients(*needs)
        source = self.source
        row = source.factor_row
        dtype = source.keys.dtype
        alone = self._steps["scores"]
        whole = self._steps["attend"]
        scored = self._gather(alone + whole)
        summed = self._gather(self._steps["sum"])
        if source.vector is None and source.values is None:  # one matmul serves both roles
            halves = [] if scored is None else [stack_halves(scored, row)]
            keys = _expand(halves, summed, source.keys.shape[-1], dtype) if wanted.keys else None
            return _add(self._formed, SharedGradients(keys))
        found = SharedGradients() if scored is None else self._score_gradients(scored, wanted)
        if (wanted.keys if source.values is None else wanted.values) and (whole or summed is not None):
            values = _expand([summed_half(scored, row)] if whole else [], summed, source.summed.shape[-1], dtype)
            found = _add(found, SharedGradients(values) if source.values is None else SharedGradients(None, values))
        return _add(self._formed, found)

    def _score_gradients(self, factors: Tensor, wanted: SharedGradients) -> SharedGradients:
        """Return the gradients that flow through the scores. `factors` has the "scores" steps, then the whole ones."""
        source = self.source
        row = source.factor_row
        found = SharedGradients()
        if source.vector is None:
            if wanted.keys:
                found = SharedGradients(
                    _expand([factors[..., : row.grad_context]], None, row.grad_scores, source.keys.dtype)
                )
        elif wanted.keys or wanted.vector or wanted.feature_weight:
            plan, _ = (self._steps["scores"] or self._steps["attend"])[0]
            if not (compat.is_compiling_autograd() or self._admits_source(plan)):
                raise RuntimeError("the keys or the score's parameters were given another shape during backward")
            reusable = plan.rows is None and plan in self._backends
            backend = self._backends[plan] if reusable else plan.load(source, whole=True)
            keys, vector, feature_weight = backend.additive_gradients(factors)
            found = SharedGradients(keys, None, vector, feature_weight)
        if wanted.bias and source.bias is not None:  # a softmax ignores it, so whole steps give exactly zero
            alone = sum(tensor.shape[-2] for _, tensor in self._steps["scores"])
            grads = factors[..., :alone, row.grad_scores : row.grad_context].sum((0, -2, -1))
            found = found._replace(bias=grads.view(source.bias.shape))
        return found

    def _gather(self, steps: list[tuple[StepPlan, Tensor]]) -> Any:
        """Join the steps' factors, if any, as (..., queries, width), with zeros for sources that a step left out."""
        tensors = [tensor for _, tensor in steps]
        if all(plan.rows is None for plan, _ in steps):
            return join(tensors, -2) if steps else None
        queries = [tensor.shape[-2] for tensor in tensors]
        factors = tensors[0].new_zeros(*self.source.keys.shape[:-2], sum(queries), tensors[0].shape[-1])
        for (plan, tensor), target in zip(steps, factors.split(queries, -2), strict=True):
            target[plan.rows or slice(None)] = tensor
        return factors


def _add(left: Sequence[Tensor | None], right: Sequence[Tensor | None]) -> SharedGradients:
    return SharedGradients(*[b if a is None else a if b is None else a + b for a, b in zip(left, right, strict=True)])


def _expand(rows: list[Tensor], more: Tensor | None, width: int, dtype: torch.dtype) -> Tensor:
    """Multiply out rows of [per column | per position], in the keys' dtype: the matmul still sums in fp32."""
    joined = cast(join(rows if more is None else [*rows, more], -2), dtype)
    per_column, per_position = joined.split_with_sizes((width, joined.shape[-1] - width), -1)
    return outer_sum(per_position, per_column)
