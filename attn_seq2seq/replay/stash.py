"""A stash is one block of memory with all that a step's backward pass needs, so that one copy moves it out or in."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..ops import compat
from .buffers import ALIGNMENT, Arena, TensorLayout, lay_out, offset_of, storage_address
from .capture import UnreplayableError
from .steady import SteadyTensors

_WORDS = (torch.int32, torch.int16, torch.uint8)  # a range of bytes is copied as the widest that divides it


class StashedTensor:
    """A `StashedTensor` stands for a tensor that autograd has saved. Once the stash is sealed, `tensor` lies in it."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor.detach()
        self.version = compat.version_of(tensor)
        self.layout = TensorLayout.of(tensor)

    def read_from(self, stash: Tensor) -> Tensor:
        """Return the tensor's value in one step's copy of the stash."""
        return self.layout.at(stash.untyped_storage(), offset_of(self.tensor))


class Stash:
    """Collects what one run of a step saves. Steady tensors, and constants on the host, stay where they are."""

    def __init__(self, steady: SteadyTensors, device: torch.device) -> None:
        self._device = device
        self._steady = steady
        self._by_storage: dict[int, list[StashedTensor]] = {}

    def keep(self, tensor: Tensor) -> StashedTensor:
        stashed = StashedTensor(tensor)
        if tensor.numel():
            self._by_storage.setdefault(storage_address(tensor), []).append(stashed)
        return stashed

    def pack(self, tensor: Tensor) -> StashedTensor:
        """Note a tensor that autograd saves, as the pack hook of `saved_tensors_hooks`."""
        stays = tensor.device != self._device or self._steady.holds([tensor])
        return StashedTensor(tensor) if stays else self.keep(tensor)

    @staticmethod
    def unpack(stashed: StashedTensor) -> Tensor:
        return stashed.tensor

    def seal(self, arena: Arena, differentiable: Sequence[Tensor]) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """Lay the stash out. Return its static buffer, and the sources and targets of the copies that fill it.

        It has a float for each element of the `differentiable` inputs, since its gradient stands for theirs.
        """
        groups = list(self._by_storage.values())
        self._by_storage = {}  # the hooks live as long as the autograd graph, and must hold nothing in the pool
        if any(compat.version_of(stashed.tensor) != stashed.version for group in groups for stashed in group):
            raise UnreplayableError("it edits a tensor that its backward pass needs")
        ranges = [_range_of(group) for group in groups]
        offsets, total = lay_out(map(len, ranges))
        dtype = torch.float64 if any(tensor.dtype == torch.float64 for tensor in differentiable) else torch.float32
        size = max(total // dtype.itemsize, sum(tensor.numel() for tensor in differentiable))
        block = arena.take("stash", TensorLayout((size,), (1,), dtype))
        sources = []
        targets = []
        for group, used, offset in zip(groups, ranges, offsets, strict=True):
            word = next(word for word in _WORDS if len(used) % word.itemsize == 0)
            words = TensorLayout((len(used) // word.itemsize,), (1,), word)
            sources.append(words.at(group[0].tensor.untyped_storage(), used.start))
            targets.append(words.at(block.untyped_storage(), offset))
            for stashed in group:
                place = offset + offset_of(stashed.tensor) - used.start
                stashed.tensor = stashed.layout.at(block.untyped_storage(), place)
        return block, sources, targets


def _range_of(group: Sequence[StashedTensor]) -> range:
    """Return the bytes of one storage that these tensors span, from an aligned start."""
    start = min(offset_of(stashed.tensor) for stashed in group)
    stop = max(offset_of(stashed.tensor) + stashed.layout.nbytes for stashed in group)
    return range(start - start % ALIGNMENT, stop)
