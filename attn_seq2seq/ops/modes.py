"""Which of PyTorch's modes a call is running under."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

Function = TypeVar("Function", bound=Callable[..., Any])
_NO_CHANGE = contextlib.nullcontext()
_transforms_are_active = torch._C._are_functorch_transforms_active
_is_batched = torch._C._functorch.is_legacy_batchedtensor


def needs_plain_ops() -> bool:
    """True under torch.func, forward-mode AD, export and jit.trace, which must see through the computation."""
    # The first two have no public query, and on torch 2.11 `is_exporting()` is also true under torch.compile.
    return (
        _transforms_are_active()
        or forward_ad._current_level >= 0
        or (torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True))
        or torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]
    )


def is_traced() -> bool:
    """True under torch.compile, or if `needs_plain_ops`. Every step asks, so it is spelt out."""
    return (
        torch.compiler.is_compiling()  # as it is under export
        or _transforms_are_active()
        or forward_ad._current_level >= 0
        or torch._C._is_tracing()
    )


def backward_needs_plain_ops(upstream: Sequence[Tensor | None]) -> bool:
    """True in a backward pass that is itself differentiated, or for a gradient whose storage is not its value.

    `is_grads_batched` gives such a gradient, as do the backward of `sgn`, of `conj` and of a sparse lookup.
    """
    if torch.compiler.is_compiling():
        return False
    for grad in upstream:
        if grad is not None and (_is_batched(grad) or grad._is_zerotensor() or grad.is_neg() or grad.is_sparse):
            return True
    return torch.is_grad_enabled() or _transforms_are_active()


def plain_gradients(
    function: Callable[..., Sequence[Tensor | None]], inputs: Sequence[Any], upstream: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """Differentiate `function(*inputs)` with ops that can be differentiated or batched in their turn."""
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


def hides_data() -> bool:
    """True under fake tensors and `make_fx`, which would not see a kernel that is called directly."""
    if torch.compiler.is_compiling():
        return False
    modes = torch._C._TorchDispatchModeKey
    return any(torch._C._get_dispatch_mode(key) is not None for key in (modes.FAKE, modes.PROXY))


def constant_in_a_graph(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the second that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def in_backward() -> bool:
    return torch._C._current_graph_task_id() >= 0


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python wrapper, which serves only the modes of `needs_plain_ops`.

    Its backward loses a wrapper too, which only looks that method up at every call.
    """
    function._backward_cls.apply = function.backward  # type: ignore[attr-defined]
    return super(torch.autograd.Function, function).apply  # type: ignore[misc,no-any-return]


def can_read(tensor: Tensor) -> bool:
    """Whether Python may branch on the tensor's values, with no stall and no trace to invalidate."""
    return tensor.is_cpu and not is_traced()


def autocast_dtype(device_type: str) -> torch.dtype | None:
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return None


def without_autocast(device_type: str) -> contextlib.AbstractContextManager[Any]:
    return _NO_CHANGE if autocast_dtype(device_type) is None else torch.autocast(device_type, enabled=False)


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """Sums are kept in fp32 or better."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def cast(tensor: Tensor | None, dtype: torch.dtype) -> Any:
    """Cheaper than `Tensor.to` when there is nothing to do, and lets None through."""
    return tensor if tensor is None or tensor.dtype == dtype else tensor.to(dtype)
