"""Record how often one step's traces were replayed, which were checked, and which are refused."""

import warnings
from collections.abc import Hashable


class ReplayLog:
    def __init__(self, name: str) -> None:
        self.name = name
        self.captures = 0
        self.replays = 0
        self.checked: set[Hashable] = set()
        self.refusals: dict[Hashable, str] = {}  # by trace
        self._warned: set[str] = set()

    def refuse(self, trace: Hashable, reason: str) -> None:
        """Record that the trace runs without a graph from now on, and why."""
        if trace not in self.refusals:
            self.refusals[trace] = reason
            self.warn(reason)

    def warn(self, reason: str) -> None:
        if reason not in self._warned:
            self._warned.add(reason)
            warnings.warn(self.sentence(reason), RuntimeWarning, stacklevel=2)

    def sentence(self, reason: str) -> str:
        return f"{self.name} runs without a CUDA graph, since {reason}."
