"""Save one tensor, or one `.grad`, and put it back."""

import torch
from torch import Tensor

from ..ops import compat, gate


class SavedTensor:
    """A `SavedTensor` keeps a tensor's storage, values, history and `.grad`, and writes back only what has changed."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor  # `put_back` replaces a view that it cannot detach
        self._requires_grad = tensor.requires_grad
        self._is_leaf = tensor.is_leaf
        self._is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)
        self._version = gate.version(tensor)
        self._storage = tensor.data
        self._values = (_without_repeats(tensor.data) if self._is_dense else tensor.detach()).clone()
        self._grad = SavedGrad(tensor) if tensor.is_leaf or tensor.retains_grad else None

    def put_back(self) -> bool:
        """Restore the tensor.

        Return False if an in-place edit has changed its earlier history, which cannot be undone.
        """
        is_edited = gate.version(self.tensor) != self._version
        with torch.inference_mode(self.tensor.is_inference()), torch.no_grad():
            if self._is_dense:
                self._put_back_dense_values()
            elif is_edited:
                self.tensor.copy_(self._values)
        if self._is_leaf:
            self._make_a_leaf()
        if self._grad is not None:
            self._grad.put_back()
        self._version = gate.version(self.tensor)
        return self._is_leaf or not is_edited

    def _put_back_dense_values(self) -> None:
        if _location(self.tensor) != _location(self._storage):
            self.tensor.data = self._storage
        values = _without_repeats(self._storage)
        if not _are_equal(values, self._values):
            values.copy_(self._values)

    def _make_a_leaf(self) -> None:
        """Detach the tensor from any history that an in-place edit gave it.

        Torch cannot detach a view, so remake one.
        """
        tensor = self.tensor
        if not tensor.is_leaf:
            base = compat.base_of(tensor)
            if base is None:
                tensor.detach_()
            else:
                self.tensor = base.detach_().as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        if self.tensor.requires_grad != self._requires_grad:
            self.tensor.requires_grad_(self._requires_grad)


class SavedGrad:
    """A `SavedGrad` keeps the `.grad` of a leaf, or of a tensor that retains its gradient."""

    def __init__(self, owner: Tensor) -> None:
        self._owner = owner
        self._saved = None if owner.grad is None else SavedTensor(owner.grad)

    def put_back(self) -> None:
        if self._saved is not None:
            self._saved.put_back()
        grad = None if self._saved is None else self._saved.tensor
        has_a_grad_field = self._owner.is_leaf or self._owner.retains_grad
        if has_a_grad_field and self._owner.grad is not grad:
            self._owner.grad = grad


def _without_repeats(tensor: Tensor) -> Tensor:
    """Return a view with one element of each expanded axis, since torch refuses to write to an address twice."""
    for axis, (size, stride) in enumerate(zip(tensor.shape, tensor.stride(), strict=True)):
        if size > 1 and stride == 0:
            tensor = tensor.narrow(axis, 0, 1)
    return tensor


def _are_equal(first: Tensor, second: Tensor) -> bool:
    """True if the values are the same, with NaN equal to NaN."""
    if torch.equal(first, second):
        return True
    return first.is_floating_point() and torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)


def _location(tensor: Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
