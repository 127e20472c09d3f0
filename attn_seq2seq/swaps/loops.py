"""Finding the loop that a call belongs to, with no knowledge of the caller's code.

None of this is kept on a module, so copies, replicas and threads share nothing. And none of it owns the caller's
tensors, so a batch dies when it would have.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..ops.attention.memory import AttentionMemory
from ..ops.modes import autocast_dtype, direct_apply, in_backward


def _stamp(tensors: Sequence[Tensor | None]) -> list[object]:
    stamp: list[object] = [torch.is_grad_enabled()]
    for tensor in tensors:
        if tensor is not None:
            stamp += id(tensor), tensor.is_inference() or tensor._version, tensor.requires_grad
    return stamp


class LayerLoop:
    """A layer's loop lasts while its weights are the same, and some step's autograd node still holds it."""

    def __init__(self, loop: Any, weights: Sequence[Tensor | None]) -> None:
        self.loop, self._weights, self._stamp = loop, weights, _stamp(weights)
        self._region = None
        if autocast_dtype(weights[0].device.type) is not None:  # type: ignore[union-attr]
            self._region = _autocast_region(weights[0].device)  # type: ignore[union-attr]

    def goes_on(self, weights: Sequence[Tensor | None]) -> bool:
        # Its casts last as autocast's own do, since a fused optimiser or `.data` edits a weight without a trace.
        return self._stamp == _stamp(weights) and (self._region is None or self._region() is not None)

    def held_by(self, result: Tensor) -> None:
        node: Any = result.grad_fn
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            node.layer_loop = self  # type: ignore[attr-defined]


def _autocast_region(device: torch.device) -> Callable[[], object]:
    """A weak reference that dies when autocast drops its cached casts: the cast of a leaf holds that leaf."""
    if in_backward():  # a checkpointed step is running again, and must add no op
        return lambda: None
    leaf = torch.empty(1, device=device, dtype=torch.float32, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: leaf):  # unseen by a checkpoint
        torch.prelu(leaf, leaf)
    return weakref.ref(leaf)


_layer_loops: weakref.WeakValueDictionary[tuple[int, int, int], LayerLoop] = weakref.WeakValueDictionary()


def layer_loop(module: object, layer: int, weights: Sequence[Tensor | None], make: Callable[[], Any]) -> LayerLoop:
    key = id(module), layer, threading.get_ident()
    found = _layer_loops.get(key)
    if found is None or not found.goes_on(weights):
        found = _layer_loops[key] = LayerLoop(make(), weights)
    return found


class _Alias(torch.autograd.Function):
    """The same storage, version and history, but not a reference to the tensor, as a view would be."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return grads


_alias = direct_apply(_Alias)
_memories: dict[tuple[int, int], tuple[list[object], AttentionMemory, object]] = {}


def memory_of(
    module: object,
    batch: Sequence[Tensor],
    parameters: Sequence[Tensor | None],
    scale: float,
    make: Callable[..., AttentionMemory],
) -> AttentionMemory:
    """`make(*batch)`, kept while the tensors are the same objects, unedited, and until any of the batch dies."""
    key, stamp = (id(module), threading.get_ident()), [scale, *_stamp((*batch, *parameters))]
    found = _memories.get(key)
    if found is None or found[0] != stamp:
        watchers = [weakref.ref(owner, lambda _: _memories.pop(key, None)) for owner in (module, *batch)]
        found = _memories[key] = stamp, make(*map(_alias, batch)), watchers
    return found[1]
