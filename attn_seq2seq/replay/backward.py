"""Capture and replay a step's backward pass, for one shape and one set of results that have gradients."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops import gate
from . import compat
from .buffers import TensorLayout
from .capture import UnreplayableError
from .copies import CopyIn, CopyOut, CopyPlan, copy_once
from .forward import ForwardGraph, autocast_without_cache
from .inspection import Inspector, OpFindings
from .shared_gradients import GradientPlan, distinct_factors
from .workspace import Workspace


class BackwardRun(NamedTuple):
    """A `BackwardRun` holds what one backward run on static buffers leaves. None of it lies in the graphs' pool."""

    places: list[int]  # of the varying inputs that get a gradient
    grads: list[Tensor]
    plan: GradientPlan
    findings: OpFindings


class BackwardGraph:
    """A `BackwardGraph` warms up and captures a step's backward pass. Load the loop's steady tensors first."""

    def __init__(
        self, workspace: Workspace, forward: ForwardGraph, present: Sequence[int], given: Sequence[Tensor]
    ) -> None:
        """Capture the pass. `given` is the gradients of the results at the indices `present`, then the stash."""
        assert forward.run.stash is not None
        layouts = map(TensorLayout.contiguous, given[:-1])
        workspace.sum_for(None)  # the rehearsal adds to the sums
        with torch.inference_mode(False), torch.no_grad(), autocast_without_cache(workspace.device, None):
            upstream = [workspace.arena.take(("upstream", at), x) for at, x in zip(present, layouts, strict=True)]
            self._copy_in = CopyIn([*upstream, forward.run.stash])
            self._copy_in(given)
            rehearsed = workspace.stream.rehearse(lambda: _run(workspace, forward, present, upstream))
            graph, self._run = workspace.capture(lambda: _run(workspace, forward, present, upstream))
        if self._run.places != rehearsed.places or self._run.plan is not rehearsed.plan:
            raise UnreplayableError("its backward pass did other work when it was captured than when it was rehearsed")
        self.places, grads, self.plan, _ = self._run
        self._replay = graph.replay
        self._copy_out = CopyOut([*grads, self.plan.row], [TensorLayout.of(grad) for grad in grads])
        self._checked_layouts: tuple[gate.CheckedLayouts, CopyPlan] | None = None
        self._checked = workspace.log.checked
        self._kind = forward.kind, tuple(present), tuple(self.places)

    @property
    def is_checked(self) -> bool:
        """True if a replay of this graph, or of the same pass at another shape, has agreed with plain ops."""
        return self._kind in self._checked

    def note_checked(self) -> None:
        self._checked.add(self._kind)

    def copy_plan_for(self, given: Sequence[Tensor]) -> CopyPlan | None:
        """Return the plan that copies these gradients in, or None if no kernel may read them."""
        upstream = given[:-1]  # the stash is ours
        if self._checked_layouts is not None and self._checked_layouts[0].covers(upstream):
            return self._checked_layouts[1]
        if not gate.admits(self.plan.row.device, *upstream):
            return None
        self._checked_layouts = gate.CheckedLayouts(upstream), self._copy_in.plan_for(given)
        return self._checked_layouts[1]

    def replay(self, copy_plan: CopyPlan, given: Sequence[Tensor], row: Tensor) -> Sequence[Tensor]:
        """Return the gradients of the inputs at `places`, and then `row`, which receives the step's factors."""
        copy_plan.run(given, self._copy_in.buffers)
        self._replay()
        return self._copy_out(row)


def _run(workspace: Workspace, forward: ForwardGraph, present: Sequence[int], upstream: list[Tensor]) -> BackwardRun:
    run = forward.run
    leaves = [*run.varying, *run.shared]
    wanted = [at for at, leaf in enumerate(leaves) if leaf.requires_grad]
    edges: list[Any] = [run.edges[at] for at in present]
    inspector = Inspector(workspace.device, constants=run.findings.constants)
    run.sites.start_collecting()
    try:
        with inspector:
            found = torch.autograd.grad(edges, [leaves[at] for at in wanted], upstream, True, allow_unused=True)
    finally:
        handed = run.sites.collect()
    grads = {at: grad for at, grad in zip(wanted, found, strict=True) if grad is not None}
    of_varying = {at: grad for at, grad in grads.items() if at < len(run.varying)}
    of_shared = {at - len(run.varying): grad for at, grad in grads.items() if at >= len(run.varying)}
    plan = GradientPlan.find(workspace, forward, handed, of_shared)
    buffers = [workspace.arena.take(("grad", at), TensorLayout.contiguous(grad)) for at, grad in of_varying.items()]
    factors, _ = distinct_factors(handed)
    copy_once([*of_varying.values(), *factors], [*buffers, *plan.factors])
    if of_shared:
        compat.add_to_each(list(plan.sums.values()), list(of_shared.values()))
    return BackwardRun(list(of_varying), buffers, plan, inspector.findings)
