"""Find the steps that hold attention. A watched run suggests methods, and a run with each one named tests it."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from ..swaps import rewrite
from ..swaps.rewrite.findings import KEY_PROJECTION, NO_PATTERN, SCORES
from . import tallies
from .runner import Runner, describe_error
from .steady_reads import SteadyReads, is_a_layer
from .tallies import StepTally

Names = list[str]

_MOST_PROBE_RUNS = 3  # a method that each run calls once is traced in the second, and has steady keys in the third
_LOOP_ADVICE = "; move its loop's body into a method"


class Discovery(NamedTuple):
    """A `Discovery` lists the steps found. Each list of names is a value for `attention=`, the outermost first."""

    fused: list[Names]
    traced: list[Names]  # these can be replayed, even where their attention is of no known form
    taken_over: set[str]  # the layers that ran on our path while a step was named
    passed_over: dict[str, str]  # the reason, by the method's name


def discover(runner: Runner, known: Collection[str]) -> Discovery:
    """Find the steps to name. `known` has the names of the libraries' attention modules, which need no name."""
    reads = runner.watch.steady_reads
    likely = _likely_methods(reads, known)
    reasons = {name: reason for name in likely if (reason := _obstacle(runner, name))}
    probes = Probes(runner)
    for names in _widest_first([name for name in likely if name not in reasons], reads):
        probes.run([name for name in names if name not in probes.steps])
    reasons |= probes.errors

    traced = [name for name in likely if name in probes.steps and probes.steps[name].traced.taken]
    fused = [name for name in traced if probes.steps[name].has_fused_attention]
    for name, step in probes.steps.items():
        if name not in traced:
            reasons[name] = f"{step.traced.main_reason}{_LOOP_ADVICE * (name in reads.loop_holders)}"
        elif name not in fused and (reason := _why_no_attention(name, step, reads, [*fused, *known])):
            reasons[name] = reason
    if not fused and not known:
        fused = [name for name in traced if probes.steps[name].parts[KEY_PROJECTION].taken]
        reasons |= _steps_out_of_reach(runner)
    return Discovery(list(_widest_first(fused, reads)), list(_widest_first(traced, reads)), probes.layers, reasons)


class Probes:
    """A probe runs the model with some methods named.

    Trials reuse its traces. It uses the eager backend, which takes any size and compiles no kernel.
    """

    def __init__(self, runner: Runner) -> None:
        self.steps: dict[str, StepTally] = {}
        self.errors: dict[str, str] = {}
        self.layers: set[str] = set()  # those that were taken over
        self._runner = runner

    def run(self, names: Names) -> None:
        for _ in range(_MOST_PROBE_RUNS if names else 0):
            try:
                self._runner.apply({"backend": "eager", "attention": names})
                with tallies.counting(self._runner.model) as counted:
                    self._runner.call()
            except Exception as error:
                self.errors |= dict.fromkeys(names, f"naming it raised {describe_error(error)}")
                self.steps = {name: step for name, step in self.steps.items() if name not in names}
                return
            steps = {name: counted.steps[name] for name in names if name in counted.steps}
            self.steps |= steps
            self.layers.update(name for name, tally in counted.modules.items() if tally.taken)
            if all(step.has_fused_attention for step in steps.values()):
                return


def _likely_methods(reads: SteadyReads, known: Collection[str]) -> Names:
    """List each whole step, the attention within it, and each method whose attention is inline in its loop."""
    likely = set(reads.loop_holders)
    for chain in reads.chains:
        around_a_softmax = [name for name in chain if name in reads.with_a_softmax]
        likely.update([chain[0], *around_a_softmax[-1:]])
    libraries = {part for name in known for part in reads.methods[name].module.modules()}
    return [name for name, method in sorted(reads.methods.items()) if name in likely and method.module not in libraries]


def _obstacle(runner: Runner, name: str) -> str | None:
    return runner.watch.out_of_reach.get(name) or rewrite.obstacle(*runner.watch.steady_reads.methods[name])


def _why_no_attention(name: str, step: StepTally, reads: SteadyReads, fused: Collection[str]) -> str | None:
    """Say why a traced step fused no attention. Return None if it has none, or is nested with a step that fused."""
    if any(reads.is_within(name, other) or reads.is_within(other, name) for other in fused):
        return None
    reason = step.parts[SCORES].main_reason
    if step.parts[KEY_PROJECTION].taken and not fused:
        return f"only its key projection can be hoisted: {reason}"
    return reason if reason != NO_PATTERN or name in reads.with_a_softmax else None


def _steps_out_of_reach(runner: Runner) -> dict[str, str]:
    """Map each module that a compiler or a checkpoint hides to that reason, since the attention may be in one."""
    return {
        name: reason
        for name, reason in runner.watch.out_of_reach.items()
        if runner.watch.calls[name] > 1 and not is_a_layer(runner.model.get_submodule(name))
    }


def _widest_first(names: Names, reads: SteadyReads) -> Iterator[Names]:
    """Yield lists in which no method calls another. Each replaces the last one's callers with their callees."""
    while outermost := [name for name in names if not any(reads.is_within(name, other) for other in names)]:
        yield outermost
        callers = [name for name in outermost if any(reads.is_within(other, name) for other in names)]
        if not callers:
            return
        names = [name for name in names if name not in callers]
