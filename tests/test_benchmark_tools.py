"""The benchmark suite's arithmetic and guards. Nothing here is timed."""

import itertools
import json
import subprocess
import sys
from unittest import mock

import pytest
import torch

import attn_seq2seq
from attn_seq2seq_kernels.gpu import tiles
from benchmarks import gpu, layer_sweep, measure, plan, revision, rivals, tile_sweep, workloads
from benchmarks.report import Report, Row
from machine import interpreted

CPU = torch.device("cpu")
SHAPE = plan.Shape("test", 2, 6, 16, 16, 2, features=3)


def test_the_report_compares_with_the_fastest_rival_and_shows_losses(tmp_path):
    report = Report(tmp_path, {"gpu": "card", "torch": "2"}, "test", copy_bandwidth=4e9)
    for name, graphed, seconds in [("ours", 0, 2), ("eager", 0, 6), ("sdpa", 0, 3), ("ours", 1, 2), ("eager", 1, 1)]:
        report.rows.append(Row("work", (), name, graphed, None, seconds, 0, 7, seconds / 2, 1, 10, 1e9, True, 0, 0))
    report.save()
    report.plot()
    rows = json.loads((tmp_path / "report.json").read_text())["rows"]
    assert [(row["fastest_rival"], row["speed_over_fastest_rival"]) for row in rows[::3]] == [
        ("sdpa", 1.5),
        ("eager", 0.5),
    ]
    assert (rows[0]["tokens_per_second"], rows[0]["share_of_copy_bandwidth"]) == (5, 0.25)
    assert report.table()[-2:] == ["Ours is behind the fastest rival in 1 of 2 rows.", "  work+graph: 0.50x"]


def row_of(work, contestant, our_speed):
    return Row(work, (), contestant, False, None, our_speed, 0, 7, our_speed, None, 10, 0, False, 0, 0)


def test_our_other_settings_are_not_rivals_and_styles_get_a_mean_for_each_mode(tmp_path):
    report = Report(tmp_path, {}, "test", copy_bandwidth=1)
    for work, speed_up in [("style-dot-a-train-fp32", 2), ("style-dot-b-train-fp32", 8), ("style-dot-a-infer-fp32", 3)]:
        report.rows += [row_of(work, "ours", 1), row_of(work, plan.OUR_KERNELS, 0.5), row_of(work, "eager", speed_up)]
    assert [report.derived(row)["speed_over_fastest_rival"] for row in report.rows[:3]] == [2, 4, 0.5]
    assert report.table()[-2:] == [
        "Geometric mean of 2 styles in training, over eager: 4.00x",
        "Geometric mean of 1 styles in inference, over eager: 3.00x",
    ]


@pytest.mark.parametrize("works", [plan.CPU, plan.GPU, plan.QUICK], ids=["CPU", "GPU", "quick"])
def test_no_two_rows_of_a_plan_share_a_name(works):
    assert len({work.name for work in works}) == len(works)


def test_accelerate_runs_on_auto_unless_the_contestant_names_a_backend():
    work = plan.LIBRARIES[0]
    for device, expected in [("cpu", ["auto", "auto"]), ("cuda", ["auto", "auto", "triton"])]:
        names = work.contestants(on_gpu=device == "cuda")[:-1]
        assert [workloads.Entry(work, name, torch.device(device), work.dtype).backend for name in names] == expected


@pytest.mark.numba
@pytest.mark.parametrize(("contestant", "uses_numba"), [("ours", True), (plan.OUR_EAGER, False)])
def test_one_contestant_runs_accelerate_as_if_numba_were_absent(contestant, uses_numba):
    from attn_seq2seq_kernels.cpu import gru

    work = plan.Work("vocabulary", "none", plan.Shape("language_model", 2, 1, 384, 384, 2), True)
    run = workloads.build(workloads.Entry(work, contestant, CPU, work.dtype))
    with mock.patch.object(gru, "forward", wraps=gru.forward) as kernel:
        run()
    assert kernel.called == uses_numba


@pytest.mark.parametrize("work", [*plan.WITHOUT_ATTENTION, *plan.STYLED], ids=lambda work: work.name)
def test_the_accelerated_rows_are_right_at_a_small_size(work):
    entry = workloads.Entry(work._replace(shape=SHAPE._replace(name=work.shape.name)), "ours", CPU, work.dtype)
    assert workloads.check(entry, workloads.build(entry)()) < 1e-4


