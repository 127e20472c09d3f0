"""A setting keeps its swaps, and so all that they have compiled, from its first run to the end."""

import pytest
import torch
from tunable import Looper, backend_of, looper

from attn_seq2seq import accelerate
from attn_seq2seq.swaps import install
from attn_seq2seq.swaps.base import Swap, class_method
from attn_seq2seq.tuning import runner, switching

pytestmark = pytest.mark.usefixtures("few_rounds")


class Compiling(Swap):
    """A named step. Its first runs are slow, and its second installs another swap."""

    description = "a test's"

    def __init__(self, backend, clock, slow_runs=0, inner=None, is_wrong=False):
        super().__init__(backend)
        self.clock, self.slow_runs, self.inner, self.is_wrong = clock, slow_runs, inner, is_wrong
        self.runs = self.closes = 0

    def run(self, module, *arguments):
        assert not self.closes
        self.runs += 1
        self.clock.now += 300 * (self.runs <= self.slow_runs)
        if self.inner and self.runs == 2:
            install.install(module.output, self.inner)
        assert not self.inner or (install.swap_of(module.output) is self.inner) == (self.runs >= 2)
        return class_method(module, "forward")(*arguments) + (self.is_wrong and self.runs > self.slow_runs)

    def close(self, module):
        self.closes += 1


@pytest.fixture
def build_with(monkeypatch):
    """Makes each setting one `Compiling` swap, and gives the list of those that were built."""

    def patch(make):
        built = []

        def build(model, backend="auto"):
            built.append(make(backend))
            install.install(model, built[-1])

        monkeypatch.setattr(switching, "accelerate", build)
        return built

    return patch


def test_each_setting_is_built_once_and_only_the_winner_stays_open(clock, build_with):
    model, inputs = looper()
    built = build_with(lambda backend: Compiling(backend, clock, 3, Compiling(backend, clock)))
    report = clock.tune(model, lambda: model(inputs), seconds=30)
    winner, loser = built
    assert report.arguments == {} and not report.left_out and "Rejected" not in str(report)
    assert all(time == 0.5 for trial in report.trials for time in trial.times)
    assert install.swap_of(model) is winner and install.swap_of(model.output) is winner.inner
    assert [swap.closes for swap in (winner, winner.inner, loser, loser.inner)] == [0, 0, 1, 1]


@pytest.mark.parametrize("slow_runs", [1, 3, runner.MOST_WARM_UP_RUNS])
def test_the_check_runs_after_the_compiling(clock, build_with, slow_runs):
    model, inputs = looper()
    built = build_with(lambda backend: Compiling(backend, clock, slow_runs, is_wrong=True))
    assert clock.tune(model, lambda: model(inputs)).arguments is None
    assert [swap.closes for swap in built] == [1, 1]


def test_an_error_closes_the_settings_and_leaves_the_callers_own_open(clock, build_with):
    model, inputs = looper()
    own = Compiling("numba", clock)
    install.install(model, own)
    built = build_with(lambda backend: Compiling(backend, clock))

    def run():
        if backend_of(model) == "eager":
            raise KeyboardInterrupt
        return model(inputs)

    with pytest.raises(KeyboardInterrupt):
        clock.tune(model, run)
    assert install.swap_of(model) is own and [swap.closes for swap in (own, *built)] == [0, 1, 1]


def test_the_callers_own_setting_can_be_run_and_leaves_no_trace(clock):
    model, inputs = looper()
    own = Compiling("eager", clock, 3, Compiling("eager", clock))
    install.install(model, own)
    model.calls = []
    with runner.leaving_no_trace(model, lambda: (model.calls.append(1), model(inputs))) as running:
        running.inspect()
        running.warm_up(running.put_back, usual_seconds=1)
    assert own.runs == 4 and not own.closes and install.swap_of(model.output) is own.inner
    assert not model.calls and model.cell.weight_hh.grad is None


def test_switching_and_checking_make_dynamo_trace_nothing_again(clock, monkeypatch):
    traces = []

    class Traced(Swap):
        description = "a test's"

        def __init__(self, backend):
            super().__init__(backend)
            self.step = torch.compile(lambda module, inputs: module.output(inputs), backend=self.count, fullgraph=True)

        def count(self, graph, _):
            traces.append(self.backend)
            return graph

        def run(self, module, inputs):
            return self.step(module, inputs)

    class Model(Looper):
        def forward(self, inputs):
            return self.output(inputs)

    def build(model, backend="auto"):
        accelerate(model, backend=backend)
        install.install(model, Traced(backend))

    monkeypatch.setattr(switching, "accelerate", build)
    model, inputs = looper(Model)
    report = clock.tune(model, lambda: [model(step) for step in inputs])
    assert "Rejected" not in str(report) and traces == ["auto", "eager"]
