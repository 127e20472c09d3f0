"""`autotune` tries the settings of `accelerate` on the user's own run, checks each, and keeps the fastest."""

import contextlib
import numbers
import sys
import warnings
from collections.abc import Callable

from ..swaps import Model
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
        seconds: No new trial starts after this long. Compiling and warming up do not count.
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


def _check_seconds(seconds: object) -> None:
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real):
        raise TypeError(f"seconds must be a number, got {seconds!r}")
    if not float(seconds) >= 0:
        raise ValueError(f"seconds must be 0 or more, got {seconds}")


def _say(message: str) -> None:
    if sys.stderr is not None:  # or `print` would use standard output
        with contextlib.suppress(OSError, ValueError):  # it is closed
            print(f"autotune: {message}", file=sys.stderr, flush=True)
