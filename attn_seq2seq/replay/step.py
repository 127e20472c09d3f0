"""Replay one step forward and backward, as one autograd node."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..ops import compat, gate
from ..ops.deferred import factors_of
from ..ops.modes import is_capturing, without_autocast
from . import checking
from .backward import BackwardGraph
from .capture import UnreplayableError
from .copies import CopyPlan, RepeatedComparison
from .forward import ForwardGraph
from .recompute import add_stash_gradient, recomputed_gradients
from .shared import LoopTensors
from .shared_gradients import ReplayFactors

_MAX_BACKWARD_GRAPHS = 8  # for one shape. Not measured: a loop needs one for its last step and one for the others
Gradients = list[Tensor | None]


def mode_obstacle() -> str | None:
    """Say why no graph may replace the step's own ops now, or return None if one may."""
    if compat.any_mode_is_on() and (gate.is_traced() or gate.ops_are_counted()):
        return "a compiler, a transform or a mode must see its ops"
    if torch.is_anomaly_enabled():
        return "anomaly detection must see its ops"
    return None


def reason_for(error: Exception) -> str:
    if isinstance(error, UnreplayableError):
        return str(error)
    first_line = str(error).strip().partition("\n")[0].rstrip(".")
    return f"it could not be captured ({type(error).__name__}: {first_line})"


class GraphedStep:
    """A `GraphedStep` replays a forward graph, and its backward graphs, on one loop's shared tensors."""

    def __init__(self, loop: LoopTensors, graph: ForwardGraph, slot: Tensor | None) -> None:
        self.loop = loop
        self.graph = graph
        self.collector = None if slot is None else slot.grad_fn  # None if no shared tensor needs a gradient
        self.draws = graph.run.findings.draws
        self._workspace = loop.workspace
        self._has_checked_addresses_in = -1  # the number of a backward pass

    def forward(
        self, copy_plan: CopyPlan, varying: Sequence[Tensor], comparison: RepeatedComparison | None = None
    ) -> tuple[Tensor, ...]:
        """Replay the step, and return its results, followed by the stash if there is one."""
        graph = self.graph
        workspace = self._workspace
        with workspace.lock:
            self.loop.load(graph.steady, graph.steady_number)
            if comparison is None:
                copy_plan.run(varying, graph.copy_in.buffers)
            else:
                comparison.run(copy_plan, varying, graph.copy_in.buffers)
            graph.replay()
            workspace.log.replays += 1
            return graph.copy_out()

    def backward(
        self,
        upstream: Sequence[Tensor | None],
        present: tuple[int, ...],
        stash: Tensor,
        random_state: torch.Generator | None,
        factors: ReplayFactors,
    ) -> Gradients:
        """Return the varying inputs' gradients, and leave the shared tensors' to `factors`.

        `present` has the indices of the results that have gradients.
        """
        given: list[Any] = [*map(upstream.__getitem__, present), stash]
        with self._workspace.lock:
            graph = self._backward_graph(present, given)
            copy_plan = None if graph is None else graph.copy_plan_for(given)
            if graph is not None and copy_plan is not None and graph.is_checked:
                return self._replay(graph, copy_plan, given, factors)
            grads, of_shared = recomputed_gradients(self.loop, self.graph, stash, random_state, upstream)
            if graph is not None and copy_plan is not None:
                self._check(graph, copy_plan, given, grads, of_shared)
            factors.add(of_shared)
            return grads

    def _replay(
        self, graph: BackwardGraph, copy_plan: CopyPlan, given: Sequence[Tensor], factors: ReplayFactors
    ) -> Gradients:
        self.loop.load(self.graph.steady, self.graph.steady_number)
        found = graph.replay(copy_plan, given, factors.next_row(graph.plan))
        self._workspace.log.replays += 1
        grads: Gradients = [None] * len(self.graph.run.varying)
        for at, grad in zip(graph.places, found, strict=False):
            grads[at] = grad
        return grads

    def _backward_graph(self, present: tuple[int, ...], given: Sequence[Tensor]) -> BackwardGraph | None:
        """Get or capture the backward graph. Return None if this step must be run again on plain ops."""
        workspace = self._workspace
        if torch.is_grad_enabled() or workspace.is_closed or self.loop.trace in workspace.log.refusals:
            return None
        number = compat.backward_pass_number()
        if number != self._has_checked_addresses_in or number < 0:
            if mode_obstacle() or is_capturing(workspace.device) or self.graph.steady.have_moved():
                return None
            self._has_checked_addresses_in = number
        backwards = self.graph.backwards
        if present not in backwards and len(backwards) < _MAX_BACKWARD_GRAPHS and gate.admits(workspace.device, *given):
            self.loop.load(self.graph.steady, self.graph.steady_number)
            try:
                backwards[present] = BackwardGraph(workspace, self.graph, present, given)
            except Exception as error:  # plain ops raise it again if it is the step's own
                workspace.log.refuse(self.loop.trace, reason_for(error))
        return backwards.get(present)

    def _check(
        self,
        graph: BackwardGraph,
        copy_plan: CopyPlan,
        given: Sequence[Tensor],
        of_varying: Gradients,
        of_shared: dict[int, Tensor],
    ) -> None:
        """Compare a replay with these gradients from plain ops."""
        workspace = self._workspace
        factors = ReplayFactors(self.loop, most_steps=1)
        with without_autocast(workspace.device.type):
            found = self._replay(graph, copy_plan, given, factors)
            found += map(factors.totals().get, self.loop.differentiable)
        wanted = [*of_varying, *map(of_shared.get, self.loop.differentiable)]
        if not checking.are_finite(wanted):  # a loss scaler's overflow proves nothing, so a later step is checked
            return
        if checking.gradients_agree(found, wanted, self.graph.autocast):
            graph.note_checked()
        else:
            workspace.log.refuse(self.loop.trace, "its replay gave other gradients than its own ops")


def token_for(step: GraphedStep) -> Tensor:
    """Return an empty tensor that holds the step. Nodes save it, so a backward pass frees the batch and the graphs."""
    token = torch.empty(0, device="cpu")
    vars(token)["step"] = step
    return token


@compat.without_wrappers
class ReplayedStep(torch.autograd.Function):
    """This autograd node replays a step on (token, copy plan), a slot and the inputs. Its last result is the stash."""

    @staticmethod
    def forward(ctx: Any, first: tuple[Any, CopyPlan], slot: Tensor | None, *varying: Tensor) -> tuple[Tensor, ...]:
        token, copy_plan = first
        step: GraphedStep = token.step
        graph = step.graph
        if step.draws:
            ctx.random_state = step.loop.workspace.stream.random_state()
        results = step.forward(copy_plan, varying)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(results[-1], token)
        if graph.constant:
            ctx.mark_non_differentiable(*[results[at] for at in graph.constant])
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        *upstream, grad_stash = grads
        present = tuple([at for at, grad in enumerate(upstream) if grad is not None])
        if not present and grad_stash is None:
            return (None,) * len(ctx.needs_input_grad)
        stash, token = ctx.saved_tensors
        step: GraphedStep = token.step
        if present:
            if step.collector is None:
                factors = ReplayFactors(step.loop, most_steps=1)
            else:
                factors = factors_of(step.collector, ReplayFactors, step.loop)
            found = step.backward(upstream, present, stash, ctx.random_state if step.draws else None, factors)
        else:
            found = [None] * len(step.graph.run.varying)
        if grad_stash is not None:
            add_stash_gradient(found, grad_stash, step.graph)
        return None, None, *found
