"""Running the calls of one named step, each from the plan for its trace, its sizes and its steady tensors."""

import collections
import contextlib
import fractions
import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...ops import backends, gate, loops, modes
from ...replay import Replayer, ReplayLoop, can_replay
from . import boundary, edits, hoisting
from .keeping import LoopWork, owners_of
from .planning import PlanOptions
from .plans import Plan, replay_obstacle
from .program import Program
from .sightings import Sightings, check_hooks

_MOST_PLANS = 1024  # of some 20 KB each


class _OnOneThread(threading.local):
    def __init__(self) -> None:
        self.sightings = Sightings()
        self.sizes: Hashable = None
        self.elements: dict[str, int] = {}  # of each input, since the sizes last changed
        self.has_shrunk = False
        self.numbers: list[object] = []


class StepRunner:
    def __init__(self, name: str, backend: str, has_layers: bool, replayer: Replayer | None) -> None:
        self._name, self._backend, self._has_layers, self._replayer = name, backend, has_layers, replayer
        self._here = _OnOneThread()
        self._plans: collections.OrderedDict[Hashable, Plan] = collections.OrderedDict()

    def run(self, program: Program, inputs: Sequence[Any], report: Callable[[Plan, str | None], None]) -> Any:
        """The graph's results. `report` gets the plan, and why it was not replayed."""
        like = inputs[program.like_at]
        if not modes.is_capturing(like.device):
            edits.raise_if_edited()
        sightings = self._here.sightings
        known = len(sightings.latest)
        steady = program.parameters_at + (
            () if program.holds_its_loop else sightings.are_steady(inputs, program.unedited)
        )
        sizes = tuple([inputs[at] for at in program.sizes])
        is_bounded = boundary.note_call(self)
        obstacle = "cuda_graph is off" if self._replayer is None else self._replay_obstacle(program, inputs, sizes)
        if program.edited_inputs and _edits_an_alias(program, inputs):
            steady, obstacle = None, "it edits a tensor that shares its memory with another input"
        if obstacle is None and len(sightings.latest) > known:
            obstacle = "it was the first call with these inputs, and only a second shows which are steady"
        if obstacle is None:
            plan = self._plan(program, inputs, steady, sizes, is_replayed=True)
            work, replay_loop = self._start_replay(plan, program, inputs, is_bounded)
            if replay_loop.may_replay(like):
                results = hoisting.lend(work.loan, *replay_loop(*[inputs[at] for at in plan.varying_at]))
                self._end_replay(plan, program)
                report(plan, replay_loop.refusal)
                return plan.after(*results, *inputs)
            obstacle = replay_loop.refusal
        plan = self._plan(program, inputs, steady, sizes, is_replayed=False)
        shared = self._share(plan, program, inputs, is_bounded)[1] if plan.steady_at else ()
        results = plan.each(*shared, *inputs)
        report(plan, obstacle)
        return results

    def end_loop(self, has_failed: bool) -> None:
        work = loops.end_loops_of(self, on_every_thread=False)
        if work and not has_failed:
            work[0].compare_on_the_device()
        self._here.sizes, self._here.elements = None, {}

    def _plan(self, program: Program, inputs: Any, steady: tuple[int, ...], sizes: Hashable, is_replayed: bool) -> Plan:
        is_captured = is_replayed or modes.is_capturing(inputs[program.like_at].device)
        key = program, steady, sizes, is_replayed, is_captured, backends.resolve(self._backend)
        key += tuple([inputs[at] for at in program.numbers_at]) if is_replayed else ()
        plan = self._plans.pop(key, None)
        if plan is None:
            with modes.recording() if is_captured else contextlib.nullcontext():
                plan = Plan(program, inputs, steady, PlanOptions(self._backend, self._has_layers, is_replayed))
            if len(self._plans) >= _MOST_PLANS:
                self._plans.popitem(last=False)
        self._plans[key] = plan
        return plan

    def _share(self, plan: Plan, program: Program, inputs: Sequence[Any], is_bounded: bool) -> tuple[LoopWork, Any]:
        """The loop's work, and what the plan's `once` has given for it."""
        latest = self._here.sightings.latest
        like = inputs[program.like_at]
        steady = [inputs[at] for at in plan.steady_at]
        identity = [
            latest.get(program.names[at]) or (id(own), gate.version(own), own.data_ptr(), own.requires_grad)
            for at, own in zip(plan.steady_at, steady, strict=True)
        ]
        work: LoopWork | None = loops.kept_at(self, None, like)
        if work is None or work.identity != identity or not work.is_unedited(steady, plan.watched):
            owners: list[Any] = owners_of(steady)
            owners = owners if torch.is_grad_enabled() else [owner.untyped_storage() for owner in owners]
            work = None  # so that two loops' work is never alive at once
            work = loops.keep_at(self, None, like, owners, functools.partial(self._start, identity, steady))
        elif not (is_bounded or torch.is_grad_enabled()):  # nothing will show where this loop ends
            work.compare_on_the_device()
        kept = work.latest.get("shared")
        if kept is None or kept[0] is not plan:
            kept = work.latest["shared"] = plan, work.run_once(plan.once, steady, plan.watched)
        return work, kept[1]

    def _start(self, identity: list[Any], steady: list[Tensor], loop: loops.Loop) -> LoopWork:
        ending = loops.Loop()
        work = LoopWork(self._name, identity, steady, ending)
        hooks = [sighting.hooks for sighting in identity if not isinstance(sighting, tuple)]
        ending.on_end = functools.partial(_end_in_backward, loop, weakref.ref(work), hooks, self._name)
        return work

    def _replay_obstacle(self, program: Program, inputs: Sequence[Any], sizes: Hashable) -> str | None:
        assert self._replayer is not None
        here, log = self._here, self._replayer.log
        if not can_replay(inputs[program.like_at]):
            return "it is not on an NVIDIA GPU, or lies within another capture"
        if sizes != here.sizes:
            elements = {name: inputs[at].numel() for at, name in program.unedited}
            shares = {
                fractions.Fraction(count, here.elements.get(name) or count or 1) for name, count in elements.items()
            }
            here.has_shrunk = (len(shares) == 1 and min(shares) < 1) or (
                here.has_shrunk and shares == {1} and bool(here.elements)
            )
            here.sizes, here.elements = sizes, elements
        if program.numbers_at:
            before, here.numbers = here.numbers, [inputs[at] for at in program.numbers_at]
            if before and before != here.numbers:
                log.warn(_CHANGING_NUMBER)
                return _CHANGING_NUMBER
        if program not in log.refusals and (reason := _replay_obstacle(program)) is not None:
            log.refuse(program, reason)
        return log.refusals.get(program) or ("its batch shrank within the loop" if here.has_shrunk else None)

    def _start_replay(
        self, plan: Plan, program: Program, inputs: Sequence[Any], is_bounded: bool
    ) -> tuple[LoopWork, ReplayLoop]:
        assert self._replayer is not None
        work, shared = self._share(plan, program, inputs, is_bounded)
        kept = work.latest.get("replay")
        if kept is None or kept[0] is not shared:
            started = self._replayer.start(plan.each, list(map(work.as_parameter, shared)), trace=plan.key)
            kept = work.latest["replay"] = shared, started
        return work, kept[1]

    def _end_replay(self, plan: Plan, program: Program) -> None:
        assert self._replayer is not None
        refusals = self._replayer.log.refusals
        if refusals and plan.key in refusals:  # at other sizes too
            refusals[program] = refusals[plan.key]
        if program.holds_its_loop:
            loops.end_loops_of(self, on_every_thread=False)


_CHANGING_NUMBER = "it computes with a Python number that changes from call to call; pass that as a tensor"
_replay_obstacle = functools.lru_cache(maxsize=64)(replay_obstacle)


def _edits_an_alias(program: Program, inputs: Sequence[Any]) -> bool:
    """Whether the step edits memory that another input shares. Dynamo does not guard against that."""
    edited = {id(inputs[at].untyped_storage()) for at in program.edited_inputs}
    return any(id(inputs[at].untyped_storage()) in edited for at, _ in program.unedited)


def _end_in_backward(loop: loops.Loop, work: weakref.ref[LoopWork], hooks: list[Any], name: str) -> None:
    if (alive := work()) is not None:
        alive.compare_on_the_device()
    loop.end()
    check_hooks(hooks, name)
