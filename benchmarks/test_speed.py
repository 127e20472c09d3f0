"""Every row is checked, then timed. Speed is reported, never asserted.

A machine's speed drifts. So each timed round of a rival follows a round of ours, and ratios come from those pairs.
"""

import contextlib
import functools
import operator
import statistics
from typing import Any, NamedTuple

import pytest
import torch

from . import layer_sweep, libraries, measure, replayed, tile_sweep, workloads
from .conftest import DEVICE
from .plan import Work
from .report import Report, Row

_MIN_ROUNDS = 7
_MAX_ROUNDS = 300
_RUNS_TO_TRACE = 3  # so that the run that is checked takes the route that is timed


class _Ready(NamedTuple):
    run: workloads.Run
    ungraphed: workloads.Run
    error: float | None


def _ready(entry: workloads.Entry) -> _Ready:
    """Build, check without TF32, and warm up as it will be timed."""
    run = ungraphed = workloads.build(entry)
    if entry.graphed and entry.work.scope != "beam":  # a search replays its own step
        run = measure.graphed(run)
    with measure.cudnn_tf32(False):
        for _ in range(_RUNS_TO_TRACE if entry.contestant != "eager" and entry.work.uses_accelerate else 0):
            run()
        first = run()
        error = None if entry.work.scope == "host" else workloads.check(entry, first)
    run()
    return _Ready(run, ungraphed, error)


_ours = functools.lru_cache(maxsize=1)(_ready)


def _seconds_to_spend(work: Work, config: pytest.Config) -> float:
    if DEVICE.type == "cuda" or config.getoption("quick"):
        return 0.25
    return 2.0 if work.uses_accelerate else 1.0  # there, a few per cent decide between a tie and a loss


def test_speed(benchmark: Any, report: Report, pytestconfig: pytest.Config, work: Work, contestant: str) -> None:
    name, _, graph = contestant.partition("+")
    device = DEVICE
    context = contextlib.nullcontext()
    if work.scope == "translator":
        pytest.importorskip("attn_seq2seq.translator", reason="needs the translator extra")
    if work.library is not None and not libraries.is_installed(work.library):
        pytest.skip(f"needs {work.library}")
    if work.scope == "host":  # the real launch path, with a null launcher
        device = torch.device("cpu")
        context = pytest.importorskip("rig").offline(record=False)
    if work.scope == "replay_host":  # on the stand-in for CUDA graphs
        device = torch.device("cpu")
        context = pytest.importorskip("rig").graphs()
    entry = workloads.Entry(work, name, device, work.dtype, bool(graph))
    cold = work.scope == "step"
    our_times = []
    settle = functools.partial(measure.evict_cache if cold else measure.synchronize, device)

    # Users' models run with torch's defaults.
    with context as graphs, measure.cudnn_tf32(work.uses_accelerate), contextlib.ExitStack() as stack:
        ours = _ours(entry._replace(contestant="ours"))
        run, ungraphed, error = ours if name == "ours" else _ready(entry)
        if work.scope == "replay_host":
            stack.enter_context(replayed.without_device_work(graphs, ours.run))
            replays = graphs.replays
            ours.run()
            assert graphs.replays - replays >= 0.95 * work.steps * (1 + work.training), "steps were not replayed"

        def before() -> None:
            if name != "ours":
                settle()
                our_times.append(measure.seconds(ours.run, device))
            settle()

        def timed() -> None:
            run()
            measure.synchronize(device)

        budget = _seconds_to_spend(work, pytestconfig)
        rounds = int(budget / (measure.seconds(before, device) + measure.seconds(timed, device)))
        our_times.clear()
        benchmark.group = f"{work.name}+graph" if graph else work.name
        benchmark.pedantic(timed, setup=before, rounds=min(max(rounds, _MIN_ROUNDS), _MAX_ROUNDS))
        stats = benchmark.stats.stats
        device_seconds = measure.device_seconds(run, device, stats.median, cold)
        peak_bytes = measure.peak_bytes(ungraphed, device)

    row = Row(
        work=work.name,
        shape=(*work.shape[1:5], work.steps),
        contestant=name,
        graphed=bool(graph),
        sdpa_backend=measure.sdpa_backend(ungraphed) if name == "sdpa" and not graph else None,
        wall_seconds=stats.median,
        spread=stats.iqr / stats.median,
        rounds=stats.rounds,
        our_speed=statistics.median(map(operator.truediv, stats.data, our_times)) if our_times else 1.0,
        device_seconds=device_seconds,
        tokens=work.shape.batch * work.steps,
        least_bytes=workloads.least_bytes(work),
        cold_cache=cold,
        peak_bytes=peak_bytes,
        relative_error=error,
    )
    benchmark.extra_info.update(vars(row))
    report.rows.append(row)
    report.save()


@pytest.mark.layers
def test_layers(report: Report, pytestconfig: pytest.Config, work: Work) -> None:
    report.layers += layer_sweep.sweep(work, DEVICE, with_revision=bool(pytestconfig.getoption("against")))
    report.save()


@pytest.mark.sweep
@pytest.mark.parametrize("work", tile_sweep.WORKS, ids=lambda work: work.name)
def test_tile_sweep(report: Report, pytestconfig: pytest.Config, work: Work) -> None:
    if DEVICE.type != "cuda":
        pytest.skip("the tile sweep needs a GPU")
    if pytestconfig.getoption("quick"):
        pytest.skip("the tile sweep is not quick")
    report.tile_sweep.append(tile_sweep.sweep(workloads.Entry(work, "ours", DEVICE, work.dtype)))
    report.save()
