"""Decide whether a kernel may see some tensors. Every op asks here, on any device, forward and backward.

A kernel takes addresses, so whatever torch would have checked is checked here: that no tracer would miss the call,
that each tensor's storage holds its values, and that each shape is the one that the kernel assumes. Where the answer
is no, the caller runs plain PyTorch ops, which give the right result or torch's own error.

A loop asks once about what its steps share, and at each step compares a `Stamp`. A step's own tensors are compared
with `CheckedLayouts`.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from attn_seq2seq_kernels.interface import Source

from . import compat

_PLAIN = (Tensor, nn.Parameter)

# Tracers.


def is_traced() -> bool:
    """True under torch.compile, where a kernel must enter as an operator, and wherever `needs_plain_ops` is."""
    return compat.any_mode_is_on() and (torch.compiler.is_compiling() or _every_op_is_watched())


def needs_plain_ops() -> bool:
    """True under anything that must see every op: torch.func, forward-mode AD, export, and tracers."""
    if not torch.compiler.is_compiling():
        return _every_op_is_watched()
    return compat.lacks_a_name() or compat.transforms_are_active() or compat.in_forward_ad() or compat.is_exporting()


def _every_op_is_watched() -> bool:
    if compat.MISSING:
        return compat.lacks_a_name()
    if compat.transforms_are_active() or compat.in_forward_ad() or torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
        return True
    if compat.count_dispatch_modes() and compat.has_fake_or_proxy_mode():
        return True
    return compat.count_function_modes() > 0 and _has_foreign_function_mode()


def _has_foreign_function_mode() -> bool:
    if compat.has_saved_tensor_hooks():  # a checkpointed step runs again without the mode, and must take the same route
        return False
    modes = map(compat.function_mode_at, range(compat.count_function_modes()))
    return not all(isinstance(mode, compat.DefaultDeviceMode) for mode in modes)


def ops_are_counted() -> bool:
    """True under any dispatch mode, such as a FLOP counter, which would miss a matmul that a kernel did."""
    return compat.count_dispatch_modes() > 0


# Storage.


def admits(device: torch.device, *tensors: Tensor | None) -> bool:
    """True if a kernel may read these tensors: each is None, or `is_ordinary` and on this device."""
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) not in _PLAIN or not _holds_its_values(tensor) or tensor.device != device:
            return False
    return True


def require(*arguments: object) -> None:
    """Raise if a kernel cannot read a tensor. Operators call this, since they cannot fall back to plain ops."""
    for argument in arguments:
        if isinstance(argument, Tensor) and not _holds_its_values(argument):
            raise RuntimeError(f"a kernel cannot read this {type(argument).__name__}: its storage does not hold it")


def is_ordinary(tensor: Tensor) -> bool:
    """True for a plain strided tensor whose values lie at its address."""
    return type(tensor) in _PLAIN and _holds_its_values(tensor)


def _holds_its_values(tensor: Tensor) -> bool:
    """True if the values lie at the tensor's address. A freed or shortened storage raises: torch may crash on it."""
    try:
        storage = tensor.untyped_storage()
        address = storage.data_ptr()
        extent = extent_of(tensor)
        needed = tensor.data_ptr() - address + extent
    except RuntimeError:  # sparse, batched, or wrapped by a transform
        return False
    if tensor.is_neg() or tensor.is_nested:
        return False
    if not extent:
        return not tensor.is_meta
    if needed > storage.nbytes():
        raise RuntimeError(
            f"a tensor of shape {tuple(tensor.shape)} needs {needed} bytes of storage, but has "
            f"{storage.nbytes()}: its storage was freed or resized"
        )
    return address != 0  # a meta tensor has no address, nor has autograd's lazy zero


