"""What a loop does once: preparing the tensors that its steps share, and forming their gradients.

A step's share of such a gradient is a product of thin *factors*. Instead of multiplying them out, the step takes a
*slot* as an input and sends its factors back as that slot's gradient. The one autograd node that made the slots
receives the factors of many steps, and multiplies once.

A slot and its gradient are empty tensors, and the factors ride on the gradient, so each step may send any shape.
They travel through autograd and not through a log, so `retain_graph` and `autograd.grad` stay right.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Generic, Protocol, Self, TypeVar

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from .modes import direct_apply, in_backward, without_autocast

STEPS_PER_NODE = 32
Prepared = TypeVar("Prepared")


class Factors(Protocol):
    @staticmethod
    def finish(steps: list[Any], needs: Sequence[bool]) -> Sequence[Tensor | None]:
        """The shared tensors' gradients, from the factors of those steps that were used."""


def send(factors: Factors, like: Tensor) -> Tensor:
    """The gradient of a slot."""
    if torch.compiler.is_dynamo_compiling():  # compiled autograd, which would drop the attribute
        return torch.compiler.disable(send)(factors, like)  # type: ignore[no-any-return]
    carrier = like.new_empty(size=(0,))
    carrier.factors = factors  # type: ignore[attr-defined]
    return carrier


def _finish(carriers: Sequence[Any], needs: Sequence[bool]) -> Sequence[Tensor | None]:
    if not carriers:
        return (None,) * len(needs)
    with without_autocast(carriers[0].device.type):
        steps = [carrier.factors for carrier in carriers]
        return steps[0].finish(steps, needs)  # type: ignore[no-any-return]


class Loop:
    """Whether the shared tensors have had a gradient. An optimiser may then edit them and leave no trace."""

    ended = False


class Slots:
    """Hands each step a slot, or None if there is nothing to defer."""

    def __init__(self, shared: Sequence[Tensor | None], loop: Loop | None) -> None:
        wanted = torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in shared)
        self._shared, self._loop = shared, loop if wanted else None
        self._free: list[Tensor] = []

    def take(self) -> Tensor | None:
        if not self._free and self._loop is not None:
            if torch.compiler.is_compiling():
                present = [tensor is not None for tensor in self._shared]
                self._free = list(_compiled_slots([tensor for tensor in self._shared if tensor is not None], present))
            elif not in_backward():  # where a checkpointed step is running again, and must add no op
                self._free = list(_collect(self._loop, *self._shared))
        return self._free.pop() if self._free else None


class CollectFactors(torch.autograd.Function):
    # It saves no tensors: a checkpointed step would not save them again, and a second backward pass would fail.

    @staticmethod
    def forward(ctx: Any, loop: Loop, *shared: Any) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.loop = loop
        return shared[0].new_empty(STEPS_PER_NODE, 0).unbind()  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.loop.ended = True
        return None, *_finish([grad for grad in grads if grad is not None], ctx.needs_input_grad[1:])


_collect = direct_apply(CollectFactors)


@torch.library.custom_op("attn_seq2seq::slots", mutates_args=())
def _compiled_slots(shared: list[Tensor], present: list[bool]) -> list[Tensor]:
    """`CollectFactors` for a compiled graph. `present` says which of the shared tensors are not None."""
    return _empty_slots(shared, present)  # type: ignore[no-any-return]


@_compiled_slots.register_fake
def _empty_slots(shared: list[Tensor], present: list[bool]) -> list[Tensor]:
    return [shared[0].new_empty(0) for _ in range(STEPS_PER_NODE)]


