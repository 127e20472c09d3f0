"""Work that a loop does once, such as casting its shared tensors, and that must never go stale."""

from collections.abc import Iterable

import torch
from torch import Tensor

Mode = tuple[torch.dtype | None, bool]


class Watch:
    """Notices in-place edits of the tensors that something was prepared from."""

    def __init__(self, owner: str, tensors: Iterable[tuple[str, Tensor | None]]) -> None:
        self._owner = owner
        self._versions: list[tuple[str, Tensor, int]] = []
        if not torch.compiler.is_compiling():
            for name, tensor in tensors:
                if tensor is not None and not tensor.is_inference():  # inference tensors have no version
                    self._versions.append((name, tensor, tensor._version))

    def mode(self, autocast: torch.dtype | None) -> Mode:
        """The key to cache prepared tensors by: casts made without gradients must not serve a step that has them."""
        for name, tensor, version in self._versions:
            if tensor._version != version:
                raise RuntimeError(f"{name} was edited in place after its {self._owner} was made; make one per loop")
        return autocast, torch.is_grad_enabled()
