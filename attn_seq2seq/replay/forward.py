"""Capture the graph of a step's forward pass, for one shape."""

import contextlib
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge, saved_tensors_hooks

from ..ops import deferred
from .buffers import TensorLayout, alias
from .capture import UnreplayableError
from .copies import CopyIn, CopyOut, copy_once
from .inspection import Inspector, OpFindings
from .sites import DeferralSites
from .stash import Stash, StashedTensor
from .steady import SteadyTensors
from .workspace import Workspace

if TYPE_CHECKING:
    from .backward import BackwardGraph

StepFunction = Callable[..., Sequence[Tensor]]
_MAX_REHEARSALS = 4  # Not measured: the second normally hoists nothing that is edited


class ForwardRun(NamedTuple):
    """A `ForwardRun` holds what one run of the step on static buffers leaves. None of it lies in the pool."""

    shared: list[Tensor]  # this and the next are the leaves of its autograd graph
    varying: list[Tensor]
    edges: list[GradientEdge | None]  # of the results; None for one that has no gradient
    layouts: list[TensorLayout]  # of the results, as the step gives them
    results: list[Tensor]
    stash: Tensor | None  # None if there is no backward pass
    stashed_inputs: list[StashedTensor]
    sites: DeferralSites
    findings: OpFindings

    def outline(self) -> Hashable:
        """Return what the rehearsal and the capture must agree on."""
        return tuple(self.layouts), None if self.stash is None else len(self.stash), len(self.sites.sites)


def autocast_without_cache(device: torch.device, dtype: torch.dtype | None) -> torch.autocast:
    """Turn autocast's cache off: it would hide a weight's cast from a capture, and keep one made for a check."""
    return torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False)


class ForwardGraph:
    """A `ForwardGraph` rehearses and captures a step. It does not keep `each`, which may hold a model or a batch."""

    def __init__(
        self,
        workspace: Workspace,
        each: StepFunction,
        shared: Sequence[Tensor],
        varying: Sequence[Tensor],
        in_place: Sequence[bool],
        autocast: torch.dtype | None,
        kind: Hashable,
        family: Hashable,
    ) -> None:
        """Capture the step. Graphs of one `kind` share a check; those of one `family` share code, modes and shapes."""
        self.kind = kind
        self.family = family
        arena = self._arena = workspace.arena
        self.autocast = autocast
        self._needs = [tensor.requires_grad and torch.is_grad_enabled() for tensor in (*shared, *varying)]
        self.backwards: dict[tuple[int, ...], BackwardGraph] = {}  # by the places of the results that have gradients
        workspace.evict()
        with torch.inference_mode(False), torch.no_grad():  # buffers must be writable in any later mode
            self.steady = SteadyTensors(arena, shared, in_place)
            self.steady.load(shared)
            layouts = map(TensorLayout.compact, varying)
            self.copy_in = CopyIn([arena.take(("input", at), layout) for at, layout in enumerate(layouts)])
            self.copy_in(varying)
            outline = self._rehearse(workspace, each)
            graph, self.run = workspace.capture(lambda: self._run(each))
        if self.steady.hoisted_too_much or self.run.outline() != outline:
            raise UnreplayableError("it did other work when it was captured than when it was rehearsed")
        self.replay = graph.replay
        self.steady_number = workspace.number_of(self.steady.signature())
        self.constant = [at for at, edge in enumerate(self.run.edges) if edge is None]
        stash = [] if self.run.stash is None else [self.run.stash]
        self.copy_out = CopyOut([*self.run.results, *stash], [*self.run.layouts, *map(TensorLayout.of, stash)])

    def _rehearse(self, workspace: Workspace, each: StepFunction) -> Hashable:
        for _ in range(_MAX_REHEARSALS):
            self.steady.start_again()
            outline = workspace.stream.rehearse(lambda: self._run(each)).outline()
            if not self.steady.hoisted_too_much:
                return outline
        raise UnreplayableError("it does other work each time that it runs")

    def _run(self, each: StepFunction) -> ForwardRun:
        arena = self._arena
        # New leaves: a parameter's own node belongs to another stream, and runs the user's hooks (180090).
        buffers = zip((*self.steady.shared, *self.copy_in.buffers), self._needs, strict=True)
        leaves = [alias(buffer).requires_grad_(needs) for buffer, needs in buffers]
        shared = leaves[: len(self.steady.shared)]
        varying = leaves[len(shared) :]
        stash = Stash(self.steady, arena.device)
        sites = DeferralSites(self.steady)
        inspector = Inspector(arena.device, self.steady.run_or_hoist)
        with contextlib.ExitStack() as modes:
            modes.enter_context(autocast_without_cache(arena.device, self.autocast))
            if any(self._needs):
                modes.enter_context(torch.enable_grad())
                modes.enter_context(saved_tensors_hooks(stash.pack, stash.unpack))
                modes.enter_context(deferred.handing_over(sites))
            with inspector:
                results = each(*leaves)
            if not all(type(result) is Tensor and result.device == arena.device for result in results):
                raise UnreplayableError(f"it has a result that is not a plain tensor on {arena.device}")
            edges = [get_gradient_edge(result) if result.requires_grad else None for result in results]
        _check_leaves(edges, leaves)
        sources = [result.detach() for result in results]
        targets = [arena.take(("result", at), TensorLayout.compact(result)) for at, result in enumerate(results)]
        block = None
        stashed_inputs = []
        saved: list[Tensor] = []
        places: list[Tensor] = []
        if any(edges):
            stashed_inputs = [stash.keep(tensor) for tensor in varying]
            block, saved, places = stash.seal(arena, [tensor for tensor in varying if tensor.requires_grad])
        copy_once([*sources, *saved], [*targets, *places])
        layouts = [TensorLayout.of(result) for result in results]
        return ForwardRun(shared, varying, edges, layouts, targets, block, stashed_inputs, sites, inspector.findings)


def _check_leaves(edges: Sequence[GradientEdge | None], leaves: Sequence[Tensor]) -> None:
    """Refuse a step whose results lead back to any other leaf, which would get no gradient."""
    own = set(map(id, leaves))
    waiting = [edge.node for edge in edges if edge is not None]
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        leaf = getattr(node, "variable", None)
        if leaf is not None and id(leaf) not in own:
            raise UnreplayableError("it reads a tensor that needs a gradient and is not one of its arguments")
        for following in itertools.filterfalse(seen.__contains__, [pair[0] for pair in node.next_functions]):
            if following is not None:
                seen.add(following)
                waiting.append(following)
