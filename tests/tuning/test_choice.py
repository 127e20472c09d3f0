"""Which setting wins, how the time is spent, and what the report says."""

import copy
import io
import itertools
import math
import os
import random
import re
import sys

import pytest
import torch
from torch import nn
from tunable import WIDTH, Looper, backend_of, is_accelerated, looper

from attn_seq2seq import accelerate, autotune, demo, restore
from attn_seq2seq.ops import backends
from attn_seq2seq.tuning import measure, race
from machine import DEVICE, HAS_GPU


def costs(model, untouched=1.0, **by_backend):
    return lambda: by_backend.get(backend_of(model), untouched)


def test_the_fastest_setting_is_applied_and_its_line_does_the_same(clock):
    model, inputs = looper()
    fresh = copy.deepcopy(model)
    report = clock.tune(model, lambda: model(inputs), costs(model, auto=0.5, eager=0.25))
    assert report.arguments == {"backend": "eager"} and report.speed_up == pytest.approx(4)
    assert backend_of(model) == "eager"
    exec(re.search(r"accelerate\(model.*", str(report))[0], {"accelerate": accelerate, "model": fresh})
    assert [type(module) for module in fresh.modules()] == [type(module) for module in model.modules()]
    assert backend_of(fresh) == "eager"
    assert re.search(r'\* backend="eager" +250 ms +4.00x +\d+ kB +\S+\n', str(report))
    assert re.search(r"untouched +1000 ms +1.00x", str(report))
    assert re.search(r"Device: .*; forward and backward", str(report))


def test_a_named_backend_must_lead_auto_by_more_than_noise(clock):
    model, inputs = looper()
    report = clock.tune(model, lambda: model(inputs), costs(model, auto=0.5, eager=0.48))
    assert report.arguments == {} and backend_of(model) == "auto"


@pytest.mark.numba
@pytest.mark.skipif(HAS_GPU, reason="the inputs are on a GPU")
@pytest.mark.parametrize(("dtype", "backend"), [(torch.float32, "numba"), (torch.float64, "eager")])
def test_the_named_backend_is_the_best_for_the_tensors(clock, few_rounds, dtype, backend):
    model, inputs = looper()
    model.to(dtype)
    report = clock.tune(model, lambda: model(inputs.to(dtype)), costs(model, **{backend: 0.5}))
    assert report.arguments == {"backend": backend}


@pytest.mark.parametrize(("cost", "wins"), [(1.5, False), (0.97, False), (0.9, True)])
def test_only_a_worthwhile_gain_is_applied(clock, cost, wins):
    model, inputs = looper()
    report = clock.tune(model, lambda: model(inputs), costs(model, auto=cost, eager=cost))
    assert is_accelerated(model) == wins
    if not wins:
        assert report.arguments is None and report.speed_up == 1.0 and "nothing was changed" in str(report)


def raced(seed, gain, seconds):
    """Whether one of four settings wins, on a machine where a run takes up to twice its time."""
    noise = random.Random(seed)
    untouched = race.Trial(None)
    trials = [race.Trial({}) for _ in range(4)]

    def time_once(trial):
        trial.times.append(noise.uniform(1, 2) / (1 if trial is untouched else gain))

    race.race(untouched, trials, time_once, measure.Budget(seconds))
    return race.winner(untouched, trials) is not None


@pytest.mark.parametrize(("seconds", "gain"), [(math.inf, 1.3), (0, 3)])
def test_noise_does_not_win_and_a_real_gain_does(seconds, gain):
    assert sum(raced(seed, 1, seconds) for seed in range(100)) <= 3
    assert sum(raced(seed, gain, seconds) for seed in range(100)) >= 97


def test_a_small_but_steady_gain_wins_in_few_rounds(clock, few_rounds):
    model, inputs = looper()
    assert clock.tune(model, lambda: model(inputs), costs(model, auto=0.9)).arguments == {}


def test_a_gain_that_noise_hides_is_reported_with_its_spread(clock, few_rounds):
    model, inputs = looper()
    paces = itertools.cycle([0.5, 1.25, 1 / 1.3])
    report = clock.tune(model, lambda: model(inputs), lambda: next(paces) if backend_of(model) == "auto" else 1)
    shown = " ".join(str(report).split())
    assert report.arguments is None and "The timing was too noisy to show a gain, so nothing was changed" in shown
    assert "measured 1.30x, but its timing had a spread from 0.80x to 2.00x over 3 rounds" in shown


