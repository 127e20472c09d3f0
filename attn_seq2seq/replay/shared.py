"""Hold the tensors that the replayed steps of one loop share, and load them into the static buffers."""

import itertools
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from ..ops import gate
from ..ops.loops import pin
from .forward import StepFunction
from .steady import SteadyTensors
from .workspace import Workspace

_loop_numbers = itertools.count()


class LoopTensors:
    """`LoopTensors` holds a loop's step function and shared tensors, under one set of modes.

    It lives until its steps' saved tensors are freed.
    """

    def __init__(
        self, workspace: Workspace, each: StepFunction, trace: Hashable, shared: Sequence[Tensor], in_place: list[bool]
    ) -> None:
        self.workspace = workspace
        self.each = each
        self.trace = trace
        self.in_place = in_place
        self.shared: Sequence[Tensor] = pin(shared) if shared and torch.is_grad_enabled() else shared
        self.differentiable = [at for at, tensor in enumerate(self.shared) if tensor.requires_grad]
        self.steps = 0
        self._number = next(_loop_numbers)
        self._versions = [gate.version(tensor) for tensor in self.shared]

    def load(self, steady: SteadyTensors, steady_number: int) -> None:
        """Put this loop's tensors in the static buffers, unless they are there."""
        workspace = self.workspace
        if workspace.loaded != (self._number, steady_number):
            self.check_all()
            workspace.evict()
            steady.load(self.shared)
            workspace.loaded = self._number, steady_number

    def check_all(self) -> None:
        self._check([True] * len(self.shared))

    def check_parameters(self) -> None:
        """Raise if a tensor that the graphs read in place has changed. The rest were copied, so edits do no harm."""
        self._check(self.in_place)

    def _check(self, which: Sequence[bool]) -> None:
        for tensor, version in itertools.compress(zip(self.shared, self._versions, strict=True), which):
            if gate.version(tensor) != version:
                raise RuntimeError(
                    f"a tensor of shape {tuple(tensor.shape)} that the steps of {self.workspace.log.name} share "
                    "has been modified by an inplace operation since their loop began"
                )
