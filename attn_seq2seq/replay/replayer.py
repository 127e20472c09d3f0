"""A `Replayer` owns one step's graphs."""

import threading
from collections.abc import Hashable, Sequence
from typing import Self

import torch
from torch import Tensor, nn

from .forward import StepFunction
from .log import ReplayLog
from .loop import ReplayLoop
from .workspace import Workspace

# Each move of the parameters retires all graphs. After this many they are copied in once per loop, as other shared
# tensors are. Not measured: it allows for `.to()` and a loaded checkpoint, but not for a move at every batch.
_MAX_MOVES = 3


class Replayer:
    """A `Replayer` owns one step's static buffers, pool and graphs, for any number of loops. A copy starts empty.

    Args:
        name: What warnings call the step.
        is_brief: True if it serves one loop. Its pool then goes on to the next such replayer.
    """

    def __init__(self, name: str, is_brief: bool = False) -> None:
        self.log = ReplayLog(name)
        self._is_brief = is_brief
        self._workspaces: dict[torch.device, Workspace] = {}
        self._moves = 0
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type[Self], tuple[str, bool]]:
        return type(self), (self.log.name, self._is_brief)

    def start(
        self, each: StepFunction, shared: Sequence[Tensor], trace: Hashable, may_capture: bool = True
    ) -> ReplayLoop:
        """Start a loop, as a function of a step's varying tensors that returns what `each(*shared, *varying)` would.

        Args:
            each: Gives a tuple of tensors. It edits no argument, and reads no other tensor that changes.
            shared: Tensors that stay the same through the loop. Parameters are read in place, and the rest copied.
            trace: Equal for two loops only if `each` does the same in both.
            may_capture: If False, a shape that has no graph yet runs without one.
        """
        return ReplayLoop(self, each, shared, trace, may_capture)

    @property
    def captures(self) -> int:
        """Count the graphs that have been captured, forward and backward."""
        return self.log.captures

    @property
    def replays(self) -> int:
        """Count the graphs that have been launched, forward and backward."""
        return self.log.replays

    @property
    def refusals(self) -> dict[Hashable, str]:
        """Map each trace that runs without a graph for good to a sentence that says why."""
        return {trace: self.log.sentence(reason) for trace, reason in self.log.refusals.items()}

    @property
    def nbytes(self) -> int:
        """Return the bytes of the static buffers and the pools."""
        return sum(workspace.nbytes for workspace in self._workspaces.values())

    def close(self) -> None:
        """Free the buffers, the pools and the graphs. A later loop captures again."""
        with self._lock:
            while self._workspaces:
                self._workspaces.popitem()[1].close()

    def workspace_for(
        self, device: torch.device, trace: Hashable, shared: Sequence[Tensor]
    ) -> tuple[Workspace, list[bool]]:
        """Return the workspace that has a loop's graphs, and which of the shared tensors those read in place."""
        with self._lock:
            while True:
                if device not in self._workspaces:
                    self._workspaces[device] = Workspace(device, self.log, self._is_brief)
                workspace = self._workspaces[device]
                in_place = [self._moves < _MAX_MOVES and isinstance(tensor, nn.Parameter) for tensor in shared]
                addresses = [tensor.data_ptr() for tensor, stays in zip(shared, in_place, strict=True) if stays]
                if workspace.addresses.setdefault((trace, *in_place), addresses) == addresses:
                    return workspace, in_place
                self._moves += 1
                self._workspaces.pop(device).close()
