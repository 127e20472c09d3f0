"""One watched call of a named module: what its spellings, its halves and its hoisting share."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from ...ops import compat, gate, loops
from .. import pays
from .boundary import is_bounded, note_use
from .findings import Findings, Record, Steadiness
from .pending import Modes

Value = TypeVar("Value")


class WatchedStep:
    def __init__(
        self,
        module: Any,
        backend: str,
        findings: Findings,
        record: Record,
        arguments: list[Tensor],
        like: Tensor,
        size: int,
    ):
        """`like` has the device and dtype. `size`, that of the largest argument, stands in for the keys'."""
        self.module, self.findings, self.record, self.size = module, findings, record, size
        self.backend = backend
        self.modes = Modes.now(like.device)
        self.device_type = like.device.type
        self.fuses = pays.fuses_halves(self.backend, like)
        self.is_weighed = pays.is_weighed(self.backend, like)
        self.parts: set[str] = set()  # that it has fused or hoisted
        self.gain = 0.0  # in seconds, by the rule's estimate
        self.reason: str | None = None  # why the first pattern that it met was left alone
        self._hooked = [tensor for tensor in arguments if compat.is_gradient_watched(tensor)]
        self.layers: dict[Hashable, Steadiness] = {}  # by site
        self._sites: dict[Hashable, dict[Hashable, int]] = {}

    def site(self, kind: Hashable, *tensors: Tensor) -> Hashable:
        """A name for this piece of work that holds from call to call: the nth of its kind.

        A module that holds the whole loop comes back to it within one call, with the same tensors.
        """
        numbers = self._sites.setdefault(kind, {})
        return kind, numbers.setdefault(tuple([tensor.data_ptr() for tensor in tensors]), len(numbers))

    def explain(self, reason: str) -> None:
        self.reason = self.reason or reason

    def did(self, part: str, gain: float, is_repeated: bool) -> None:
        """A part counts as found only once its keys have come a second time."""
        self.parts.add(part)
        self.gain += gain
        if is_repeated:
            self.findings.parts.add(part)

    def keep(
        self,
        site: Hashable,
        tensors: Sequence[Tensor | None],
        settings: object,
        make: Callable[..., Value],
        still_serves: Callable[[Value], bool],
        holds_storage: bool = True,
    ) -> Value:
        """`make(*tensors)`, kept across new views of them. The first tensor is the batch; the caller checks its shape.

        Gradients go back through the views that the first step brought, and so through whatever all steps' views share.
        """
        batch, *parameters = tensors
        assert batch is not None
        stamp = [settings, is_bounded(self.module, site), self._identify(batch)]
        stamp += [None if own is None else (self._identify(own), own.shape, own.stride()) for own in parameters]
        # An inference tensor's views have no base. Its storage will do, unless we keep that alive ourselves.
        owner = _base(batch) if holds_storage else batch.untyped_storage()
        note_use(self.module, site)
        kept = loops.kept_at(self.module, site, batch)
        if kept is None or kept[0] != stamp or not still_serves(kept[1]):
            kept = loops.keep_at(
                self.module, site, batch, [owner], lambda loop: (stamp, make(*loops.pin(tensors, loop)))
            )
        return kept[1]  # type: ignore[no-any-return]

    def _identify(self, tensor: Tensor) -> object:
        storage = tensor.untyped_storage()
        memory = id(storage), tensor.data_ptr(), storage.nbytes(), tensor.dtype, gate.version(tensor)
        if not (self.modes.grad and tensor.requires_grad):
            return memory
        hooked = [argument.grad_fn for argument in self._hooked if argument.untyped_storage() is storage]
        return memory, _origin(tensor), hooked


def _base(tensor: Tensor) -> Tensor:
    base = compat.base_of(tensor)
    return tensor if base is None else base


def _origin(tensor: Tensor) -> object:
    """Where its gradient goes, past torch's own views. A custom Function may return a view, and change the gradient."""
    if tensor.grad_fn is None:
        return id(tensor)
    node: Any = tensor.grad_fn
    end = _base(tensor).grad_fn
    output = tensor.output_nr
    while node is not end and not isinstance(node, torch.autograd.function.BackwardCFunction):
        edges = node.next_functions
        if len(edges) != 1 or edges[0][0] is None:
            break
        node, output = edges[0]
    return node, output


def is_prefix(tensor: Tensor, shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether it is the start of a tensor with this geometry and the same address, as when a batch shrinks."""
    if tensor.shape == shape and tensor.stride() == strides:
        return True
    if tensor.dim() != len(shape):
        return False
    axes = zip(tensor.shape, tensor.stride(), shape, strides, strict=True)
    return all(size <= whole and (size == 1 or stride == whole_stride) for size, stride, whole, whole_stride in axes)
