"""Keep an `AttentionMemory` between a library's steps, with no knowledge of the caller's loop."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..ops import compat, gate, loops
from ..ops.attention.memory import AttentionMemory
from ..ops.attention.scores import Additive
from ..ops.cells.affine import own_copy
from ..ops.modes import autocast_dtype, cast, device_type_of


class Score(NamedTuple):
    """A `Score` holds a score's parameters as the user's layers do. For the dot score all are None."""

    vector: Tensor | None = None
    bias: Tensor | None = None
    feature_weight: Tensor | None = None


def can_keep_a_memory(keys: Tensor, values: Tensor) -> bool:
    """True if one memory may serve several steps. A checkpointed step needs its own, to run the same ops both times.

    Without gradients the kernels must read the tensors in place, since a streaming decoder may edit them unseen.
    """
    if compat.has_saved_tensor_hooks():
        return False
    if torch.is_grad_enabled():
        return True
    if keys.is_cpu:
        is_wide = keys.dtype == values.dtype and keys.dtype in (torch.float32, torch.float64)
        return is_wide and keys.stride(-1) == values.stride(-1) == 1
    return keys.dtype == values.dtype == (autocast_dtype(device_type_of(keys)) or keys.dtype)


def make_memory(keys: Tensor, values: Tensor, *score: Tensor | None, scale: float, backend: str) -> AttentionMemory:
    """Make a memory that copies whatever torch's ops would not have saved, since the caller may edit that."""
    if torch.is_grad_enabled():
        score = tuple(map(own_copy, score))
        values = cast(values, autocast_dtype(device_type_of(keys)) or values.dtype)
    vector, bias, feature_weight = score
    if vector is None:
        return AttentionMemory(keys, values, scale=scale, backend=backend)
    additive = Additive(vector, bias=bias, feature_weight=feature_weight)
    keys = keys.clone() if torch.is_grad_enabled() else keys
    return AttentionMemory(keys, values, score=additive, scale=scale, backend=backend)


class _KeptMemory(NamedTuple):
    memory: AttentionMemory
    marks: list[object]
    copies: list[Tensor]


def kept_memory(
    module: object, keys: Tensor, values: Tensor, score: Score, scale: float, backend: str
) -> AttentionMemory:
    """Return the same memory for as long as the module brings the same tensors, unedited."""
    tensors = (keys, values, *score)
    marks = [scale, *[_mark(tensor) for tensor in tensors if tensor is not None]]
    # The CPU's backends lay the parameters out anew, once per memory, and would miss an edit through `.data`.
    compared = [tensor for tensor in score if tensor is not None and tensor.is_cpu]
    kept: _KeptMemory | None = loops.kept_at(module, None, keys)
    if kept is not None and kept.marks == marks and all(map(torch.equal, compared, kept.copies)):
        return kept.memory

    def make(loop: loops.Loop) -> _KeptMemory:
        memory = make_memory(*loops.pin(tensors, loop), scale=scale, backend=backend)
        return _KeptMemory(memory, marks, [tensor.detach().clone() for tensor in compared])

    return loops.keep_at(module, None, keys, (keys, values), make).memory


def _mark(tensor: Tensor) -> object:
    """Describe the tensor's identity and version. Unlike a `gate.Stamp`, this does not keep it alive."""
    form = tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad
    return id(tensor), gate.version(tensor), tensor.data_ptr(), form
