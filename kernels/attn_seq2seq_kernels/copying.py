"""What a batch of copies computes, on torch's own ops."""

from collections.abc import Sequence

import torch
from torch import Tensor


@torch.no_grad()
def copy_with_torch(source: Tensor, target: Tensor) -> None:
    """As `target.copy_(source)`, but the target may be expanded along the axes where the source is."""
    if 0 in target.stride():
        once = tuple(slice(1 if stride == 0 else None) for stride in target.stride())
        source, target = source[once], target[once]
    target.copy_(source)


class OneByOne:
    """Stands in for `gpu.copies.BatchedCopy`, with a launch for each copy."""

    @staticmethod
    def run(sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
        for source, target in zip(sources, targets, strict=True):
            copy_with_torch(source, target)
