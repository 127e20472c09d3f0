"""How far the launchers' tile rule is from the best tile."""

from collections.abc import Callable
from unittest import mock

import torch

from attn_seq2seq_kernels import tiles
from attn_seq2seq_kernels.interface import KernelError

from . import measure, plan, workloads
from .plan import Work

WORKS = [
    Work("step", score, shape, True, torch.bfloat16)
    for score, shape in (
        ("dot", plan.PAST_CACHE),
        ("dot", plan.TRANSLATION),
        ("dot", plan.LONG_ROW),
        ("additive", plan.SUMMARISATION),
        ("location", plan.TACOTRON),
    )
]


def neighbours(rule: tiles.Tile) -> list[tiles.Tile]:
    """The rule's tile, then each that differs from it in one respect."""
    options = {
        "block_s": (max(1, rule.block_s // 2), rule.block_s * 2),
        "warps": (4, 8),
        "stages": (2, 4),
        "splits": (1, max(1, rule.splits // 2), *(min(rule.splits * more, tiles.MAX_SPLITS) for more in (2, 4))),
    }
    changed = [rule._replace(**{name: value}) for name, values in options.items() for value in values]
    # Half the threads, or twice the tile, needs the registers.
    roomy = [
        tile._replace(registers=255) if tile.warps < rule.warps or tile.block_s > rule.block_s else tile
        for tile in changed
    ]
    return list(dict.fromkeys([rule, *roomy]))


def kernel_seconds(entry: workloads.Entry, run: workloads.Run) -> float:
    """Device time of a checked step, forward plus backward, from a cold cache."""
    workloads.check(entry, run())
    times = [measure.profile_once(run, entry.device, cold=True).device_seconds for _ in range(3)]
    return sorted(time for time in times if time)[1]


def sweep(entry: workloads.Entry, clock: Callable[[workloads.Entry, workloads.Run], float] = kernel_seconds) -> str:
    from attn_seq2seq_kernels import launch

    run, times = workloads.build(entry), {}
    try:
        launch.forget_plans()
        with mock.patch.object(tiles, "choose", wraps=tiles.choose) as choose:
            run()
        rule = tiles.choose(*choose.call_args.args)
        for tile in neighbours(rule):
            launch.forget_plans()
            with mock.patch.object(tiles, "choose", return_value=tile):
                try:
                    times[tile] = clock(entry, run)
                except KernelError:  # too large for this GPU
                    continue
    finally:
        launch.forget_plans()
    best = min(times, key=times.__getitem__)
    return (
        f"  {entry.work.name}: the rule takes {times[rule] / times[best]:.2f}x the best of {len(times)} tiles\n"
        f"    rule {times[rule] * 1e6:8.1f} us  {rule}\n    best {times[best] * 1e6:8.1f} us  {best}"
    )
