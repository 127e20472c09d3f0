"""Hold a layer's weights as the steps of one loop use them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import compat, deferred
from ..deferred import Slots
from ..loops import CastLifetime, Loop, pin
from ..modes import cast

# Under checkpointing, this many elements of factors may be deferred however small the weights are. Not measured.
_MIN_FACTOR_BUDGET = 1 << 17


class LoopWeights:
    """Holds a layer's weights for one loop: aliased by `loops.pin`, cast for autocast, and with gradient slots."""

    def __init__(
        self, weights: Sequence[Tensor | None], autocast: torch.dtype | None, loop: Loop | None, declared: bool
    ) -> None:
        is_kept = loop is not None and not torch.compiler.is_compiling()
        # Backward must see a weight's data as forward did, though `.data` be replaced.
        self._pinned = pin(weights) if is_kept and torch.is_grad_enabled() else weights
        self.autocast = autocast
        self._weights = self._cast()
        self.slots = Slots(self._weights, loop)  # later casts have the same derivative, so these serve them too
        self.dtype: torch.dtype = self._weights[0].dtype
        self._casts = CastLifetime(self._weights[0].device, declared) if is_kept and autocast is not None else None

    def for_this_step(self) -> Sequence[Any]:
        if self._casts is not None and self._casts.has_run_out():
            self._weights = self._cast()
        return self._weights

    def take_slot(self, rows: Tensor, factors_per_row: int) -> Tensor | None:
        """Return this step's slot. Under checkpointing, cap the deferred factors at the weights' size."""
        if not compat.has_saved_tensor_hooks():
            return self.slots.take()
        budget = max(_MIN_FACTOR_BUDGET, sum(weight.numel() for weight in self._weights if weight is not None))
        share = len(rows) * factors_per_row / budget
        return self.slots.take(counts_as=max(1, math.ceil(deferred.STEPS_PER_NODE * share)))

    def _cast(self) -> Sequence[Any]:
        return self._pinned if self.autocast is None else [cast(weight, self.autocast) for weight in self._pinned]
