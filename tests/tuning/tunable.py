"""Small models to tune, and a clock that only their runs move."""

import contextlib
import math
import warnings

import torch
from torch import nn

from attn_seq2seq import autotune
from attn_seq2seq.swaps.install import installed
from attn_seq2seq.tuning import candidates
from attn_seq2seq.tuning.checking import Checker
from attn_seq2seq.tuning.measure import Budget
from attn_seq2seq.tuning.precision import precision_of
from attn_seq2seq.tuning.runner import leaving_no_trace
from benchmarks.styles import ALL_STYLES
from machine import DEVICE

WIDTH = 8
STEPS = 3


class Looper(nn.Module):
    """Layers in a loop, and no attention."""

    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(WIDTH, WIDTH)
        self.output = nn.Linear(WIDTH, 5)

    def forward(self, inputs):
        hidden = None
        logits = []
        for step_input in inputs:
            hidden = self.cell(step_input, hidden)
            logits.append(self.output(hidden))
        return torch.stack(logits)


def looper(kind=Looper):
    return kind().to(DEVICE), torch.randn(STEPS, 4, WIDTH, device=DEVICE)


def tiny(name):
    style = ALL_STYLES[name](batch=3, source=5, steps=3, width=WIDTH, encoder_width=12, words=7)
    inputs = [input.to(DEVICE) if torch.is_tensor(input) else input for input in style.inputs]
    return style, style.model.to(DEVICE), inputs


def candidates_of(model, run):
    """What `autotune` would try, with no check and no timing."""
    with leaving_no_trace(model, run) as runner, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "accelerate ", UserWarning)
        runner.inspect()
        return candidates.find(runner)


def is_accelerated(model):
    return backend_of(model) is not None


def backend_of(model):
    """None if it is untouched."""
    return next((swap.backend for module in model.modules() for swap in installed(module) if swap.description), None)


@contextlib.contextmanager
def checking(model, run, arguments):
    """Gives a function that checks this setting as `autotune` does, with no search and no timing."""
    with leaving_no_trace(model, run) as runner:
        runner.inspect()
        checker = Checker(runner, precision_of(runner.model, DEVICE, runner.watch.dtypes), Budget(math.inf))
        runner.warm_up(lambda: runner.apply(arguments))

        def check_now():
            result = checker.check(arguments)
            runner.put_back()
            return result

        yield check_now


def check(model, run, **arguments):
    with checking(model, run, {"backend": "eager"} | arguments) as check_now:
        return check_now()


class Clock:
    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now

    def tune(self, model, run, cost=None, **options):
        """`cost()` gives each run's seconds. By default any setting is twice as fast as the untouched model."""

        def timed_run():
            self.now += cost() if cost else 0.5 if is_accelerated(model) else 1.0
            return run()

        return autotune(model, timed_run, **{"seconds": 1000, "progress": False} | options)
