"""`autotune` keeps the fastest right setting of `accelerate` for the user's run, and `explain` says what ran."""

import contextlib
import numbers
import sys
import warnings
from collections.abc import Callable

from ..swaps import Model
from .explanation import Explanation, explain_run
from .measure import Budget
from .report import TuningReport
from .runner import leaving_no_trace
from .trials import tune

__all__: list[str] = []


def autotune(model: Model, run: Callable[[], object], *, seconds: float = 60, progress: bool = True) -> TuningReport:
    """Apply the setting of `accelerate` that is fastest on this machine and gives the same results, if one is faster.

    The model's state is put back, also after an error. The report names any part of it that cannot be.

    Args:
        model: A whole network, just its decoder, or a list or tuple of modules, whose names then start with the index.
            If it was accelerated before, that setting is replaced.
        run: Takes no arguments, calls the model on a typical batch, and returns a tensor or a NumPy array, or tuples,
            lists and dicts that hold some. If one needs a gradient, the backward pass is checked and timed too.
        seconds: No new trial starts after this long. Tracing, compiling, capturing and warming up do not count.
        progress: Whether to say on standard error what is being tried.

    Returns:
        A report to print, with the winner's `arguments` for `accelerate` and its `speed_up`.
    """
    _check_seconds(seconds)
    with leaving_no_trace(model, run) as runner, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "accelerate ", UserWarning)  # that it found nothing: the report says so
        report = tune(runner, Budget(seconds), _say if progress else lambda _: None)
    runner.keep(report.arguments)
    return report


def explain(model: Model, run: Callable[[], object]) -> Explanation:
    """Say what an accelerated model really runs: what is fused, replayed or taken over, and why the rest is not.

    The model's state is put back, also after an error, and its setting stays.

    Args:
        model: What was given to `accelerate` or `autotune`: a module, or a list or tuple of them.
        run: Takes no arguments, calls the model on a typical batch, and returns its results, as for `autotune`.

    Returns:
        An explanation to print. Its counts are of one run, after a warm-up.
    """
    with leaving_no_trace(model, run) as runner:
        return explain_run(runner)


def _check_seconds(seconds: object) -> None:
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real):
        raise TypeError(f"seconds must be a number, got {seconds!r}")
    if not float(seconds) >= 0:
        raise ValueError(f"seconds must be 0 or more, got {seconds}")


def _say(message: str) -> None:
    if sys.stderr is not None:  # or `print` would use standard output
        with contextlib.suppress(OSError, ValueError):  # it is closed
            print(f"autotune: {message}", file=sys.stderr, flush=True)
