"""Tuning watches a run, looks for attention, checks settings while there is time, and times those that pass."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch

from ..ops import backends
from . import candidates, race
from .checking import Checker
from .measure import Budget
from .precision import precision_of
from .race import Trial
from .report import TuningReport, describe_conditions, label
from .runner import Runner, describe_error
from .switching import replayers_of

# Looking for attention is charged as this many runs: one for a step, and one for its attention. The rest of its time
# is taken to be tracing. Not measured.
_USUAL_PROBES = 2


def tune(runner: Runner, budget: Budget, say: Callable[[str], None]) -> TuningReport:
    say("watching the untouched model")
    device = runner.devices[0]
    with budget.charging_at_most(0):  # the model's own first run may compile too
        runner.inspect()
    precision = precision_of(runner.model, device, runner.watch.dtypes)
    checker = Checker(runner, precision, budget)
    usual_seconds, peak_bytes = runner.seconds_and_peak_bytes(None)
    untouched = Trial(None, largest_error=checker.noise, peak_bytes=peak_bytes)

    say("looking for attention")
    with budget.charging_at_most(_USUAL_PROBES * usual_seconds):
        found = candidates.find(runner)
    runner.switcher.close_all()
    waiting = candidates.settings(found, _backends_for(device, precision))

    trials: list[Trial] = []
    refused_graphs: list[str] = []
    round_seconds = usual_seconds
    reserve = 0.0  # for the race's first rounds, and for a next trial like the last
    while waiting and budget.left() > reserve:
        arguments = waiting.pop(0)
        trial = Trial(arguments)
        trials.append(trial)
        say(f"compiling and checking {len(trials)} of {len(trials) + len(waiting)}: {label(arguments)}")
        with _rejecting_errors(trial):
            with budget.charging_at_most(0):
                runner.warm_up(functools.partial(runner.apply, arguments), usual_seconds)
            trial.largest_error, trial.rejection, trial.note = checker.check(arguments)
            if trial.rejection is None:
                rough_seconds, trial.peak_bytes = runner.seconds_and_peak_bytes(arguments)
                refused_graphs += [why for each in replayers_of(runner.model) for why in each.refusals.values()]
                round_seconds += rough_seconds
                reserve = race.FEWEST_ROUNDS * (round_seconds + rough_seconds) + 2 * rough_seconds
        if trial.rejection is not None:
            runner.switcher.close(arguments)

    say("timing")
    race.race(untouched, trials, functools.partial(_time_once, runner), budget)
    winner = race.winner(untouched, trials)
    return TuningReport(
        conditions=describe_conditions(device, precision, checker.has_gradients),
        untouched=untouched,
        trials=trials,
        winner=winner,
        left_out=waiting,
        passed_over=found.passed_over,
        not_put_back=dict(runner.not_put_back),
        is_for_a_list=runner.is_a_list,
        notes=[
            *checker.caveats(),
            *found.notes(winner.arguments if winner else None),
            *refused_graphs,
            *_environment_notes(),
        ],
    )


def _backends_for(device: torch.device, precision: str) -> list[str]:
    """List the backends to try: "auto" and the device's best by name, or only the one that the environment sets."""
    if backends.is_named("auto"):
        return [backends.resolve("auto")]
    dtype = torch.float64 if precision == "float64" else torch.float32
    return ["auto", backends.library_of(backends.choose("auto", device, dtype))]


def _environment_notes() -> list[str]:
    if not backends.is_named("auto"):
        return []
    return [f"{backends.ENVIRONMENT_VARIABLE} is set, so only the {backends.resolve('auto')} backend was tried."]


def _time_once(runner: Runner, trial: Trial) -> None:
    with _rejecting_errors(trial):
        trial.times.append(runner.seconds(trial.arguments))


@contextlib.contextmanager
def _rejecting_errors(trial: Trial) -> Iterator[None]:
    """Reject the setting if the block raises. An error of the untouched model goes on to the caller."""
    try:
        yield
    except Exception as error:
        if trial.arguments is None:
            raise
        trial.rejection = f"it raised {describe_error(error)}"
