"""Run the calls of one named step, each from the plan for its trace, its sizes and its steady tensors."""

import collections
import contextlib
import functools
import operator
import threading
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...ops import backends, gate, loops, modes
from ...replay import Replayer
from . import boundary, edits
from .keeping import LoopWork, owners_of
from .planning import PlanOptions
from .plans import Plan
from .program import Program
from .replaying import ReplayChoice
from .routes import StepRoute, edits_an_alias
from .shortcut import Shortcut
from .sightings import Sighting, Sightings, check_hooks
from .trace import Trace
from .watching import QuickGuards

_MOST_PLANS = 1024  # as many as there may be graphs; not measured


class _ThreadHistory(threading.local):
    def __init__(self) -> None:
        self.sightings = Sightings()
        self.ending = loops.Loop()  # of the latest loop, which a backward pass ends
        self.repeated: set[Program] = set()  # those whose latest route was taken a second time
        self.quick_guards: dict[Trace, QuickGuards] = {}  # of the traces that have been replayed
        self.shortcut: weakref.ref[Shortcut] | None = None


class StepRunner:
    def __init__(self, name: str, backend: str, has_layers: bool, replayer: Replayer | None) -> None:
        self._name = name
        self._backend = backend
        self._has_layers = has_layers
        self._choice = ReplayChoice(replayer)
        self.history = _ThreadHistory()
        self._plans: collections.OrderedDict[Hashable, Plan] = collections.OrderedDict()
        # The sizes that tell a program's plans apart. The stride of `inputs[:, t]` is rarely one, and changes with T.
        self._sizes_read: dict[Program, list[int]] = collections.defaultdict(list)

    def run(self, trace: Trace, inputs: Sequence[Any]) -> tuple[StepRoute, object]:
        """Run one call of a traced graph, and return the route that it took and the results."""
        self.history.shortcut = None  # this call may learn what the shortcut does not know
        program = trace.program
        like = inputs[program.like_at]
        if program.host_numbers_at:
            inputs = tuple([float(own) if at in program.host_numbers_at else own for at, own in enumerate(inputs)])
        if edits.alarms and not modes.is_capturing(like.device):
            edits.raise_if_edited()
        is_bounded = boundary.note_call(self)
        ending = self.history.ending
        is_entangled = bool(program.edited_at) and edits_an_alias(program, inputs)
        work: LoopWork | None = loops.kept_at(self, None, like)
        route = None if work is None or is_entangled else work.latest.get("route")
        if route is None or not route.serves(program, inputs):
            work = route = None  # so that two loops' work is never alive at once
            route = self._find_route(program, inputs, is_entangled)
        elif program not in self.history.repeated:
            self._note_a_repeat(route.plan)
        has_just_begun = self.history.ending is not ending and boundary.is_open()
        self._look_for_edits(route, like, can_wait=is_bounded or has_just_begun)
        results = route.run(inputs)
        if route.replay_loop is not None and trace not in self.history.quick_guards:
            self.history.quick_guards[trace] = QuickGuards(trace)
        if route.replay_loop is not None and self._choice.has_been_refused(route.plan):
            route.is_settled = False
        if not route.is_settled:
            self._choice.note_results(program, results)
        if program.holds_its_loop:
            loops.end_loops_of(self, on_every_thread=False)
        elif Shortcut.suits(trace, route) and not (program in self.history.repeated and boundary.must_count(self)):
            self._offer_a_shortcut(trace, route, like)
        return route, results

    def note_first_use(self, shortcut: Shortcut) -> None:
        """Learn from a shortcut's first call what the usual way would have learnt from it."""
        shortcut.is_unused = False
        boundary.note_call(self)
        self._note_a_repeat(shortcut.route.plan)

    def _note_a_repeat(self, plan: Plan) -> None:
        self.history.repeated.add(plan.program)
        self.history.sightings.note_repeats([plan.program.names[at] for at in plan.steady_at])

    def _offer_a_shortcut(self, trace: Trace, route: StepRoute, like: Tensor) -> None:
        """Let the next calls skip all of `run`. The loop's work owns the shortcut, which holds the batch's storage."""
        work: LoopWork | None = loops.kept_at(self, None, like)
        watch = self.history.quick_guards[trace].watch
        if work is not None and watch is not None and route.replay_loop is not None:
            if boundary.is_open():  # its end will look for edits
                route.replay_loop.comparison = None
            readers: list[modes.Reader] = [
                *route.replay_loop.readers(),
                loops.reader_of(self, None),
                boundary.count_crossings,
            ]
            shortcut = work.latest["shortcut"] = Shortcut(trace, watch, route, readers)
            self.history.shortcut = weakref.ref(shortcut)

    def end_loop(self, has_failed: bool) -> None:
        for work in loops.end_loops_of(self, on_every_thread=False):
            if not has_failed:
                work.compare_on_the_device()
        self._choice.end_loop()

    def _look_for_edits(self, route: StepRoute, like: Tensor, can_wait: bool) -> None:
        """Have a GPU compare at this step, if nothing will show where its loop ends. A replay does so as it copies."""
        can_wait = can_wait or edits.is_checked_at_once(like) or torch.is_grad_enabled()
        work: LoopWork | None = None if can_wait else loops.kept_at(self, None, like)
        comparisons = [] if work is None else work.comparisons()
        if route.replay_loop is not None:
            route.replay_loop.comparison = None
            if len(comparisons) == 1 and comparisons[0].device == like.device:
                route.replay_loop.comparison = comparisons[0]
                return
            route.is_settled &= not comparisons  # a shortcut would leave them out
        for comparison in comparisons:
            comparison.run()

    def _find_route(self, program: Program, inputs: Sequence[Any], is_entangled: bool) -> StepRoute:
        if is_entangled:
            plan = self._plan(program, inputs, None, is_replayed=False)
            return StepRoute(plan, (), "it edits a tensor that shares its memory with another input", None)
        sightings = self.history.sightings
        if self.history.ending.ended:
            self._choice.end_loop()
        known = len(sightings.latest)
        # In training the call after a loop's first must look for hooks on that one's results.
        may_settle = program in self.history.repeated and (self._choice.is_in_a_loop or not torch.is_grad_enabled())
        steady = program.parameters_at
        if not program.holds_its_loop:
            steady += sightings.are_steady(inputs, program.unedited)
        obstacle = self._choice.obstacle(program, inputs, has_new_inputs=len(sightings.latest) > known)
        if obstacle is None:
            route = self._route(self._plan(program, inputs, steady, is_replayed=True), inputs, None, may_settle)
            assert route.replay_loop is not None
            if route.replay_loop.may_replay(inputs[program.like_at]):
                return route
            obstacle = route.replay_loop.refusal
        return self._route(self._plan(program, inputs, steady, is_replayed=False), inputs, obstacle)

    def _plan(self, program: Program, inputs: Sequence[Any], steady: tuple[int, ...] | None, is_replayed: bool) -> Plan:
        is_captured = is_replayed or modes.is_capturing(inputs[program.like_at].device)
        numbers = [inputs[at] for at in program.numbers_at * is_replayed]
        kind = program, steady, is_replayed, is_captured, backends.resolve(self._backend), *numbers
        sizes_read = self._sizes_read[program]
        plan = self._plans.pop((kind, *[inputs[at] for at in sizes_read]), None)
        if plan is None:
            with modes.recording() if is_captured else contextlib.nullcontext():  # the verdicts depend on that
                plan = Plan(program, inputs, steady, PlanOptions(self._backend, self._has_layers, is_replayed))
            sizes_read += plan.sizes_read.difference(sizes_read)
            if len(self._plans) >= _MOST_PLANS:
                self._plans.popitem(last=False)
        self._plans[kind, *[inputs[at] for at in sizes_read]] = plan
        return plan

    def _route(self, plan: Plan, inputs: Sequence[Any], obstacle: str | None, may_settle: bool = False) -> StepRoute:
        """Run the plan's `once`, unless this loop has. The route is replayed if there is no obstacle.

        A route is settled at its second call, or with `may_settle` at its first, in the hope of more.
        """
        if obstacle is not None and not plan.steady_at:
            return StepRoute(plan, (), obstacle, None)
        steady = list(plan.steady_of(inputs))
        work = self._work(plan, steady, inputs[plan.program.like_at])
        last: StepRoute | None = work.latest.get("route")
        if last is not None and last.plan is plan and last.obstacle == obstacle:
            self.history.repeated.add(plan.program)
            last.settle(inputs, work)
            return last
        if obstacle is None and last is not None and last.replays_the_same(plan) and work.has_the_shapes_of(steady):
            route = StepRoute(plan, (), None, work)
            route.replay_loop = last.replay_loop
        else:
            shared = work.run_once(plan.once, steady, plan.watched)
            route = StepRoute(plan, shared, obstacle, work)
            if obstacle is None:
                route.replay_loop = self._choice.start(plan, list(map(work.as_parameter, shared)))
        work.latest["route"] = route
        self.history.repeated.discard(plan.program)
        if may_settle:
            route.settle(inputs, work)
        return route

    def _work(self, plan: Plan, steady: list[Tensor], like: Tensor) -> LoopWork:
        """Return the present loop's work, or start a new loop if the steady tensors are not that loop's."""
        sightings = self.history.sightings.latest
        identity: list[Hashable] = [
            sightings.get(plan.program.names[at]) or (id(own), gate.version(own), own.data_ptr(), own.requires_grad)
            for at, own in zip(plan.steady_at, steady, strict=True)
        ]
        work: LoopWork | None = loops.kept_at(self, None, like)
        if (
            work is not None
            and work.identity == identity
            and all(map(operator.call, work.checks(steady, plan.watched)))
        ):
            return work
        del work
        owners = [own if torch.is_grad_enabled() else own.untyped_storage() for own in owners_of(steady)]
        return loops.keep_at(self, None, like, owners, functools.partial(self._start, identity, steady))

    def _start(self, identity: list[Hashable], steady: list[Tensor], loop: loops.Loop) -> LoopWork:
        ending = self.history.ending = loops.Loop()
        work = LoopWork(self._name, identity, steady, ending)
        hooks = [each.hooks for each in identity if isinstance(each, Sighting)]
        choice = weakref.ref(self._choice)
        ending.on_end = functools.partial(
            _end_in_backward, loop, weakref.ref(work), hooks, self._name, choice, work.returned
        )
        return work


def _end_in_backward(
    loop: loops.Loop,
    work: weakref.ref[LoopWork],
    hooks: list[list[dict[int, object]]],
    name: str,
    choice: weakref.ref[ReplayChoice],
    returned: list[weakref.ref[Tensor]],
) -> None:
    if (alive := work()) is not None:
        alive.compare_on_the_device()
    loop.end()
    check_hooks(hooks, name)
    if (live_choice := choice()) is not None:
        live_choice.check_results(returned)
