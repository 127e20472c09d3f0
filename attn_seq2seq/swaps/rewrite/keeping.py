"""Keep the work that the calls of a named step share within one loop."""

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...ops import compat, gate, loops
from ...ops.attention.memory import AttentionMemory
from ...ops.modes import is_capturing
from ...replay.copies import RepeatedComparison
from . import edits, halves, hoisting
from .forms import Convolution
from .sightings import is_prefix


class _Site(NamedTuple):
    """A `_Site` caches one result, such as a projection. It also serves the step's other traces, and a shrunk batch."""

    marks: list[Hashable]
    shape: torch.Size
    strides: tuple[int, ...]
    value: object


class LoopWork:
    """`LoopWork` caches what a plan's `once` computes, and is that function's first argument.

    It lasts while the steady tensors stay the same, and holds none of the caller's tensors except parameters.
    """

    def __init__(self, name: str, identity: list[Hashable], steady: Sequence[Tensor], ending: loops.Loop) -> None:
        self.identity = identity
        self.latest: dict[Hashable, Any] = {}  # all that holds the batch's storage
        self.returned: list[weakref.ref[Tensor]] = []  # results of replayed steps that those steps also used
        self._name = name
        self._ending = ending
        self._projections: dict[Hashable, _Site] = {}
        self._watched: set[int] = set()  # this and the next two go by a tensor's place among the steady
        self._fingerprints: dict[int, edits.Fingerprint] = {}
        self._copies: dict[torch.device, dict[int, Tensor]] = {}
        # These are held, or new ones could get the same id and address.
        self._parameters = [(own, own.untyped_storage()) for own in steady if isinstance(own, nn.Parameter)]

    @functools.cached_property
    def loan(self) -> Any:
        return hoisting.new_loan()

    def checks(self, steady: Sequence[Tensor], watched: Sequence[int]) -> list[Callable[[], bool]]:
        """Return, for each watched tensor on a CPU, a function that says whether it is unedited."""
        return [self._fingerprints[at].check_for(steady[at]) for at in watched if at in self._fingerprints]

    def comparisons(self) -> list[RepeatedComparison]:
        """Return, for each device, the comparison of its watched tensors. Those hold the batch's storage."""
        aliases = self.latest.get("aliases")
        if aliases is not None and "comparisons" not in self.latest:
            self.latest["comparisons"] = [
                edits.comparison_of([(aliases[at], copy) for at, copy in copies.items()], self._name)
                for copies in self._copies.values()
            ]
        return self.latest.get("comparisons", [])  # type: ignore[no-any-return]

    def compare_on_the_device(self) -> None:
        for comparison in self.comparisons():
            comparison.run()

    def _start_watching(self, steady: Sequence[Tensor], watched: Sequence[int]) -> None:
        by_device: dict[torch.device, list[int]] = {}
        for at in watched:
            tensor = steady[at]
            if at in self._watched or not gate.is_ordinary(tensor) or is_capturing(tensor.device):
                continue
            self._watched.add(at)
            if edits.is_checked_at_once(tensor):
                self._fingerprints[at] = edits.Fingerprint(tensor)
            else:
                by_device.setdefault(tensor.device, []).append(at)
        for device, places in by_device.items():
            made = edits.copies_of([steady[at] for at in places])
            self._copies.setdefault(device, {}).update(zip(places, made, strict=True))

    def run_once(self, once: Callable[..., Any], steady: Sequence[Tensor], watched: Sequence[int]) -> Any:
        """Run a plan's `once` on aliases of the steady tensors, and start to watch those at these places."""
        self._start_watching(steady, watched)
        self.latest.pop("comparisons", None)
        # Under `inference_mode` a view may die at each step while its storage lives on. The projections then stay.
        forget = functools.partial(_clear, self.latest)
        self._owners = [weakref.ref(owner, forget) for owner in owners_of(steady)]
        self._sites = 0
        aliases = self.latest["aliases"] = loops.pin(steady, self._ending)
        self._parameter_of = {
            id(alias): own for alias, own in zip(aliases, steady, strict=True) if isinstance(own, nn.Parameter)
        }
        return once(self, *aliases)

    def has_the_shapes_of(self, steady: Sequence[Tensor]) -> bool:
        """False if the batch has shrunk since `run_once`."""
        return [alias.shape for alias in self.latest["aliases"]] == [tensor.shape for tensor in steady]

    def as_parameter(self, alias: Tensor) -> Tensor:
        """Return the parameter that `run_once` made this alias of, or else the alias."""
        return self._parameter_of.get(id(alias), alias)

    def hoist(self, function: Callable[..., Tensor], /, *args: object, **kwargs: object) -> Tensor:
        tensors = compat.tensors_in((args, kwargs))
        settings = function, compat.map_tensors(lambda _: Tensor, (args, kwargs))
        make = functools.partial(self._with_a_loan, function, *args, **kwargs)
        return self._kept(self.latest, settings, tensors, 0, make)  # type: ignore[no-any-return]

    def _with_a_loan(self, function: Callable[..., Tensor], /, *args: object, **kwargs: object) -> Tensor:
        result, graph = hoisting.hoist(function, *args, **kwargs)
        if graph is not None:
            self.loan.graphs.append(graph)
        return result

    def project(self, input: Tensor, weight: Tensor, bias: Tensor | None, convolution: Convolution | None) -> Tensor:
        rows = input.dim() - 1 if convolution is None else 1
        make = functools.partial(self._with_a_loan, hoisting.project, input, weight, bias, convolution)
        whole: Tensor = self._kept(self._projections, convolution, (input, weight, bias), rows, make)
        return whole if whole.shape[:rows] == input.shape[:rows] else whole[tuple(map(slice, input.shape[:rows]))]

    def memory(self, settings: halves.MemorySettings, keys: Tensor, *score: Tensor | None) -> AttentionMemory:
        make = functools.partial(halves.make_memory, settings, keys, *score)
        whole: AttentionMemory = self._kept(self.latest, settings, (keys, *score), 1, make)
        return whole if whole.shape[0] == len(keys) else whole.select(slice(len(keys)))

    def _kept(
        self,
        sites: dict[Hashable, Any],
        settings: Hashable,
        tensors: Sequence[Any],
        rows: int,
        make: Callable[[], object],
    ) -> Any:
        """Get or make the next site's value. A kept one still serves if the first tensor's `rows` first axes shrank."""
        batch, *parameters = tensors
        marks = [settings, _mark(batch), batch.shape[rows:]]
        marks += [None if own is None else (_mark(own), own.shape, own.stride()) for own in parameters]
        self._sites += 1
        site = sites.get(self._sites)
        if site is None or site.marks != marks or not is_prefix(batch, site.shape, site.strides):
            site = sites[self._sites] = _Site(marks, batch.shape, batch.stride(), make())
        return site.value


def owners_of(steady: Sequence[Tensor]) -> list[Tensor]:
    """Return the caller's tensors whose death ends the loop."""
    bases = [tensor if (base := compat.base_of(tensor)) is None else base for tensor in steady]
    return [base for base in bases if not isinstance(base, nn.Parameter)]


def _mark(tensor: Tensor) -> Hashable:
    return weakref.ref(tensor.untyped_storage()), tensor.data_ptr(), tensor.dtype, tensor.requires_grad


def _clear(latest: dict[Hashable, object], _: object) -> None:
    latest.clear()
