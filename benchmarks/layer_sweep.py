"""`accelerate` on one layer in a loop, over a grid of sizes: where does "auto" gain, and does it ever lose?"""

import copy
import itertools
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from . import measure, workloads
from .entry import Entry, Run, finish
from .plan import OUR_REVISION, Shape, Work

LAYERS = ("Linear", "GRUCell", "LSTMCell", "GRU", "LSTM")
WIDTHS = (48, 128, 256, 512, 1024)
ROWS = (1, 4, 16, 32, 64)
_STEPS = 12
_MIN_ROUNDS = 6
_MAX_ROUNDS = 100
_SECONDS_PER_POINT = 0.2


def _work(layer: str, width: int, training: bool) -> Work:
    """One line of the grid. Its batch is set for each point."""
    return Work("layer", layer, Shape(f"width_{width}", 0, 1, width, width, _STEPS), training)


WORKS = [_work(layer, width, training) for layer in LAYERS for width in WIDTHS for training in (False, True)]
QUICK = [_work("LSTMCell", 48, training) for training in (False, True)]


class Point(NamedTuple):
    layer: str
    width: int
    rows: int
    training: bool
    speed_up: float  # over the untouched layer
    revision_speed_up: float | None


class _Loop(nn.Module):
    def __init__(self, layer: str, width: int) -> None:
        super().__init__()
        self.layer = getattr(nn, layer)(width, width)

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        if isinstance(self.layer, nn.Linear):
            return [self.layer(input) for input in inputs]
        state = None
        outputs = []
        for input in inputs:
            if isinstance(self.layer, nn.RNNBase):
                output, state = self.layer(input.unsqueeze(0), state)
                outputs.append(output.squeeze(0))
            else:
                state = self.layer(input, state)
                outputs.append(state[0] if isinstance(state, tuple) else state)
        return outputs


def _run(entry: Entry, loop: nn.Module, inputs: list[Tensor], upstream: list[Tensor]) -> Run:
    """Contestants share the weights: where a tensor happens to lie in memory changes its speed."""
    model = copy.deepcopy(loop, {id(parameter): parameter for parameter in loop.parameters()})
    if entry.is_ours:
        entry.package.accelerate(model)
    return finish(entry, lambda: model(inputs), [*inputs, *model.parameters()], upstream)


def _rounds(runs: dict[str, Run], device: torch.device) -> list[dict[str, float]]:
    """They run in every order in turn, since each finds the heap and the caches as the one before left them."""
    rounds: list[dict[str, float]] = []
    orders = itertools.cycle(itertools.permutations(runs))
    spent = 0.0
    while len(rounds) < _MIN_ROUNDS or (spent < _SECONDS_PER_POINT and len(rounds) < _MAX_ROUNDS):
        rounds.append({name: measure.seconds(runs[name], device) for name in next(orders)})
        spent += sum(rounds[-1].values())
    return rounds


def _speed_ups(runs: dict[str, Run], device: torch.device) -> dict[str, float]:
    """Each contestant's median speed over the untouched layer. No point is timed again, whatever its result."""
    rounds = _rounds(runs, device)
    return {name: statistics.median(times["eager"] / times[name] for times in rounds) for name in runs}


def sweep(work: Work, device: torch.device, with_revision: bool) -> list[Point]:
    """Each contestant is checked against the untouched layer before it is timed, which also warms it up."""
    torch.manual_seed(0)
    width = work.shape.key_width
    untouched = Entry(work, "eager", device, work.dtype)
    loop = untouched.place(_Loop(work.score, width))
    ours = ["ours", OUR_REVISION] if with_revision else ["ours"]
    points = []
    for rows in ROWS:
        inputs = [untouched.random(rows, width) for _ in range(work.steps)]
        upstream = [untouched.random(rows, width, leaf=False) for _ in inputs]
        runs = {"eager": _run(untouched, loop, inputs, upstream)}
        expected = runs["eager"]()
        for name in ours:
            entry = untouched._replace(contestant=name)
            runs[name] = _run(entry, loop, inputs, upstream)
            workloads.compare(entry, runs[name](), expected)
        found = _speed_ups(runs, device)
        points.append(Point(work.score, width, rows, work.training, found["ours"], found.get(OUR_REVISION)))
    return points


def _where(point: Point) -> str:
    mode = "training" if point.training else "inference"
    return f"{point.layer} {point.width} at batch {point.rows} in {mode}"


def _grid(points: Sequence[Point], value: Callable[[Point], float | None]) -> list[str]:
    lines = [f"  {'Layer, width':<16}{'Inference':<34}Training"]
    for layer, width in dict.fromkeys((point.layer, point.width) for point in points):
        own = [point for point in points if (point.layer, point.width) == (layer, width)]
        inference = " ".join(f"{value(point):5.2f}" for point in own if not point.training)
        training = " ".join(f"{value(point):5.2f}" for point in own if point.training)
        lines.append(f"  {f'{layer} {width}':<15}{inference:<34}{training}".rstrip())
    return lines


def table(points: Sequence[Point]) -> list[str]:
    worst = min(points, key=lambda point: point.speed_up)
    lines = [
        f"Layer sweep: speed over the untouched layer, {_STEPS} steps, for {', '.join(map(str, ROWS))} rows.",
        *_grid(points, lambda point: point.speed_up),
        f"Worst: {worst.speed_up:.2f}x, {_where(worst)}.",
    ]
    if points[0].revision_speed_up is not None:
        lines += ["", "The revision's:", *_grid(points, lambda point: point.revision_speed_up)]
    shares = {
        point: point.speed_up / point.revision_speed_up
        for point in points
        if point.revision_speed_up is not None and point.revision_speed_up > 1
    }
    if shares:
        least = min(shares, key=shares.__getitem__)
        lines.append(f"Worst share of the revision's speed-ups: {shares[least]:.2f}, {_where(least)}.")
    return lines
