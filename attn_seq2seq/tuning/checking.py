"""Check that a setting gives the untouched model's outputs, gradients, and results at each step.

Most right settings are within the limit of their precision. But rounding can flip a ReLU or a max-pool, which moves a
gradient by far more, and a small gradient in bfloat16 may be little but rounding. So a tensor over the limit gets a
closer look, and is put down to rounding only if both of these hold:

1. It is about as far off when the untouched model's weights are changed by a rounding error. This bounds a fault in
   the kernels, which float64 does not reach.
2. The setting and the untouched model agree in float64, where nothing flips. This finds a smaller fault in the rest.
"""

import functools
import math
from typing import NamedTuple

from . import rounding
from .differences import has_nan, is_exact, relative_errors
from .measure import Budget
from .precision import TOLERANCES
from .recording import CallSite
from .runner import Arguments, Results, Runner, describe_error

_TIMES_THE_NOISE = 4  # how much further off a setting may be than a second untouched run. Not measured
_WEAK_CHECK = 0.1  # two untouched runs that differ by more get a note. Not measured
# How much of the furthest perturbed run's error is added to the limit. One flipped unit needs 1. The benchmark's
# styles at width 16, before a ReLU network, needed up to 0.3 over ten seeds in bfloat16 on a CPU.
_TIMES_THE_PERTURBED = 1.5
_PERTURBATIONS = ((0, 1), (0, -1), (1, 1), (1, -1))  # (seed, sign): a unit at its kink flips under one sign
# A gradient that perturbing moves by this share of its size is only rounding, as that of a score's bias is. Four
# runs say little about one such number, so it gets more room. Those styles needed up to 1.5.
_ONLY_ROUNDING = 0.5
_TIMES_THE_PERTURBED_ZERO = 10
_FLOAT64_LIMIT = TOLERANCES["float32"].limit  # since a model may cast to float32 by hand, as fairseq does
_TOO_COARSE = ("float16", "bfloat16")  # their limits would pass a small fault, so float64 is always tried too
_FLOAT64_WARM_UP_RUNS = 2  # a step is traced at its second call, and its keys are steady from the third
_MOST_NAMED = 3  # tensors in one rejection, to keep it short


class CheckResult(NamedTuple):
    largest_error: float
    rejection: str | None
    note: str | None = None  # for the report, if the setting passed over the limit


class Baseline:
    """A `Baseline` holds the untouched model's results and recorded steps, and finds how far rounding moves them."""

    def __init__(self, runner: Runner, sites: tuple[CallSite, ...], precision: str) -> None:
        self._runner = runner
        self._tolerance = TOLERANCES[precision]
        runner.apply(None)
        self.wanted, called_within_steps = runner.results(sites)
        self.sites = tuple(site for site in sites if site not in called_within_steps)
        if called_within_steps:
            self.wanted = self.results(None)
        self.noise = self.errors(self.results(None))
        for name, noise in self.noise.items():
            if noise == math.inf:
                raise ValueError(
                    f"two runs of the untouched model cannot be compared: {name} changes its shape, its dtype or "
                    "where it is not finite; make run use the same batch each time"
                )

    def results(self, arguments: Arguments | None) -> Results:
        self._runner.apply(arguments)
        return self._runner.results(self.sites)[0]

    def results_in_float64(self, arguments: Arguments | None) -> Results:
        self._runner.apply(arguments)
        with rounding.in_float64(self._runner.model, self.sites):
            return self._runner.results(self.sites)[0]

    def errors(self, got: Results) -> dict[str, float]:
        return relative_errors(got, self.wanted, self._tolerance.limit)

    def limit(self, name: str) -> float:
        """Return the largest error that passes with no closer look."""
        return (0 if self._is_exact(name) else self._tolerance.limit) + _TIMES_THE_NOISE * self.noise.get(name, 0)

    def limit_with_rounding(self, name: str) -> float:
        """Return the largest error that rounding could explain. The first call costs four runs."""
        if self._is_exact(name):
            return self.limit(name)
        times = _TIMES_THE_PERTURBED_ZERO if self.is_only_rounding(name) else _TIMES_THE_PERTURBED
        return self.limit(name) + times * self._perturbed_errors.get(name, 0)

    def is_only_rounding(self, name: str) -> bool:
        return (
            name not in self.wanted.outputs | self.wanted.steps and self._perturbed_errors.get(name, 0) > _ONLY_ROUNDING
        )

    @functools.cached_property
    def wanted_in_float64(self) -> Results:
        return self.results_in_float64(None)

    @functools.cached_property
    def _perturbed_errors(self) -> dict[str, float]:
        largest: dict[str, float] = {}
        for seed, sign in _PERTURBATIONS:
            self._runner.apply(None)
            rounding.perturb_parameters(self._runner.model, sign * self._tolerance.perturbation, seed)
            for name, error in self.errors(self._runner.results(self.sites)[0]).items():
                if error < math.inf:
                    largest[name] = max(error, largest.get(name, 0))
        return largest

    def _is_exact(self, name: str) -> bool:
        return name in self.wanted.outputs and is_exact(self.wanted.outputs[name])