@pytest.mark.parametrize("fault", [1.01, torch.nan])
def test_a_wrong_contestant_is_caught_before_it_is_timed(fault):
    entry = workloads.Entry(plan.Work("loop", "location", SHAPE, True), "ours", CPU, torch.float32)
    results = workloads.build(entry)()
    assert workloads.check(entry, results) < 1e-5
    with pytest.raises(AssertionError, match="ours is wrong"):
        workloads.check(entry, [*results[:-1], results[-1] * fault])


@pytest.mark.parametrize("work", [work for work in plan.GPU if not work.uses_accelerate], ids=lambda work: work.name)
def test_every_row_of_the_gpu_plan_is_right_at_a_small_size(work):
    if work.scope == "host":
        work = work._replace(scope="loop")
    for name in {"ours", "eager", "sdpa", "textbook"} & set(work.contestants(on_gpu=False)):
        entry = workloads.Entry(work._replace(shape=SHAPE), name, CPU, work.dtype)
        assert workloads.check(entry, workloads.build(entry)()) < 0.1


@pytest.mark.kernels
def test_the_tile_sweep_runs_right_tiles_and_finds_the_best():
    def clock(launches):
        splits = tiles.choose(None).splits
        names = [f"attention_{way}{part}" for way in ("forward", "backward") for part in ("", "_merge")[:splits]]
        assert [launch.func.name for launch in launches] == names
        return 1 if splits == 4 else 3

    with interpreted():
        line = tile_sweep.sweep(
            workloads.Entry(plan.Work("host", "additive", SHAPE._replace(steps=1), True), "ours", CPU, torch.float32),
            clock,
        )
    assert "the rule takes 3.00x the best of 8 tiles" in line and "splits=4" in line.splitlines()[-1]


@pytest.mark.parametrize(
    "work", [work for work in layer_sweep.WORKS if work.shape.key_width == 48], ids=lambda work: work.name
)
def test_the_layer_sweep_divides_the_untouched_time_by_ours(work, monkeypatch):
    times = itertools.cycle([3, 2, 2, 3])  # the untouched layer and ours, then the other way round
    monkeypatch.setattr(measure, "seconds", lambda run, device: next(times))
    monkeypatch.setattr(layer_sweep, "ROWS", (4,))
    assert layer_sweep.sweep(work, CPU, with_revision=False) == [(work.score, 48, 4, work.training, 1.5, None)]


def test_the_layer_sweep_times_a_loss_for_as_long_as_a_gain(monkeypatch):
    def timings(ours):
        times = itertools.cycle([1, ours, ours, 1])
        taken = []
        monkeypatch.setattr(measure, "seconds", lambda run, device: taken.append(run) or next(times))
        assert layer_sweep.sweep(layer_sweep.QUICK[0], CPU, with_revision=False)[0].speed_up == 1 / ours
        return len(taken)

    monkeypatch.setattr(layer_sweep, "ROWS", (4,))
    assert timings(ours=2) == timings(ours=0.5)


def test_the_layer_sweep_catches_a_wrong_layer(monkeypatch):
    def spoil(model):
        model.layer.register_forward_pre_hook(lambda layer, inputs: (inputs[0] * 1.1, inputs[1]))

    monkeypatch.setattr(attn_seq2seq, "accelerate", spoil)
    with pytest.raises(AssertionError, match="ours is wrong at layer-LSTMCell"):
        layer_sweep.sweep(layer_sweep.QUICK[0], CPU, with_revision=False)


def test_the_layer_grid_names_its_worst_point_and_its_worst_share_of_a_real_speed_up():
    lines = layer_sweep.table(
        [
            layer_sweep.Point("GRU", 48, 1, False, 0.4, 0.9),
            layer_sweep.Point("GRU", 48, 1, True, 3.0, 4.0),
            layer_sweep.Point("GRU", 48, 4, True, 1.1, 1.2),
        ]
    )
    assert lines[2].split() == ["GRU", "48", "0.40", "3.00", "1.10"]
    assert lines[3] == "Worst: 0.40x, GRU 48 at batch 1 in inference."
    assert lines[-1] == "Worst share of the revision's speed-ups: 0.75, GRU 48 at batch 1 in training."


def test_sdpa_gets_a_mask_that_it_need_not_pad():
    keys, lengths = torch.ones(2, 50, 4), torch.tensor([50, 7])
    aligned, dense = (rivals.padding_offsets(keys, lengths, name) for name in ("sdpa", "eager"))
    assert torch.equal(aligned, dense) and aligned.stride() == (64, 64, 1) and dense.is_contiguous()