def extent_of(tensor: Tensor) -> int:
    """Return the number of bytes from a tensor's first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    elements = 1
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        elements += (size - 1) * stride
    return elements * tensor.itemsize


def has_subclass(*tensors: Tensor | None) -> bool:
    """True if Dynamo is tracing and a tensor is of a subclass. It can trace no other check of `admits`."""
    if not torch.compiler.is_dynamo_compiling():  # its later stages run on subclasses of their own
        return False
    return any(tensor is not None and type(tensor) not in _PLAIN for tensor in tensors)


def is_wrapper(tensor: object) -> bool:
    """True for a tensor of a subclass that keeps its values somewhere else, as `DTensor` does."""
    return isinstance(tensor, Tensor) and type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


class Stamp:
    """A `Stamp` records some ordinary tensors, and `holds` for as long as none is edited or moved.

    Version counters miss a replaced `.data` and a moved storage, so addresses and layouts are recorded too.
    An edit of an inference tensor goes unnoticed.
    """

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._tensors = tuple(tensors)
        self._guard = compat.guard_for(self._tensors)
        self._layouts = self._read_layouts()
        self._marks = []
        for tensor in self._tensors:
            storage = tensor.untyped_storage()
            self._marks.append((tensor, version(tensor), tensor.data_ptr(), storage, storage.nbytes()))

    def holds(self) -> bool:
        for tensor, edits, address, storage, size in self._marks:
            if tensor.data_ptr() != address or storage.nbytes() != size:
                return False
            if edits is not None and compat.version_of(tensor) != edits:
                return False
        return self._guard(*self._tensors) or self._read_layouts() == self._layouts

    def _read_layouts(self) -> list[object]:
        return [(tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad) for tensor in self._tensors]


class CheckedLayouts:
    """`CheckedLayouts` keeps the layouts of tensors that `admits` has passed. Comparing is cheaper than `admits`."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._guard = compat.guard_for(tensors)
        self._sizes = [(index, tensor.itemsize, extent_of(tensor)) for index, tensor in enumerate(tensors)]

    def covers(self, tensors: Sequence[Tensor]) -> bool:
        """True if the layouts match the checked ones. If not, call `admits`."""
        if len(tensors) != len(self._sizes):
            return False
        try:
            for index, itemsize, extent in self._sizes:
                tensor = tensors[index]
                if type(tensor) not in _PLAIN or tensor.is_nested:
                    return False
                if tensor.storage_offset() * itemsize + extent > tensor.untyped_storage().nbytes():
                    return False
        except RuntimeError:  # it has no storage
            return False
        return self._guard(*tensors)

    def have_their_storage(self, tensors: Sequence[Tensor]) -> bool:
        """Do as `covers` does, for tensors whose layouts are known to match."""
        for index, itemsize, extent in self._sizes:
            tensor = tensors[index]
            if tensor.storage_offset() * itemsize + extent > tensor.untyped_storage().nbytes():
                return False
        return True


def version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else compat.version_of(tensor)


# Shapes.


def forms(tensors: Iterable[Tensor | None]) -> list[object]:
    """Return each tensor's shape and dtype, which `.data` or a hook may change between forward and backward."""
    return [None if tensor is None else (tensor.shape, tensor.dtype) for tensor in tensors]


def source_fits(source: Source) -> bool:
    """True if the parts of a batch-first source agree, with the score's parameters as the backends take them."""
    if source.keys.dim() not in (3, 4):
        return False
    batch, *heads, source_length, width = source.keys.shape
    return (
        source.summed.shape[:-1] == source.keys.shape[:-1]
        and _has_shape(source.vector, (*heads, width))
        and _has_shape(source.feature_weight, (*heads, width, source.feature_width))
        and (source.bias is None or source.bias.numel() == (heads[0] if heads else 1))
        and _has_shape(source.lengths, (batch,))
        and _has_shape(source.keep_mask, (batch, source_length))
    )


def cell_fits(gate_count: int, weights: Sequence[Any], hidden_size: int) -> bool:
    """True if (weight_hh, bias_hh, weight_ih, bias_ih) have a cell's shapes. A matmul checks the input's width."""
    weight_hh, bias_hh, weight_ih, bias_ih = weights
    outputs = gate_count * hidden_size
    return (
        weight_hh.shape == (outputs, hidden_size)
        and (weight_ih is None or (weight_ih.dim() == 2 and weight_ih.shape[0] == outputs))
        and _has_shape(bias_hh, (outputs,))
        and _has_shape(bias_ih, (outputs,))
    )


def gates_fit(gate_count: int, gates: Sequence[Tensor], states: Sequence[Tensor]) -> bool:
    """True if the affine maps' results are (B, gates * H), for states and their gradients of (B,H)."""
    shape = states[0].shape
    if len(shape) != 2:
        return False
    from_input, from_hidden = gates
    for state in states[1:]:
        if state.shape != shape:
            return False
    return from_input.shape == from_hidden.shape == (shape[0], gate_count * shape[1])


def linear_fits(weight: Tensor, bias: Tensor | None) -> bool:
    return weight.dim() == 2 and _has_shape(bias, (weight.shape[0],))


def product_fits(rows: Tensor, weight: Tensor, inner_axis: int) -> bool:
    return weight.dim() == 2 and rows.dim() > 0 and rows.shape[-1] == weight.shape[inner_axis]


def _has_shape(tensor: Tensor | None, shape: Sequence[int]) -> bool:
    return tensor is None or tensor.shape == shape


# Backward.


def admits_backward(device: torch.device, *tensors: Tensor | None) -> bool:
    """True if a backward kernel may run: the pass is not itself traced or differentiated, and `admits` is true.

    `admits` refuses the gradients from `is_grads_batched`, and from the backward of `sgn`, `conj` or a sparse lookup.
    """
    if compat.any_mode_is_on():
        if compat.is_compiling_autograd():  # the kernel is then an operator, or runs outside the graph
            return True
        if _every_op_is_watched():
            return False
    return not torch.is_grad_enabled() and admits(device, *tensors)