def test_each_rows_speed_up_follows_from_its_time(clock):
    """The machine slows down after a setting that is far behind has stopped being timed: 13 runs and 3 rounds in."""
    model, inputs = looper()
    cost = costs(model, auto=0.5, eager=0.9)
    runs = itertools.count()
    report = clock.tune(model, lambda: model(inputs), lambda: cost() * (1 if next(runs) < 13 + 3 * 3 else 3))
    rows = [(float(time), float(gain)) for time, gain in re.findall(r"([\d.]+) ms +([\d.]+)x", str(report))]
    assert [gain for _, gain in rows] == [1, 2, 1.11] and report.trials[1].seconds == pytest.approx(0.9)
    assert [time for time, _ in rows] == [3000, 1500, 2700]


def test_a_list_of_modules_is_tuned_and_its_line_does_the_same(clock, few_rounds):
    decoder, inputs = looper()
    models = [nn.Linear(WIDTH, WIDTH).to(DEVICE), decoder]
    fresh = copy.deepcopy(models)

    def run():
        logits = decoder(models[0](inputs))
        return logits * 1.1 - 0.1 * logits.detach() if backend_of(decoder) == "auto" else logits

    report = clock.tune(models, run, costs(decoder, eager=0.5))
    assert re.search(r"the gradient of 1\.(cell|output)\.|the gradient of 0\.", report.trials[0].rejection)
    exec(re.search(r"paste:\s+(.*)", str(report))[1], {"accelerate": accelerate, "model": fresh})
    assert [backend_of(each) for each in (*models, *fresh)] == ["eager"] * 4


def test_the_names_in_a_tuple_start_with_the_index(clock, one_round):
    captioner = demo.PlainCaptioner(5, 12, WIDTH).to(DEVICE)
    models = nn.Linear(3, 12).to(DEVICE), captioner
    image = torch.randn(2, 5, 3, device=DEVICE)
    words = torch.zeros(2, 3, dtype=torch.long, device=DEVICE)
    report = clock.tune(models, lambda: captioner(models[0](image), words), costs(captioner, auto=0.5), seconds=20)
    assert report.arguments["attention"].startswith("1") and "# model: the same list" in str(report)
    restore(models)
    assert report.arguments["attention"] in accelerate(models, **report.arguments)


def test_a_machine_that_speeds_up_favours_no_setting(clock):
    model, inputs = looper()
    runs = itertools.count()
    assert clock.tune(model, lambda: model(inputs), lambda: 0.97 ** next(runs)).arguments is None


def test_an_mlp_is_left_alone_whatever_the_clock_says(clock):
    activation = nn.ReLU()
    model = nn.Sequential(nn.Linear(8, 8), activation, nn.Linear(8, 8), activation, nn.Linear(8, 2)).to(DEVICE)
    report = clock.tune(model, lambda: model(torch.ones(4, 8, device=DEVICE)))
    assert report.arguments is None and report.speed_up == 1.0 and not is_accelerated(model)
    assert "no layer or attention in a loop, so nothing was changed" in str(report)


def test_a_single_step_of_a_recurrent_layer_is_tried(clock, few_rounds):
    model, inputs = looper()
    assert clock.tune(model, lambda: model(inputs[:1])).arguments == {}


@pytest.mark.parametrize(("seconds", "tried"), [(0, 0), (10, 1), (20, 2)])
def test_no_trial_starts_after_the_time_is_up(clock, seconds, tried):
    model, inputs = looper()
    report = clock.tune(model, lambda: model(inputs), seconds=seconds)
    left_out = str(report).partition("Left out for lack of time")[2]
    assert left_out.count("accelerate(") == 2 - tried
    assert ('accelerate(model, backend="eager")' in left_out) == (tried < 2)
    assert report.arguments == ({} if tried else None)
    warming_up = tried * 2 * 0.5
    assert clock.now - warming_up <= max(seconds + 2, 12)  # the first two runs are free too


def test_a_setting_that_is_far_behind_stops_being_timed(clock):
    model, inputs = looper()
    leader, laggard = clock.tune(model, lambda: model(inputs), costs(model, auto=0.5, eager=0.9)).trials
    assert len(laggard.times) == race.FEWEST_ROUNDS < len(leader.times)


def test_compiling_is_not_counted(clock):
    model, inputs = looper()
    compiled = set()

    def cost():
        backend = backend_of(model)
        if backend not in compiled:
            compiled.add(backend)
            return 500
        return 0.5 if backend else 1

    report = clock.tune(model, lambda: model(inputs), cost, seconds=60)
    assert "Left out" not in str(report) and report.speed_up == pytest.approx(2)


