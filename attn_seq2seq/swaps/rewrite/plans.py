"""Write a *plan*: the functions that run one traced program at one set of sizes."""

import contextlib
import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Node

from .code import Lifetime, Variable, Writer, define, variables_in
from .matching import Matches
from .nodes import name_of
from .planning import Planner, PlanOptions
from .program import Program
from .refusals import is_patched


class PlanKey(frozenset[Hashable]):
    """A `PlanKey` is equal for plans whose graphs are. It is a set only so that its hash is worked out once."""

    def __new__(cls, *parts: Hashable) -> "PlanKey":
        return super().__new__(cls, [parts])


class Plan:
    """A `Plan` splits a step into a function that runs once per loop, and one that runs at each step.

    `once(loop, *steady inputs)` gives what is shared, and `each(*shared, *inputs)` the step's results.

    In a replayed plan `each` takes and gives only tensors: those from `varying_of`, of which it edits copies. Then
    `after(*its results, *inputs)` copies the edits back, and gives the step's results.
    """

    def __init__(
        self, program: Program, inputs: Sequence[Any], steady: Sequence[int] | None, options: PlanOptions
    ) -> None:
        """Write the plan. `steady` has the steady inputs' indices; if it is None, every node runs as it was written."""
        self.program = program
        # A name that holds its loop gains little from one call to the next, and its tensors may be refilled between.
        lifetime = Lifetime.CALL if program.holds_its_loop else Lifetime.LOOP
        matches = Matches(program, inputs)
        if steady is not None:
            matches.read({program.inputs[at]: lifetime for at in steady})
        steady = steady or ()
        planner = Planner(matches, options)
        for at in program.edited_at if options.is_replayed else ():
            planner.values[program.inputs[at]] = planner.writer.call("edited", "clone", planner.inputs[at])
        for at in program.numbers_at if options.is_replayed else ():
            planner.values[program.inputs[at]] = inputs[at]
        planner.write()
        (results,), _ = planner.arguments_of(program.nodes[-1])
        if options.is_replayed:
            self.after, results = _write_after(planner)
        lines = planner.writer.lines_for(results)
        once = [line for line in lines if line.result.lifetime is Lifetime.LOOP]
        each = [line for line in lines if line.result.lifetime is not Lifetime.LOOP]
        read = {variable.name for variable in variables_in([results, *[line.reads for line in each]])}
        read_once = {variable.name for line in once for variable in line.reads}
        shared = [line.result for line in once if line.result.name in read]
        given = planner.inputs
        watched = planner.watched
        if options.is_replayed:
            used = [at for at, variable in enumerate(given) if variable.name in read and at not in program.sizes]
            varying_at = [at for at in used if at not in steady]
            self.varying_of = _picker(varying_at)
            self.inner_results_of = _picker(program.results_read_inside)
            watched |= {program.inputs[at] for at in steady if given[at].name in read_once or _is_copied(matches, at)}
            shared += [given[at] for at in used if at in steady]
            read_once |= {variable.name for variable in shared}
        # In the order of their names, which two traces of one step agree on.
        self.steady_at = sorted([at for at in steady if given[at].name in read_once], key=lambda at: program.names[at])
        self.steady_of = _picker(self.steady_at)
        self.numbers_of = _picker([*program.sizes, *program.numbers_at * options.is_replayed])
        self.watched = [number for number, at in enumerate(self.steady_at) if program.inputs[at] in watched]
        self.once = define("once", [planner.loop, *[given[at] for at in self.steady_at]], once, tuple(shared))
        parameters = [*shared, *([given[at] for at in varying_at] if options.is_replayed else given)]
        self.each = define("each", [planner.modes] * program.has_modes + parameters, each, results)
        self.source = f"{self.once.source}\n\n{self.each.source}"
        # Not the program, since a loop's first step often has a trace of its own that does the same as the others'.
        # Nor the sizes, among which are strides that follow the number of steps.
        self.key = PlanKey(program.settings, *[program.names[at] for at in self.steady_at], self.each.key)
        if program.has_modes:
            self.each = functools.partial(_undoing_modes, self.each)
        self.parts = frozenset(line.part for line in lines if line.part is not None)
        self.reasons = {part: reason for part, reason in planner.reasons.items() if part not in self.parts}
        self.near_miss = matches.near_miss
        self.sizes_read = matches.sizes_read()


