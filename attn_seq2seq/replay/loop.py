"""Run one loop's steps, each from its CUDA graph, or on plain ops if it has none."""

import functools
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ..ops import backends, compat, gate
from ..ops.deferred import Slots
from ..ops.loops import Loop
from ..ops.modes import Reader, autocast_dtype, current_modes, in_backward, mode_readers
from . import checking
from .buffers import TensorLayout
from .capture import device_obstacle
from .copies import CopyPlan, RepeatedComparison
from .forward import ForwardGraph, StepFunction, autocast_without_cache
from .shared import LoopTensors
from .step import GraphedStep, ReplayedStep, mode_obstacle, reason_for, token_for
from .workspace import MAX_SHAPES

if TYPE_CHECKING:
    from .replayer import Replayer


class _Route(NamedTuple):
    """A `_Route` holds what is needed to replay the steps whose inputs have one set of layouts."""

    checked: gate.CheckedLayouts
    step: GraphedStep
    copy_plan: CopyPlan
    token: Tensor | None  # None if there is no backward pass


class ReplayLoop:
    """A `ReplayLoop` replays one loop. Call it with each step's varying tensors, and do not edit the shared ones."""

    def __init__(
        self, replayer: "Replayer", each: StepFunction, shared: Sequence[Tensor], trace: Hashable, may_capture: bool
    ) -> None:
        self.comparison: RepeatedComparison | None = None  # for each step to make, in a loop without gradients
        self._replayer = replayer
        self._log = replayer.log
        self._each = each
        self._shared = tuple(shared)
        self._trace = trace
        self._may_capture = may_capture
        self._reason = self._obstacle(self._shared[0]) if self._shared else self._log.refusals.get(trace)
        self._is_out_of_room = False
        self._tensors: LoopTensors | None = None
        self._routes: dict[Hashable, _Route] = {}
        self._last: _Route | None = None

    @property
    def refusal(self) -> str | None:
        """Say why the latest step ran without a graph, or why the first will. None if there is no reason."""
        reason = self._log.refusals.get(self._trace) or self._reason
        return None if reason is None else self._log.sentence(reason)

    def may_replay(self, like: Tensor) -> bool:
        """False if a step on such a tensor would now run without a graph, so the caller may take a quicker way."""
        return not self._is_out_of_room and self._obstacle(like) is None

    def __call__(self, *varying: Tensor) -> tuple[Tensor, ...]:
        route = self._last
        if route is not None and self._goes_on(route.step.loop) and route.checked.covers(varying):
            return self._replay(route, varying)
        self._last = None
        self._reason = self._step_obstacle(varying)
        if self._reason is not None:
            return self._run_plainly(varying)
        loop = self._tensors
        if loop is None or not self._goes_on(loop):
            loop = self._start(self._shared[0] if self._shared else varying[0])
        layouts = tuple([(tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad) for tensor in varying])
        route = self._routes.get(layouts)
        if route is None:
            return self._first_step(loop, layouts, varying)
        self._last = route
        return self._replay(route, varying)

    def readers(self) -> list[Reader]:
        """Return readers of what could end the replays, except tracers, hooks and the modes that guards see."""
        assert self._tensors is not None
        ends = [(self._loop, "ended"), (self._tensors.workspace, "is_closed")]
        readers: list[Reader] = [functools.partial(getattr, *end) for end in ends]
        readers += [self._log.refusals.__len__, torch.is_anomaly_enabled, compat.backward_pass_number]
        return [*readers, *mode_readers(self._like)]

    def repeat(self, varying: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Run a step, for a caller that knows that the `readers` and the inputs' layouts are as at the last."""
        route = self._last
        if route is None or not route.checked.have_their_storage(varying):
            return self(*varying)
        return self._replay(route, varying)

    def _run_plainly(self, varying: Sequence[Tensor]) -> tuple[Tensor, ...]:
        if self.comparison is not None:
            self.comparison.run()
        return tuple(self._each(*self._shared, *varying))

    def _replay(self, route: _Route, varying: Sequence[Tensor]) -> tuple[Tensor, ...]:
        _, step, copy_plan, token = route
        if token is None:
            return step.forward(copy_plan, varying, self.comparison)
        step.loop.steps += 1
        return ReplayedStep.apply((token, copy_plan), self._slot, *varying)[:-1]  # type: ignore[no-any-return]

    def _goes_on(self, loop: LoopTensors) -> bool:
        """True if a step now belongs to the same loop as the last step, and may be replayed in the same way."""
        return not (
            mode_obstacle()
            or self._loop.ended
            or loop.workspace.is_closed
            or current_modes(self._like) != self._modes
            or compat.has_saved_tensor_hooks()
            or in_backward()
            or (self._log.refusals and self._trace in self._log.refusals)
        )

    def _obstacle(self, like: Tensor) -> str | None:
        reason = self._log.refusals.get(self._trace) or device_obstacle(like) or mode_obstacle()
        if reason is None and (compat.has_saved_tensor_hooks() or in_backward()):
            return "it is checkpointed, or hooks must see what it saves"
        if reason is None and torch.is_grad_enabled() and torch.is_inference_mode_enabled():
            return "gradients are enabled inside inference mode"
        return reason

    def _step_obstacle(self, varying: Sequence[Tensor]) -> str | None:
        tensors = (*self._shared, *varying)
        if not tensors:
            return "it has no tensors"
        reason = self._obstacle(tensors[0])
        unchecked = varying if self._tensors is not None and self._goes_on(self._tensors) else tensors
        if reason is None and not gate.admits(tensors[0].device, *unchecked):
            reason = "its tensors are not all plain, dense and on one device"
            self._log.warn(reason)
        return reason

    def _start(self, like: Tensor) -> LoopTensors:
        """Begin the loop, or begin it again after a backward pass or under other modes."""
        workspace, in_place = self._replayer.workspace_for(like.device, self._trace, self._shared)
        loop = self._tensors = LoopTensors(workspace, self._each, self._trace, self._shared, in_place)
        self._like = like.new_empty(0)
        self._modes = current_modes(like)
        self._loop = Loop()
        # One slot serves all steps, since `ReplayFactors` bounds its own memory.
        self._slot = Slots([loop.shared[at] for at in loop.differentiable], self._loop).take()
        self._routes = {}
        self._autocast = autocast_dtype(like.device.type)
        self._kind = self._trace, self._autocast, torch.is_grad_enabled()
        forms = [_form(tensor, stays) for tensor, stays in zip(self._shared, in_place, strict=True)]
        self._shared_key = self._kind, _settings(), *forms
        return loop

    def _first_step(self, loop: LoopTensors, layouts: Hashable, varying: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Run this loop's first step whose inputs have these layouts."""
        workspace = loop.workspace
        key = self._shared_key, *[_form(tensor, False) for tensor in varying]
        failure = None
        with workspace.lock:
            graph = workspace.graphs.get(key)
            if graph is None and self._has_room(loop):
                family = self._shared_key, *[tensor.shape for tensor in varying]
                try:
                    graph = workspace.graphs[key] = ForwardGraph(
                        workspace, self._each, loop.shared, varying, loop.in_place, self._autocast, self._kind, family
                    )
                except Exception as error:
                    failure = reason_for(error)
        if graph is None:
            results = self._run_plainly(varying)  # first, since an error of the step's own refuses nothing
            if failure is not None:
                self._log.refuse(self._trace, failure)
            return results
        step = GraphedStep(loop, graph, self._slot)
        token = None if graph.run.stash is None else token_for(step)
        route = _Route(gate.CheckedLayouts(varying), step, graph.copy_in.plan_for(varying), token)
        self._last = self._routes[layouts] = route
        return self._replay(route, varying) if self._kind in self._log.checked else self._replay_checked(route, varying)

    def _has_room(self, loop: LoopTensors) -> bool:
        if not self._may_capture:
            self._reason = "its shapes changed within a loop, and have no graph"
        elif len(loop.workspace.graphs) >= MAX_SHAPES:
            self._reason = f"its shapes are new, and it has graphs for {MAX_SHAPES} already"
            self._is_out_of_room = True
            self._log.warn(self._reason)
        return self._reason is None

    def _replay_checked(self, route: _Route, varying: Sequence[Tensor]) -> tuple[Tensor, ...]:
        workspace = route.step.loop.workspace
        random_state = workspace.stream.random_state()
        results = self._replay(route, varying)
        with workspace.stream.drawing_from(random_state), autocast_without_cache(workspace.device, self._autocast):
            wanted = self._run_plainly(varying)
        if checking.results_agree(results, wanted, self._autocast):
            self._log.checked.add(self._kind)
            return results
        self._log.refuse(self._trace, "its replay gave other results than its own ops")
        return wanted


def _form(tensor: Tensor, in_place: bool) -> Hashable:
    """Return all that a graph assumes of an argument, except a parameter's address."""
    layout = (tensor.shape, tensor.stride(), tensor.dtype) if in_place else TensorLayout.compact(tensor)
    return layout, in_place, tensor.requires_grad and torch.is_grad_enabled()


def _settings() -> Hashable:
    """Return the process's settings that choose kernels, since a graph keeps the choice made at its capture."""
    cudnn = torch.backends.cudnn
    precisions = [part.fp32_precision for part in (torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn)]  # type: ignore[attr-defined]
    is_deterministic = torch.are_deterministic_algorithms_enabled(), cudnn.deterministic
    return *precisions, cudnn.enabled, is_deterministic, torch.get_default_dtype(), backends.resolve("auto")
