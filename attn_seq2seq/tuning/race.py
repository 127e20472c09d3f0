"""Time settings beside the untouched model, and tell a gain from noise."""

import dataclasses
import math
import statistics
from collections.abc import Callable, Sequence

from .measure import Budget
from .runner import Arguments

# These were chosen on a simulated machine where a run takes one to two times its true time. In 100 races of four
# settings, at most 3 equal ones win there, and at least 97 that are 1.3 times as fast. The tests repeat that.
FEWEST_ROUNDS = 3  # also when time is up
_USUAL_ROUNDS = 11
_MOST_ROUNDS = 41
_SHORTEST_RACE = 2.0  # seconds, since a short run is a noisy one
_FAR_BEHIND = 1.3  # times the leader's median: a setting that never beats this is timed no more
WORTHWHILE = 1.05  # the least speed-up that is applied
_CHANCE = 0.001  # of a win by luck; small, as each setting has that chance after each round


@dataclasses.dataclass
class Trial:
    """A `Trial` holds what is known of one setting. The untouched model's `arguments` are None."""

    arguments: Arguments | None
    rejection: str | None = None
    note: str | None = None  # on how it passed the check
    largest_error: float | None = None
    peak_bytes: int | None = None
    times: list[float] = dataclasses.field(default_factory=list)  # one for each round, from the first on

    @property
    def seconds(self) -> float:
        return statistics.median(self.times)

    def speed_up(self, untouched: "Trial") -> float:
        """Return the untouched model's median time over this setting's, in the rounds that both ran."""
        return statistics.median(untouched.times[: len(self.times)]) / self.seconds

    def speed_ups(self, untouched: "Trial") -> list[float]:
        """Return the speed-up in each round."""
        return [theirs / ours for theirs, ours in zip(untouched.times, self.times, strict=False)]


def race(untouched: Trial, trials: Sequence[Trial], time_once: Callable[[Trial], None], budget: Budget) -> None:
    """Time each setting once in each round, so that a machine that speeds up or slows down treats all alike."""
    running = [trial for trial in trials if trial.rejection is None]
    for rounds in range(1, _MOST_ROUNDS + 1):
        order = [untouched, *running]
        for trial in order if rounds % 2 else reversed(order):
            time_once(trial)
        running = [trial for trial in running if trial.rejection is None]
        if rounds < FEWEST_ROUNDS:
            continue
        pace = min(trial.seconds for trial in (untouched, *running))
        running = [trial for trial in running if min(trial.times) < _FAR_BEHIND * pace]
        next_round = sum(trial.seconds for trial in (untouched, *running))
        if not running or budget.left() < next_round or _is_decided(untouched, running):
            return


def winner(untouched: Trial, trials: Sequence[Trial]) -> Trial | None:
    """Return the fastest clear winner. A named backend must lead by 5%, since "auto" also suits other batches."""

    def merit(trial: Trial) -> float:
        is_named = trial.arguments is not None and "backend" in trial.arguments
        return trial.speed_up(untouched) / (WORTHWHILE if is_named else 1)

    clear = [trial for trial in trials if trial.rejection is None and _clearly_wins(trial, untouched)]
    return max(clear, key=merit, default=None)


def _is_decided(untouched: Trial, running: Sequence[Trial]) -> bool:
    if len(untouched.times) < _USUAL_ROUNDS or sum(sum(trial.times) for trial in running) < _SHORTEST_RACE:
        return False
    leader = min(running, key=lambda trial: trial.seconds)
    return leader.speed_up(untouched) < WORTHWHILE or _clearly_wins(leader, untouched)


def _clearly_wins(trial: Trial, untouched: Trial) -> bool:
    """True if the trial leads by 5% in more rounds than luck explains. Of a few it must win all, far or steadily."""
    if trial.speed_up(untouched) < WORTHWHILE:
        return False
    ratios = trial.speed_ups(untouched)
    rounds = len(ratios)
    losses = sum(ratio <= 1 for ratio in ratios)
    chance = sum(math.comb(rounds, fewer) for fewer in range(losses + 1)) / (1 << rounds)  # the sign test
    spread = max(ratios) / min(ratios)
    is_far = min(ratios) > 1 + 1 / rounds
    is_steady = min(ratios) > WORTHWHILE * spread**3
    return chance < _CHANCE or is_far or is_steady