def replay_obstacle(program: Program) -> str | None:
    """Say why no plan of this program can be replayed, or return None if its graph shows no reason."""
    if any(node not in program.facts for node in program.nodes[-1].all_input_nodes if node in program.storage):
        return "it reshapes a result in place, or a result's shape depends on values"
    if any(name_of(node) in ("item", "tolist") for node in program.nodes):
        return "it waits for the device to learn a value"
    patched = [node.target for node in program.nodes if node.op == "call_method" and is_patched(str(node.target))]
    if patched:  # a backward pass may run the step again, when the patch is gone
        return f"it calls Tensor.{patched[0]}, which is patched"
    if any(node not in program.facts for node in program.inputs if node in program.storage):
        return "it reshapes an input in place"
    roots = [_root_of(program, node) for node in program.nodes[-1].all_input_nodes if node in program.facts]
    if any(root.op != "placeholder" and program.is_an_input(root) for root in roots):
        return "it returns a part of an input"
    return None


def _picker(places: Sequence[int]) -> Callable[[Sequence[object]], Sequence[Any]]:
    """Return a function in C that gives the items at these places. For one place, `itemgetter` would give no tuple."""
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def _is_copied(matches: Matches, at: int) -> bool:
    """True if a replay works from a copy of this steady input, or from something that it has made of it once."""
    node = matches.program.inputs[at]
    return node not in matches.program.parameters or any(matches.lifetimes.get(user) for user in node.users)


def _undoing_modes(each: Callable[..., object], *arguments: object) -> object:
    with contextlib.ExitStack() as modes:
        return each(modes, *arguments)


def _root_of(program: Program, node: Node) -> Node:
    """Return the node from which a result is rebuilt outside the CUDA graph.

    That is the result's own node, unless it shares its memory with an input or another result.
    """
    others = [*program.inputs, *program.nodes[-1].all_input_nodes]
    if sum(program.storage.get(other) == program.storage[node] for other in others) < 2:
        return node
    storage = program.storage[node]
    while node in program.pure and list(map(program.storage.get, node.all_input_nodes)) == [storage]:
        (node,) = node.all_input_nodes
    return node


def _write_after(planner: Planner) -> tuple[Callable[..., object], tuple[Variable, ...]]:
    """Write `after`, and return it with the results that it takes from `each`."""
    program = planner.program
    writer = Writer()
    outside = {node: writer.variable("input") for node in program.inputs}
    inputs = list(outside.values())
    taken: list[tuple[Variable, Variable]] = []  # (in `each`, in `after`)

    def take(node: Node) -> Variable:
        taken.append((planner.values[node], writer.variable("result")))
        return taken[-1][1]

    def result(node: Node) -> Variable:
        if node not in outside and node in program.facts and _root_of(program, node) is node:
            outside[node] = take(node)
        elif node not in outside:
            outside[node] = rebuilt(node, _root_of(program, node) if node in program.facts else None)
        return outside[node]

    def rebuilt(node: Node, root: Node | None) -> Variable:
        if node in outside or node is root:
            return outside[node] if node in outside else outside.setdefault(node, take(node))
        args, kwargs = planner.arguments_of(node, lambda given: rebuilt(given, root))
        return outside.setdefault(node, writer.call("view", node.target, *args, kwargs=kwargs))

    for at in program.edited_at:
        node = program.inputs[at]
        writer.call(
            "edited", _copy_back, inputs[at], take(node), program.storage[node] in program.unversioned, has_effects=True
        )
    (results,), _ = planner.arguments_of(program.nodes[-1], result)
    after = define("after", [*[own for _, own in taken], *inputs], writer.lines_for(results), results)
    return after, tuple(inside for inside, _ in taken)


def _copy_back(input: Tensor, edited: Tensor, is_unversioned: bool) -> None:
    has_no_history = (input.is_leaf and input.requires_grad) or (is_unversioned and not edited.requires_grad)
    (input.data if has_no_history else input).copy_(edited.detach() if has_no_history else edited)
