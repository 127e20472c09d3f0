"""Detect and handle the *modes* that a step runs under: autocast, a backward pass, and a CUDA graph's capture."""

import contextlib
import functools
import operator
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from . import compat, gate

Reader = Callable[[], object]  # gives one piece of state, and is written in C where that can be had
CAST_BY_AUTOCAST = {torch.float32, torch.float16, torch.bfloat16}
_CPU = torch.device("cpu")  # comparing with it is quicker than reading a device's type
_NO_CHANGE = contextlib.nullcontext()


class _ThreadModes(threading.local):
    region: weakref.ref[Tensor] | None = None  # see `autocast_region`
    is_recording = False


_this_thread = _ThreadModes()


def plain_gradients(
    function: Callable[..., Sequence[Tensor | None]], inputs: Sequence[Tensor | None], upstream: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """Differentiate `function(*inputs)` with ops that can themselves be differentiated or batched."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases stop autograd here. The query may itself depend on the keys, and that path must not count twice.
        aliases = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        pairs = [pair for pair in zip(function(*aliases), upstream, strict=True) if pair[1] is not None]
    pairs = [(output, grad) for output, grad in pairs if output is not None and output.requires_grad]
    wanted = [index for index, alias in enumerate(aliases) if alias is not None and alias.requires_grad]
    results: dict[int, Tensor] = {}
    if pairs:
        outputs, grads = zip(*pairs, strict=True)
        targets: list[Any] = [aliases[index] for index in wanted]
        found = torch.autograd.grad(outputs, targets, grads, create_graph=create_graph, allow_unused=True)
        results = dict(zip(wanted, found, strict=True))
    return [results.get(index) for index in range(len(inputs))]


def in_backward() -> bool:
    return compat.backward_pass_number() >= 0


@contextlib.contextmanager
def recording() -> Iterator[None]:
    """Mark a step's warm-up run and its capture, which must run the same ops. CUDA reports only the capture."""
    before = _this_thread.is_recording
    _this_thread.is_recording = True
    try:
        yield
    finally:
        _this_thread.is_recording = before


def is_recording() -> bool:
    return not torch.compiler.is_compiling() and _this_thread.is_recording


def is_capturing(device: torch.device) -> bool:
    """True if work on this device is being captured in a CUDA graph, or warmed up for that."""
    return _this_thread.is_recording or (
        device != _CPU
        and device.type == "cuda"
        and torch.cuda.is_available()
        and torch.cuda.is_current_stream_capturing()
    )


def current_modes(like: Tensor) -> tuple[object, ...]:
    """Return the autocast, grad, inference, stream and capture state. Cached work is reused only in the same."""
    autocast = autocast_dtype(device_type_of(like)) if compat.any_autocast_is_on() else None
    is_on_a_gpu = like.is_cuda and torch.cuda.is_available()
    stream = compat.current_stream(like.get_device()) if is_on_a_gpu else None
    return autocast, torch.is_grad_enabled(), torch.is_inference_mode_enabled(), stream, is_capturing(like.device)


def mode_readers(like: Tensor) -> list[Reader]:
    """Return readers of the stream and the capture: that part of `current_modes` which no guard sees."""
    readers: list[Reader] = [functools.partial(getattr, _this_thread, "is_recording")]
    if like.is_cuda and torch.cuda.is_available():
        readers += [functools.partial(compat.current_stream, like.get_device()), torch.cuda.is_current_stream_capturing]
    return readers


class Readings:
    """`Readings` keeps what some readers returned, so that a step can cheaply check that none of it has changed."""

    def __init__(self, readers: Sequence[Reader]) -> None:
        self._readers = readers
        self._values = list(map(operator.call, readers))

    def holds(self) -> bool:
        return list(map(operator.call, self._readers)) == self._values


def can_read(tensor: Tensor) -> bool:
    """True if Python may branch on the tensor's values, with no stall and no trace to invalidate."""
    return tensor.is_cpu and not gate.is_traced() and not is_recording() and gate.is_ordinary(tensor)


def device_type_of(tensor: Tensor) -> str:
    """Return `tensor.device.type`, without the cost of formatting a new string."""
    return "cpu" if tensor.is_cpu else "cuda" if tensor.is_cuda else tensor.device.type


def autocast_dtype(device_type: str) -> torch.dtype | None:
    if device_type in ("cpu", "cuda") and not compat.any_autocast_is_on():  # cheaper than asking by name
        return None
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return None


def without_autocast(device_type: str) -> contextlib.AbstractContextManager[object]:
    return _NO_CHANGE if autocast_dtype(device_type) is None else torch.autocast(device_type, enabled=False)


def autocast_region(device: torch.device) -> weakref.ref[Tensor] | None:
    """Return one and the same object for as long as autocast keeps its casts of weights, or None if it keeps none.

    Torch has no query for that. So autocast is made to cast one tiny weight, by a cheap op that it covers on every
    device. Its cache then holds the only reference to that weight, which dies when the cache is emptied.
    """
    if not torch.is_autocast_cache_enabled() or torch.is_inference_mode_enabled():
        return None
    region = _this_thread.region
    if region is None or region() is None:
        with torch.enable_grad():
            weight = torch.empty(1, device=device, dtype=torch.float32, requires_grad=True)
            torch.prelu(weight, weight)
        region = _this_thread.region = weakref.ref(weight)
    return region


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which values of this dtype are summed: fp32 or better."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def cast(tensor: Tensor | None, dtype: torch.dtype) -> Any:
    """Return `tensor.to(dtype)`, more cheaply where the dtype already matches. None stays None."""
    return tensor if tensor is None or tensor.dtype == dtype else tensor.to(dtype)
