"""What attention keeps between steps, with no knowledge of the caller's loop.

None of this is kept on a module, so copies, replicas and threads share nothing. And none of it owns the caller's
tensors, so a batch dies when it would have.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..ops import compat, gate
from ..ops.attention.memory import AttentionMemory
from ..ops.attention.scores import Additive
from ..ops.cells.affine import own_copy
from ..ops.deferred import pin
from ..ops.modes import autocast_dtype, cast, device_type_of, is_capturing

Value = TypeVar("Value")
_Key = tuple[int, Hashable, int]  # the module, the site in it, and the thread


class _Entry(NamedTuple):
    stamp: object
    value: Any
    watchers: list[weakref.ref[Any]]


_entries: dict[_Key, _Entry] = {}


def keep(
    module: object,
    site: Hashable,
    tensors: Sequence[Any],
    owners: Sequence[object],
    stamp: object,
    make: Callable[..., Value],
    still_serves: Callable[[Value], bool],
) -> Value:
    """`make(*tensors)`, on aliases.

    It is kept while the stamp and the modes are the same and its owners live, and until a backward pass reaches it.
    """
    key = _key(module, site)
    device = tensors[0].device
    grad_modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    stamp = stamp, grad_modes, autocast_dtype(device.type), is_capturing(device)
    entry = _entries.get(key)
    if entry is None or entry.stamp != stamp or not still_serves(entry.value):
        forget = functools.partial(_forget, key)
        value = make(*pin(tensors, on_backward=forget))
        entry = _entries[key] = _Entry(stamp, value, [weakref.ref(owner, forget) for owner in (module, *owners)])
    return entry.value  # type: ignore[no-any-return]


def kept(
    module: object,
    site: Hashable,
    batch: Sequence[Tensor],
    parameters: Sequence[Tensor | None],
    settings: object,
    make: Callable[..., Any],
    compared: Sequence[Tensor] = (),
) -> Any:
    """`keep`, for a caller that passes the same tensors at each step.

    The `compared` ones must also equal copies of themselves, which shows the edits that leave no trace.
    """
    tensors = (*batch, *parameters)
    present = [tensor for tensor in tensors if tensor is not None]
    stamp = [settings, *map(_fingerprint, present)]

    def with_copies(*aliases: Any) -> tuple[Any, list[Tensor]]:
        return make(*aliases), [tensor.detach().clone() for tensor in compared]

    value, _ = keep(
        module, site, tensors, batch, stamp, with_copies, lambda old: all(map(torch.equal, compared, old[1]))
    )
    return value


def _fingerprint(tensor: Tensor) -> object:
    """Unlike a `gate.Stamp`, it does not keep the tensor alive."""
    form = tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad
    return id(tensor), gate.version(tensor), tensor.data_ptr(), form


def drop(module: object, site: Hashable) -> None:
    _forget(_key(module, site))


def drop_all(module: object) -> None:
    for key in [key for key in list(_entries) if key[0] == id(module)]:
        _forget(key)


def _key(module: object, site: Hashable) -> _Key:
    return id(module), site, threading.get_ident()


def _forget(key: _Key, _: object = None) -> None:
    _entries.pop(key, None)


class Score(NamedTuple):
    """A score's parameters, as the user's layers hold them. All None is the dot score."""

    vector: Tensor | None = None
    bias: Tensor | None = None
    feature_weight: Tensor | None = None


def can_keep_a_memory(keys: Tensor, values: Tensor) -> bool:
    """Not in a checkpointed step, which must run the same ops both times.

    Without gradients, only if the kernels read the tensors in place: a streaming decoder may edit them unseen.
    """
    if compat.has_saved_tensor_hooks():
        return False
    if torch.is_grad_enabled():
        return True
    if keys.is_cpu:
        is_wide = keys.dtype == values.dtype and keys.dtype in (torch.float32, torch.float64)
        return is_wide and keys.stride(-1) == values.stride(-1) == 1
    return keys.dtype == values.dtype == (autocast_dtype(device_type_of(keys)) or keys.dtype)


def make_memory(keys: Tensor, values: Tensor, *score: Any, **options: Any) -> AttentionMemory:
    """Where torch's ops would save a cast, or nothing, the caller may edit the original before backward."""
    if torch.is_grad_enabled():
        score = tuple(map(own_copy, score))
        values = cast(values, autocast_dtype(device_type_of(keys)) or values.dtype)
    vector, bias, feature_weight = score
    if vector is None:
        return AttentionMemory(keys, values, **options)
    additive = Additive(vector, bias=bias, feature_weight=feature_weight)
    return AttentionMemory(keys.clone() if torch.is_grad_enabled() else keys, values, score=additive, **options)


def copied_by_the_backend(score: Score) -> list[Tensor]:
    """The CPU's backends lay the parameters out anew, once per memory."""
    return [tensor for tensor in score if tensor is not None and tensor.is_cpu]
