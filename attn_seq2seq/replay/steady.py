"""Keep a graph's *steady* tensors, which stay the same through a loop: the shared ones, and work on those alone."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..ops.modes import without_autocast
from .buffers import Arena, TensorLayout, alias, offset_of, storage_address
from .copies import CopyIn
from .inspection import OpCall


class SteadyTensors:
    """`SteadyTensors` holds a graph's own view of the shared tensors, and the results of ops that read nothing else.

    Such an op is *hoisted*: it is left out of the graph, and run once per loop. So a weight is cast once under
    autocast, is not stashed at each step, and can still have its gradient deferred.
    """

    def __init__(self, arena: Arena, shared: Sequence[Tensor], in_place: Sequence[bool]) -> None:
        """Read the shared tensors that `in_place` names where they lie, and give each other one a buffer."""
        self._arena = arena
        self._copied = [at for at, stays in enumerate(in_place) if not stays]
        self.shared = [
            alias(tensor) if stays else arena.take(("shared", at), TensorLayout.compact(tensor))
            for at, (tensor, stays) in enumerate(zip(shared, in_place, strict=True))
        ]
        self._addresses = [tensor.data_ptr() for tensor in self.shared]
        self._copy_in = CopyIn([self.shared[at] for at in self._copied])
        self._numbers: dict[Hashable, int] = {}  # of the calls that could be hoisted, after those of the shared tensors
        self._edited: set[int] = set()  # numbers of those whose result the step goes on to edit
        self.start_again()

    def start_again(self) -> None:
        """Forget what was hoisted, but remember which results the step edits, since those must not be hoisted."""
        self.hoisted_too_much = False
        self._hoisted: dict[int, tuple[OpCall, Tensor]] = {}
        self._origins = {storage_address(tensor): at for at, tensor in enumerate(self.shared) if tensor.numel()}

    def holds(self, tensors: Iterable[Tensor | None]) -> bool:
        """True if all of these tensors are steady."""
        return all(tensor is None or storage_address(tensor) in self._origins for tensor in tensors)

    def run_or_hoist(self, call: OpCall) -> object:
        for tensor in call.edited:
            number = self._origins.pop(storage_address(tensor), None)
            if number is not None:
                self._edited.add(number)
                self.hoisted_too_much = True
        if not self.shared or not _is_repeatable(call) or not self.holds(call.tensors):
            return call.run()
        key = call.operator, self.describe(list(call.named.values()))
        number = self._numbers.setdefault(key, len(self.shared) + len(self._numbers))
        if number in self._edited:
            return call.run()
        if number not in self._hoisted:
            result = call.run()
            if not self._is_new_and_dense(result):
                return result
            self._hoist(number, call, result)
        _, buffer = self._hoisted[number]
        return alias(buffer)

    def _is_new_and_dense(self, result: object) -> bool:
        if not isinstance(result, Tensor) or result.device != self._arena.device or result.layout != torch.strided:
            return False
        return result.numel() > 0 and not self.holds([result])

    def _hoist(self, number: int, call: OpCall, result: Tensor) -> None:
        buffer = self._arena.take(("hoisted", len(self._hoisted)), TensorLayout.of(result))
        buffer.copy_(result)
        kwargs = {name: _without_history(value) for name, value in call.kwargs.items()}
        self._hoisted[number] = OpCall(call.operator, _without_history(call.args), kwargs), buffer
        self._origins[storage_address(buffer)] = number

    def describe(self, value: object) -> Hashable:
        """Return a key for an argument of steady tensors and constants, which is the same in every loop."""
        if isinstance(value, Tensor):
            return self._origins[storage_address(value)], offset_of(value), TensorLayout.of(value)
        if isinstance(value, (list, tuple)):
            return tuple(map(self.describe, value))
        return repr(value)  # 1, 1.0 and True would be equal

    def signature(self) -> Hashable:
        """Return a value that two graphs share if loading a loop's tensors for one loads them for the other."""
        hoisted = tuple((number, buffer.data_ptr()) for number, (_, buffer) in self._hoisted.items())
        return tuple(self._addresses), tuple(self._numbers), hoisted

    def have_moved(self) -> bool:
        """True if a storage was freed or replaced since the capture, as sharded training does between the passes."""
        return [tensor.data_ptr() for tensor in self.shared] != self._addresses

    def load(self, shared: Sequence[Tensor]) -> None:
        self._copy_in([shared[at] for at in self._copied])
        if self._hoisted:
            with without_autocast(self._arena.device.type):
                for call, buffer in self._hoisted.values():
                    buffer.copy_(call.run())


def _is_repeatable(call: OpCall) -> bool:
    """True if the call makes a new tensor from its arguments alone. `empty` does not: our kernels fill it unseen."""
    is_torchs_own = call.operator.namespace == "aten"
    return is_torchs_own and not (call.operator.is_view or call.edited or call.draws or "empty" in call.name)


def _without_history(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [_without_history(part) for part in value]
    return alias(value) if isinstance(value, Tensor) else value