class Checker:
    """Judges settings against the untouched model."""

    def __init__(self, runner: Runner, precision: str, budget: Budget) -> None:
        self._runner = runner
        self._precision = precision
        self._budget = budget
        self._baselines: dict[tuple[CallSite, ...], Baseline] = {}
        self._in_float64: dict[str, dict[str, float] | str] = {}  # by the setting's text
        self._first = self._baseline_for(None)
        self.has_gradients = bool(self._first.wanted.gradients)
        self.noise = max(self._first.noise.values())

    def check(self, arguments: Arguments) -> CheckResult:
        """Check a setting that has been warmed up, so that the route that is checked is the one that is timed."""
        baseline = self._baseline_for(arguments)
        errors = baseline.errors(baseline.results(arguments))
        if unlike := [name for name, error in errors.items() if error == math.inf]:
            return CheckResult(math.inf, f"{unlike[0]} differs in its shape, its dtype or where it is not finite")
        doubtful = {name: error for name, error in errors.items() if error > baseline.limit(name)}
        limits = {name: baseline.limit_with_rounding(name) for name in doubtful}
        if any(doubtful[name] > limits[name] for name in doubtful):
            return CheckResult(max(errors.values()), _describe_excess(errors, limits))
        if not doubtful and self._precision not in _TOO_COARSE:
            return CheckResult(max(errors.values()), None)
        zeros = set(filter(baseline.is_only_rounding, doubtful))
        largest = max(error for name, error in errors.items() if name not in zeros)
        return CheckResult(largest, *self._look_in_float64(arguments, baseline, doubtful.keys() - zeros))

    def caveats(self) -> list[str]:
        found = []
        if self.noise > _WEAK_CHECK:
            found.append(
                f"Two untouched runs differ by {self.noise:.1e}, so the check is weak. Make run repeat one batch, "
                "and draw random numbers from the global generators."
            )
        wanted = self._first.wanted
        for name, tensor in (wanted.outputs | wanted.gradients).items():
            if has_nan(tensor):
                return [*found, f"In the untouched model {name} holds NaN, so only the rest could be checked."]
        return found

    def _baseline_for(self, arguments: Arguments | None) -> Baseline:
        sites = self._runner.call_sites(arguments)
        if sites not in self._baselines:
            self._baselines[sites] = Baseline(self._runner, sites, self._precision)
        return self._baselines[sites]

    def _look_in_float64(
        self, arguments: Arguments, baseline: Baseline, moved: set[str]
    ) -> tuple[str | None, str | None]:
        """Return (rejection, note) for errors that rounding could explain. `moved` names those over the limit."""
        arguments = {key: value for key, value in arguments.items() if key != "backend"}
        arguments["backend"] = "eager"  # which takes float64, and every call
        key = repr(arguments)
        if key not in self._in_float64:
            self._in_float64[key] = self._errors_in_float64(arguments, baseline)
        errors = self._in_float64[key]
        start = "An error over the usual limit was put down to rounding, which can flip a ReLU or a max-pool"
        if isinstance(errors, str):
            note = f"{start}: the untouched model moves as far. That could not be confirmed in float64: {errors}"
            return None, note if moved else None
        limits = {name: _FLOAT64_LIMIT + _TIMES_THE_NOISE * baseline.noise.get(name, 0) for name in errors}
        if any(errors[name] > limit for name, limit in limits.items()):
            return f"in float64 too, {_describe_excess(errors, limits)}", None
        return None, f"{start}: in float64 it is gone." if moved else None

    def _errors_in_float64(self, arguments: Arguments, baseline: Baseline) -> dict[str, float] | str:
        """Return each tensor's error, or the exception that a run in float64 raised."""
        try:
            wanted = baseline.wanted_in_float64
            with self._budget.charging_at_most(0):
                for _ in range(_FLOAT64_WARM_UP_RUNS):
                    baseline.results_in_float64(arguments)
            return relative_errors(baseline.results_in_float64(arguments), wanted, _FLOAT64_LIMIT)
        except Exception as error:
            return describe_error(error)


def _describe_excess(errors: dict[str, float], limits: dict[str, float]) -> str:
    """Name the tensor that is furthest off, and a few more of those over their limits."""
    worst, *others = sorted((name for name in limits if errors[name] > limits[name]), key=lambda name: -errors[name])
    text = f"{worst} differs by {errors[worst]:.1e}, over the limit of {limits[worst]:.1e}"
    named = others[: _MOST_NAMED - 1]
    if len(others) > len(named):
        named.append(f"{len(others) - len(named)} more")
    return f"{text}; also {', '.join(named)}" if named else text
