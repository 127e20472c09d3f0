"""Find which of a step's tensors are *steady*: the same from one call to the next, or a prefix of the last."""

import weakref
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...ops import compat, gate


class Sighting:
    """A `Sighting` follows one tensor over the consecutive calls that bring it, without keeping it alive.

    A new view at each call counts as the same tensor only while nobody could ask for one view's own gradient.
    """

    def __init__(self, tensor: Tensor, is_steady: bool) -> None:
        self.is_steady = is_steady  # a new tensor is expected to be, if the one before it was repeated
        self.is_repeated = False
        self.hooks: list[dict[int, object]] = []  # of each view that it stands for
        self._address = tensor.data_ptr()
        self._storage = weakref.ref(tensor.untyped_storage())
        self._marks = _marks(tensor)
        self._geometry = tensor.shape, tensor.stride()
        self._latest = weakref.ref(tensor) if tensor.requires_grad else None  # `swap_tensors` refuses weak references
        self._origins: set[Hashable] = set()

    def is_of(self, tensor: Tensor) -> bool:
        if tensor.data_ptr() != self._address or tensor.untyped_storage() is not self._storage():
            return False
        if _marks(tensor) != self._marks or not is_prefix(tensor, *self._geometry):
            return False
        if self._latest is None or self._latest() is tensor or not torch.is_grad_enabled():
            return True
        return self._takes_another_view(tensor)

    def follow_views(self, tensor: Tensor) -> None:
        """Note where the tensor's gradient goes, and keep its hooks in sight, even those that are added later."""
        parent = _parent(tensor)
        self._origins.add(_edge(tensor.grad_fn, tensor.output_nr))
        if parent is not None:
            if not self.hooks:
                self._origins.add(parent)
            self.hooks.append(hooks_of(tensor))

    def _takes_another_view(self, tensor: Tensor) -> bool:
        assert self._latest is not None
        parent = _parent(tensor)
        if parent not in self._origins or any(self.hooks) or compat.is_gradient_watched(tensor):
            return False
        last = self._latest()
        is_a_sibling = last is not None and _edge(last.grad_fn, last.output_nr) != parent
        if last is not None and is_a_sibling and (compat.use_count(last) == 1 or last.retains_grad):
            return False  # only the user can be holding it
        self._latest = weakref.ref(tensor)
        self.follow_views(tensor)
        return True


class Sightings:
    """`Sightings` holds one thread's latest sighting of each input, by the input's name."""

    def __init__(self) -> None:
        self.latest: dict[str, Sighting] = {}

    def are_steady(self, inputs: Sequence[Any], places: Sequence[tuple[int, str]]) -> tuple[int, ...]:
        """Note a call's tensors, and return the indices of those that are steady."""
        steady = []
        for at, name in places:
            tensor = inputs[at]
            sighting = self.latest.get(name)
            if sighting is not None and sighting.is_of(tensor):
                sighting.is_steady = sighting.is_repeated = True
            else:
                sighting = self.latest[name] = Sighting(tensor, sighting is not None and sighting.is_repeated)
                if tensor.requires_grad and compat.base_of(tensor) is not None:
                    sighting.follow_views(tensor)
            if sighting.is_steady:
                steady.append(at)
        return tuple(steady)

    def note_repeats(self, names: Iterable[str]) -> None:
        """Note that a call has brought these inputs' tensors again."""
        for sighting in filter(None, map(self.latest.get, names)):
            sighting.is_repeated = True


def hooks_of(tensor: Tensor) -> dict[int, object]:
    """Return the tensor's gradient hooks. The dictionary also gets those added later, and outlives the tensor."""
    with tensor.register_hook(print) as handle:
        return handle.hooks_dict_ref()  # type: ignore[no-any-return]


def check_hooks(views: Sequence[Sequence[dict[int, object]]], name: str) -> None:
    """Raise if a hook was added too late to a view whose gradient went to an earlier one."""
    if any(len(hooks) > 1 and any(hooks) for hooks in views):
        raise RuntimeError(
            f"A view that {name} got at each step was given a gradient hook after that call, when the steps already "
            "shared one gradient. Register the hook before the call, or on the tensor that it is a view of"
        )


def is_prefix(tensor: Tensor, shape: Sequence[int], strides: Sequence[int]) -> bool:
    """True if the tensor is the start of one with this geometry and the same address, as when a batch shrinks."""
    if tensor.shape == shape and tensor.stride() == strides:
        return True
    if tensor.dim() != len(shape):
        return False
    axes = zip(tensor.shape, tensor.stride(), shape, strides, strict=True)
    return all(size <= whole and (size == 1 or stride == whole_stride) for size, stride, whole, whole_stride in axes)


def _marks(tensor: Tensor) -> Hashable:
    return gate.version(tensor), tensor.requires_grad, tensor.dtype


def _parent(tensor: Tensor) -> Hashable | None:
    """Return the edge that gets a view's gradient. None for a custom Function's view, which may change the gradient."""
    node = tensor.grad_fn
    if node is None or compat.base_of(tensor) is None or isinstance(node, torch.autograd.function.BackwardCFunction):
        return None
    return _edge(*node.next_functions[0]) if len(node.next_functions) == 1 else None


def _edge(node: Any, output: int) -> Hashable:
    """Return a key for an edge of the autograd graph that does not keep the graph alive."""
    return object() if node is None else (node.metadata.setdefault(__name__, object()), output)
