"""Watch a step's ops as it is recorded, and stop it before one that a graph cannot replay."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from . import compat
from .buffers import storage_address
from .capture import UnreplayableError
from .compat import Operator

_RUNNING_STATISTICS = ("running_mean", "running_var")  # which a batch norm edits without declaring it
_TRANSFERS = ("copy_", "to", compat.TO_COPY)  # which would read host memory at each replay
_MASK_DTYPES = (torch.bool, torch.uint8)


def tensors_among(value: object) -> Iterator[Tensor]:
    """Yield the tensors in an op's arguments or results."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (list, tuple)):
        for part in value:
            yield from tensors_among(part)


class OpCall:
    """An `OpCall` is one call of an operator, with its arguments."""

    def __init__(self, operator: Operator, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        self.operator = operator
        self.name: str = operator.overloadpacket.__name__
        self.args = args
        self.kwargs = kwargs
        declared = list(compat.named_arguments(operator, args, kwargs))
        self.named = {name: value for name, value, _ in declared}
        self.tensors = list(tensors_among(list(self.named.values())))
        self.edited = list(tensors_among([value for _, value, is_written in declared if is_written]))
        if "batch_norm" in self.name and "backward" not in self.name and self.named.get("training"):
            self.edited += tensors_among([self.named.get(name) for name in _RUNNING_STATISTICS])

    def run(self) -> Any:
        return self.operator(*self.args, **self.kwargs)

    @property
    def draws(self) -> bool:
        """True if the call may draw random numbers."""
        return torch.Tag.nondeterministic_seeded in self.operator.tags

    @property
    def syncs(self) -> bool:
        """True if the host would wait for a value, or for a shape that depends on values."""
        if self.name in compat.INDEXING:
            has_mask = any(index.dtype in _MASK_DTYPES for index in tensors_among(self.named["indices"]))
            values = self.named.get("values")
            return has_mask and not (isinstance(values, Tensor) and values.numel() == 1)  # that is a masked fill
        if self.named.get("output_size") is not None:
            return False
        tags = self.operator.tags
        return torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags


class OpFindings:
    """`OpFindings` holds what an `Inspector` has seen of a step."""

    def __init__(self, constants: Iterable[Tensor]) -> None:
        self.draws = False
        self.read: dict[int, torch.UntypedStorage] = {}  # what the step did not make, and so must outlive its graph
        self.constants = list(constants)  # host scalars that the step's own code spells out, as `x[mask] = 0` does


class Inspector(compat.DispatchMode):
    """Raises `UnreplayableError` in place of an op that a graph cannot replay, so a refused step has had no effect."""

    def __init__(
        self, device: torch.device, run: Callable[[OpCall], object] = OpCall.run, constants: Iterable[Tensor] = ()
    ) -> None:
        """Inspect one pass of a step. For a backward pass, `constants` are those of its forward pass."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.findings = OpFindings(constants)
        self._device = device
        self._run = run
        self._made: set[int] = set()  # addresses of storages

    def __torch_dispatch__(
        self, func: Operator, types: object, args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        call = OpCall(func, args, kwargs or {})
        if call.name == "lift_fresh" and call.tensors[0].dim() == 0 and call.tensors[0].device != self._device:
            self.findings.constants.append(call.tensors[0])
            return call.run()
        self._check(call)
        self.findings.draws |= call.draws
        given = {storage_address(tensor): tensor.untyped_storage() for tensor in call.tensors}
        self.findings.read |= {address: given[address] for address in given.keys() - self._made}
        result = self._run(call)
        for tensor in tensors_among(result):
            self._check_tensor(call, tensor)
            if storage_address(tensor) not in given:
                self._made.add(storage_address(tensor))
        return result

    def _check(self, call: OpCall) -> None:
        for tensor in call.tensors:
            self._check_tensor(call, tensor)
        if call.syncs:
            raise UnreplayableError(f"it waits for the device to learn a value or a shape, in {call.name}")
        if call.named.get("generator") is not None:
            raise UnreplayableError(f"it draws from a generator of its own, in {call.name}")
        if call.name == compat.CUDNN_RNN and call.named["train"] and call.named["dropout"]:
            raise UnreplayableError("it has a cuDNN RNN with dropout between its layers")
        if any(tensor.numel() and storage_address(tensor) not in self._made for tensor in call.edited):
            raise UnreplayableError(f"it edits a tensor that it did not make, in {call.name}")

    def _check_tensor(self, call: OpCall, tensor: Tensor) -> None:
        if tensor.device != self._device and tensor.numel() and not self._is_constant(call, tensor):
            raise UnreplayableError(f"it has tensors on both {self._device} and {tensor.device}, in {call.name}")
        if tensor.layout != torch.strided or tensor.is_complex():
            raise UnreplayableError(f"it has a sparse or complex tensor, in {call.name}")

    def _is_constant(self, call: OpCall, tensor: Tensor) -> bool:
        """True if a host tensor is a constant, so that the graph may fix its value."""
        constants = map(storage_address, self.findings.constants)
        return call.name not in _TRANSFERS and storage_address(tensor) in constants
