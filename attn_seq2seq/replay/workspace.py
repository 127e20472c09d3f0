"""Hold what all the graphs of one step share on one device. They are retired only all together."""

import threading
import weakref
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, TypeVar

import torch

from .buffers import Arena
from .capture import GraphPool, borrow_pool
from .log import ReplayLog

if TYPE_CHECKING:
    from .forward import ForwardGraph
    from .shared_gradients import GradientPlan, PlanTally

Result = TypeVar("Result")

# Forward graphs of one step. Training and inference count apart, as does a first step whose state has no gradient.
# Not measured: it gives 181 source lengths five each, and others report 10 KB of the driver's memory for each kernel.
MAX_SHAPES = 1024


class Workspace:
    """A `Workspace` holds static buffers, a pool and graphs.

    Hold `lock` from copying a step's inputs in until its results are out.
    """

    def __init__(self, device: torch.device, log: ReplayLog, borrows_pool: bool) -> None:
        self.device = device
        self.log = log
        self.lock = threading.RLock()
        self.arena = Arena(device)
        self._pool: GraphPool | None = borrow_pool(device, self) if borrows_pool else GraphPool(device)
        self.stream = self._pool.stream
        self.graphs: dict[Hashable, ForwardGraph] = {}
        self.gradient_plans: dict[Hashable, GradientPlan] = {}
        self.addresses: dict[Hashable, list[int]] = {}  # of each trace's parameters
        self.loaded: tuple[int, int] | None = None  # the numbers of the loop and the steady tensors in the buffers
        self.is_closed = False
        self._numbers: dict[Hashable, int] = {}
        self._summing: weakref.ref[PlanTally] | None = None  # weak, since a backward pass may fail
        self._last_stream: torch.cuda.Stream | None = None

    @property
    def nbytes(self) -> int:
        return 0 if self._pool is None else self.arena.nbytes + self._pool.nbytes

    def number_of(self, value: Hashable) -> int:
        """Return a small integer that stands for a value that is slow to compare."""
        return self._numbers.setdefault(value, len(self._numbers))

    def capture(self, run: Callable[[], Result]) -> tuple[torch.cuda.CUDAGraph, Result]:
        assert self._pool is not None
        self.arena.may_grow = False
        try:
            captured = self._pool.capture(run)
        finally:
            self.arena.may_grow = True
        self.log.captures += 1
        return captured

    def evict(self) -> None:
        """Release the buffers for another loop. That may be on another stream, which must wait for the last."""
        self.loaded = None
        current = self.stream.driver.current_stream(self.device)
        if self._last_stream is not None and self._last_stream != current:
            current.wait_stream(self._last_stream)
        self._last_stream = current

    def sum_for(self, tally: "PlanTally | None") -> None:
        """Give the static sums to this tally, once the one that had them has taken its own."""
        last = None if self._summing is None else self._summing()
        if last is tally:
            return
        self._summing = None
        if last is not None:
            last.stop_summing()
        if tally is not None:
            tally.start_summing()
            self._summing = weakref.ref(tally)

    def close(self) -> None:
        """Let go of everything. A step that still awaits its backward pass runs that without a graph."""
        with self.lock:
            self.is_closed = True
            self.graphs.clear()
            self.gradient_plans.clear()
            self.arena.clear()
            self._pool = None