def test_the_backward_pass_is_timed(clock, few_rounds):
    model, inputs = looper()

    def wait(_):
        clock.now += 1

    def run():
        logits = model(inputs)
        logits.register_hook(wait)
        return logits

    assert clock.tune(model, run).speed_up == pytest.approx(2 / 1.5)


def test_an_accelerator_is_waited_for(clock, monkeypatch):
    queued = [5]

    def finish(_):
        clock.now += sum(queued)
        queued.clear()

    monkeypatch.setattr(torch.accelerator, "synchronize", finish)
    stopwatch = measure.Stopwatch([torch.device("cuda:0"), torch.device("cpu")])
    with stopwatch.running():
        queued.append(2)
    assert stopwatch.seconds == 2


def test_peak_memory_counts_what_is_alive_at_once():
    def work():
        for _ in range(3):
            torch.empty(1 << 20, dtype=torch.uint8, device=DEVICE).clone()

    assert measure.peak_bytes(work, DEVICE) == 2 << 20


def test_the_environments_backend_is_written_out(clock, few_rounds, monkeypatch):
    monkeypatch.setenv(backends.ENVIRONMENT_VARIABLE, "eager")
    model, inputs = looper()
    report = clock.tune(model, lambda: model(inputs))
    assert report.arguments == {"backend": "eager"} and "ATTN_SEQ2SEQ_BACKEND is set" in str(report)
    monkeypatch.setenv(backends.ENVIRONMENT_VARIABLE, "fast")
    with pytest.raises(ValueError, match="ATTN_SEQ2SEQ_BACKEND must be"):
        autotune(model, pytest.fail)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("progress", [True, False])
def test_progress_goes_to_standard_error_and_nothing_else_is_printed(clock, few_rounds, capfd, progress):
    model, inputs = looper()
    clock.tune(model, lambda: model(inputs), progress=progress)
    shown = capfd.readouterr()
    assert not shown.out
    assert all(line.startswith("autotune: ") for line in shown.err.splitlines())
    assert ("checking 1 of 2" in shown.err) if progress else not shown.err


@pytest.mark.parametrize("stream", ["None", "closed", "without its descriptor"])
def test_a_closed_standard_error_is_no_obstacle(clock, few_rounds, capfd, monkeypatch, stream):
    model, inputs = looper()
    original = os.dup(2)
    closed = io.TextIOWrapper(io.FileIO(2, "w", closefd=False), write_through=True)
    if stream == "closed":
        closed.close()
    monkeypatch.setattr(sys, "stderr", None if stream == "None" else closed)
    os.close(2)
    try:
        report = clock.tune(model, lambda: model(inputs), progress=True)
    finally:
        os.dup2(original, 2)
        os.close(original)
        monkeypatch.undo()
    assert report.arguments == {} and report.untouched.peak_bytes and not capfd.readouterr().out


def test_the_loops_layers_that_are_passed_over_are_named_with_the_reason(clock, few_rounds):
    class Scaled(nn.Linear):
        pass

    class Model(Looper):
        def __init__(self):
            super().__init__()
            self.output = Scaled(WIDTH, 5)
            self.unused = Scaled(WIDTH, 5)
            self.encoder = nn.GRU(WIDTH, WIDTH // 2, bidirectional=True)
            self.cell.forward = self.cell.forward

        def forward(self, inputs):
            packed, _ = self.encoder(nn.utils.rnn.pack_sequence(inputs.unbind(1)))
            return super().forward(nn.utils.rnn.pad_packed_sequence(packed)[0])

    model, inputs = looper(Model)
    shown = str(clock.tune(model, lambda: model(inputs)))
    assert "output: Scaled is a subclass of Linear" in shown and "unused" not in shown
    assert "encoder" not in shown  # it is called once, so no edit would gain anything
    assert "cell: its forward is set on the instance" in shown


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"model": "model"}, TypeError, "model must be an nn.Module"),
        ({"model": [Looper(), 3]}, TypeError, r"model\[1\] must be an nn.Module"),
        ({"model": nn.LazyLinear(3)}, ValueError, "weight has no values yet"),
        ({"model": nn.Linear(2, 2, device="meta")}, ValueError, "weight has no values yet"),
        ({"run": torch.ones(1)}, TypeError, "run must be a function"),
        ({"run": nn.Linear(2, 2)}, TypeError, "run must be a function"),
        ({"seconds": "60"}, TypeError, "seconds must be a number"),
        ({"seconds": True}, TypeError, "seconds must be a number"),
        ({"seconds": -1}, ValueError, "seconds must be 0 or more"),
        ({"seconds": math.nan}, ValueError, "seconds must be 0 or more"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        autotune(**{"model": Looper(), "run": pytest.fail} | arguments)