@pytest.fixture
def repository(tmp_path):
    """Its last commit has both packages, with an operator of the same name as one of ours."""
    files = {
        "attn_seq2seq/__init__.py": (
            "import torch\n"
            "from attn_seq2seq_kernels import ANSWER\n"
            "torch.library.define('attn_seq2seq::slot', '(Tensor old) -> Tensor')\n"
        ),
        "kernels/attn_seq2seq_kernels/__init__.py": "ANSWER = 'committed'\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "First"]):
        subprocess.run([*git, *arguments], cwd=tmp_path, check=True, capture_output=True)
    (tmp_path / "kernels/attn_seq2seq_kernels/__init__.py").write_text("ANSWER = 'edited'\n")
    return tmp_path


def test_a_revision_is_imported_beside_the_package_with_its_own_kernels_and_operators(repository):
    entry = workloads.Entry(plan.LIBRARIES[0], plan.OUR_REVISION, CPU, torch.float32)
    with revision.checked_out("HEAD", repository), mock.patch.dict(sys.modules):
        assert entry.package.ANSWER == "committed"
    assert entry._replace(contestant="ours").package.__name__ == "attn_seq2seq"


def test_an_unknown_revision_is_named(repository):
    with pytest.raises(ValueError, match="git cannot read nowhere"), revision.checked_out("nowhere", repository):
        pass


def test_the_gpu_command_carries_on_past_a_failure_and_a_hang(tmp_path):
    stages = [
        gpu.Stage("hang", ["-c", "import time; time.sleep(600)"], 0.005, needs_gpu=False),
        gpu.Stage("crash", ["-c", "raise OSError('the cause')"], 1, needs_gpu=False),
        gpu.Stage("rows", ["-c", "pass"], 1),
        gpu.Stage("last", ["-c", "import attn_seq2seq_kernels; print('done')"], 1, needs_gpu=False),
    ]
    assert not gpu.run_stages(stages, tmp_path, 100, has_gpu=False)
    assert summary_of(tmp_path) == ["STOPPED at its time limit", "FAILED", "skipped: there is no GPU", "passed"]
    assert "the cause" in (tmp_path / "crash.log").read_text() and (tmp_path / "last.log").read_text() == "done\n"


@pytest.mark.parametrize("used", [0, 1], ids=["every stage ends at once", "every stage uses all its time"])
def test_the_last_stage_gets_its_share_and_whatever_the_others_left(used, tmp_path, monkeypatch):
    clock = mock.Mock(now=0)
    clock.monotonic = lambda: clock.now
    allowed = []

    def run(stage, folder, seconds):
        allowed.append(seconds)
        (folder / f"{stage.name}.log").touch()
        clock.now += used * seconds
        return "passed"

    monkeypatch.setattr(gpu, "time", clock)
    monkeypatch.setattr(gpu, "_run", run)
    assert gpu.run_stages(gpu.stages(), tmp_path, 510, has_gpu=True)
    assert allowed[-1] == pytest.approx(510 * gpu.stages()[-1].share if used else 510)
    assert min(allowed) > 2 * gpu._SECONDS_TO_FINISH_A_ROW


def summary_of(folder):
    """Without the stages' times."""
    return [line.split(" s  ")[-1].strip() for line in (folder / "summary.txt").read_text().splitlines()]


def test_a_stage_can_show_its_log_in_the_summary(tmp_path, capsys):
    stage = gpu.Stage("tune", ["-c", "print('first'); print('second')"], 1, shows_log=True)
    assert gpu.run_stages([stage], tmp_path, 100, has_gpu=True)
    assert summary_of(tmp_path) == ["passed", "first", "second"]
    assert capsys.readouterr().out == (tmp_path / "summary.txt").read_text()


def test_a_stage_names_the_rows_that_it_had_no_time_for(tmp_path):
    pytest.importorskip("pytest_benchmark")
    rows = ["-m", "pytest", "-p", "no:cacheprovider", "benchmarks", "--quick", "-k", "host-dot"]
    stage = gpu.Stage("rows", [*rows, "--minutes=1e-9", f"--report={tmp_path / 'rows'}"], 1)
    assert gpu.run_stages([stage], tmp_path, 600, has_gpu=True)
    expected = ["partial: these rows were not reached", "host-dot-tiny-train-fp32", "host-dot-tiny-infer-fp32"]
    assert summary_of(tmp_path) == expected

    assert gpu.run_stages([stage._replace(arguments=["-c", "pass"])], tmp_path, 600, has_gpu=True)
    assert summary_of(tmp_path) == ["passed"]


def test_peak_memory_counts_the_freeing_of_what_the_last_run_kept():
    kept = [torch.empty(1 << 20, dtype=torch.uint8)]

    def run():
        kept.clear()
        kept.append(torch.empty(1 << 20, dtype=torch.uint8))
        torch.empty(1 << 10, dtype=torch.uint8)

    assert measure.peak_bytes(run, torch.device("cpu")) == 1 << 10
