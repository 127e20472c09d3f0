"""Track the places in a recorded step whose shared tensors' gradients are deferred, and formed outside the graph."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ..ops.deferred import Factors, Handover
from .steady import SteadyTensors


class DeferralSite:
    """A `DeferralSite` stands for one slot of the step. `shared` are steady, and their history leads to its leaves."""

    def __init__(self, shared: Sequence[Tensor | None]) -> None:
        self.shared = shared
        self.received: Handover | None = None
        self.is_collecting = False

    def receive(self, factors: Any) -> bool:
        """Take the factors in a recorded pass. Another site's gradient may pass through later, and cannot wait."""
        if self.is_collecting:
            self.received = factors.hand_over()
        return self.is_collecting


class DeferralSites:
    """`DeferralSites` is the `deferred.Recorder` for one run of a step."""

    def __init__(self, steady: SteadyTensors) -> None:
        self._steady = steady
        self.sites: list[DeferralSite] = []

    def are_steady(self, tensors: Sequence[Tensor | None]) -> bool:
        return self._steady.holds(tensors)

    def add_site(self, shared: Sequence[Tensor | None]) -> Callable[[Factors], bool]:
        self.sites.append(DeferralSite(shared))
        return self.sites[-1].receive

    def start_collecting(self) -> None:
        for site in self.sites:
            site.is_collecting = True

    def collect(self) -> list[tuple[DeferralSite, Handover]]:
        """Return what the last backward run has handed over. The sites let go of it, since it lies in the pool."""
        found = [(site, site.received) for site in self.sites if site.received is not None]
        for site in self.sites:
            site.received = None
            site.is_collecting = False
        return found