def _remember_present(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.set_materialize_grads(False)
    _, ctx.present = inputs


def _compiled_gradients(ctx: Any, grads: list[Tensor | None]) -> tuple[Any, None]:
    needs = iter(ctx.needs_input_grad[0])
    # A spare slot that leaves the graph is never used, but the compiler gives it a gradient all the same.
    carriers = [grad for grad in grads if hasattr(grad, "factors")]
    found = _finish(carriers, [present and next(needs) for present in ctx.present])
    return list(itertools.compress(found, ctx.present)), None


_compiled_slots.register_autograd(_compiled_gradients, setup_context=_remember_present)


class PerLoop(Generic[Prepared]):
    """The one cache of work that a loop does once, and the one place that knows when it is stale.

    Work is kept for each autocast dtype, gradient mode and stream. It is done again once a tensor is frozen, thawed
    or given other storage, and after a backward pass. An edit in place is an error.
    """

    def __init__(self, owner: str, tensors: dict[str, Any]) -> None:
        """The first tensor gives the device and dtype."""
        first = next(iter(tensors.values()))
        self._owner, self._tensors = owner, tensors
        self._autocast_type = None if first.dtype == torch.float64 or first.is_meta else first.device.type
        self._gpu = first.device.index if first.is_cuda and torch.cuda.is_available() else None
        self._cache: dict[object, Prepared] = {}
        self._state: list[tuple[int, bool, int]] | None = None
        self._loop = Loop()
        self._graph, self._watched = None, []
        if torch.compiler.is_dynamo_compiling():
            self._graph = _graph_being_traced()
        elif not torch.compiler.is_compiling():
            self._watched = [tensor for tensor in tensors.values() if tensor is not None and _can_be_watched(tensor)]
        self._versions = [tensor._version for tensor in self._watched]

    def __reduce__(self) -> tuple[type[Self], tuple[Any, ...]]:
        return type(self), (self._owner, self._tensors)  # a copy's tensors have versions of their own

    def get(self, prepare: Callable[[torch.dtype | None, Loop | None], Prepared]) -> Prepared:
        """The result of `prepare(autocast's dtype, the loop)`."""
        state = [(tensor._version, tensor.requires_grad, tensor.data_ptr()) for tensor in self._watched]
        if state != self._state or (self._loop.ended and not in_backward()):
            self._start_again(state)
        autocast = self._autocast()
        key = autocast, torch.is_grad_enabled(), self._gpu is None or torch._C._cuda_getCurrentRawStream(self._gpu)
        found = self._cache.get(key)
        if found is None:
            found = self._cache[key] = prepare(autocast, self._loop)
        return found

    def get_traced(self, prepare: Callable[[torch.dtype | None, Loop | None], Prepared]) -> Prepared:
        """Nothing made under a trace may be used outside it. So only a loop that began in this graph can defer."""
        if not torch.compiler.is_dynamo_compiling() or self._graph != _graph_being_traced():
            return self.get_once(prepare)
        autocast = self._autocast()
        key = str(autocast), torch.is_grad_enabled()
        if key not in self._cache:
            self._cache[key] = prepare(autocast, self._loop)
        return self._cache[key]

    def get_once(self, prepare: Callable[[torch.dtype | None, Loop | None], Prepared]) -> Prepared:
        """For one step, with nothing kept or deferred."""
        return prepare(self._autocast(), None)

    def _autocast(self) -> torch.dtype | None:
        kind = self._autocast_type
        return torch.get_autocast_dtype(kind) if kind and torch.is_autocast_enabled(kind) else None

    def _start_again(self, state: list[tuple[int, bool, int]]) -> None:
        for tensor, version in zip(self._watched, self._versions, strict=True):
            if tensor._version != version:
                name = next(name for name, given in self._tensors.items() if given is tensor)
                raise RuntimeError(f"{name} was edited in place after its {self._owner} was made; make one per loop")
        self._cache, self._state, self._loop = {}, state, Loop()


def _can_be_watched(tensor: Tensor) -> bool:
    """An inference tensor has no version, and a fake one no storage."""
    return not (tensor.is_inference() or type(tensor) is FakeTensor)


_graph_numbers = itertools.count()


def _graph_being_traced() -> int:
    """A number for each graph, and for each subgraph, such as a checkpoint's. Dynamo runs this as it traces."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    tracer = InstructionTranslator.current_tx().output.current_tracer
    return vars(tracer).setdefault("attn_seq2seq_number", next(_graph_numbers))  # type: ignore[no-any-return]


# What `torch.compiler.assume_constant_result` does, without the second that importing Dynamo takes.
_graph_being_traced._dynamo_marked_constant = True  # type: ignore[attr-defined]


def join(factors: list[Tensor], dim: int) -> Tensor:
    return factors[0] if len(factors) == 1 else torch.cat(factors, dim)


def outer_sum(left: Tensor, right: Tensor) -> Tensor:
    """Sum over rows of left[row] (x) right[row], for (..., rows, M) and (..., rows, N)."""
    # A matmul with inner size 1 is slow on a CPU, and on CUDA goes through Triton, which may be what is missing.
    return left.mT * right if left.shape[-2] == 1 else left.mT @ right
