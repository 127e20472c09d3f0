"""A layer's weights as the steps of one loop use them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import compat, deferred
from ..deferred import Loop, Slots, pin
from ..modes import autocast_region, cast, in_backward

_FEW_FACTORS = 1 << 17  # elements, which may always wait


class LoopWeights:
    """Pinned, cast, and with slots for their gradients.

    A fused optimiser or `.data` edits a weight without a trace, so a cast lasts no longer than autocast's own would.
    Where autocast keeps none, it lasts for the loop if the user has said where that is, and else for one step.
    """

    def __init__(
        self, weights: Sequence[Tensor | None], autocast: torch.dtype | None, loop: Loop | None, declared: bool
    ) -> None:
        is_kept = loop is not None and not torch.compiler.is_compiling()
        self._pinned = _pinned(weights) if is_kept and torch.is_grad_enabled() else weights
        self.autocast = autocast
        self._declared = declared
        self._follows_autocast = is_kept and autocast is not None
        self._region: object = None
        self._is_unused = True
        self._weights = self._cast()
        self.slots = Slots(self._weights, loop)  # later casts have the same derivative, so these serve them too
        self.dtype: torch.dtype = self._weights[0].dtype

    def for_this_step(self) -> Sequence[Any]:
        if self._follows_autocast and not (compat.has_saved_tensor_hooks() or in_backward()):
            region = autocast_region(self._weights[0].device)
            is_stale = region is not self._region or (region is None and not self._declared)
            if is_stale and not self._is_unused:
                self._weights = self._cast()
            self._region = region
        self._is_unused = False
        return self._weights

    def take_slot(self, rows: Tensor, factors_per_row: int) -> Tensor | None:
        """Who checkpoints is short of memory. The factors then wait only until they weigh as much as the weights."""
        if not compat.has_saved_tensor_hooks():
            return self.slots.take()
        budget = max(_FEW_FACTORS, sum(weight.numel() for weight in self._weights if weight is not None))
        share = len(rows) * factors_per_row / budget
        return self.slots.take(counts_as=max(1, math.ceil(deferred.STEPS_PER_NODE * share)))

    def _cast(self) -> Sequence[Any]:
        return self._pinned if self.autocast is None else [cast(weight, self.autocast) for weight in self._pinned]


def _pinned(weights: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
    """Backward must see a matrix's data as forward did, though `.data` be replaced.

    A view costs least. But a checkpointed step that runs again on another thread must add no op.
    """
    if compat.has_saved_tensor_hooks():
        return pin(weights)
    return [weight if weight is None or weight.dim() < 2 else weight.view_as(weight) for weight in weights]
