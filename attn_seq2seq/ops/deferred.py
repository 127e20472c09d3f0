"""What a loop does once: preparing the tensors that its steps share, and forming their gradients.

A step's share of such a gradient is a product of thin *factors*. Instead of multiplying them out, the step takes a
*slot* as an input: an empty tensor, made from the shared tensors by one autograd node for many steps. Autograd
therefore runs that node after those steps, and it multiplies their factors once.

The factors wait on the node under the number of the backward pass that left them, and are dropped when that pass
ends. So `retain_graph`, `autograd.grad` and a pass that fails leave nothing stale.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Generic, Protocol, Self, TypeVar

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from .modes import constant_in_a_graph, direct_apply, in_backward, without_autocast

STEPS_PER_NODE = 32
Prepared = TypeVar("Prepared")


class Factors(Protocol):
    """What the steps of one slot have left in one backward pass."""

    def finish(self, needs: Sequence[bool]) -> Sequence[Tensor | None]:
        """The shared tensors' gradients."""


def collector_of(slot: Tensor | None) -> Any:
    """The node that made a slot. None also if a compiler has cut the graph between the two: then nothing can wait."""
    node = None if slot is None else slot.grad_fn
    return node if hasattr(node, "passes") else None


def factors_of(node: Any, start: Callable[..., Factors], *arguments: Any) -> Any:
    """This pass's factors on a collector. The first step to ask gets `start(*arguments)`."""
    if torch.compiler.is_dynamo_compiling():  # compiled autograd
        return torch.compiler.disable(factors_of)(node, start, *arguments)
    passes, number = node.passes, torch._C._current_graph_task_id()
    factors = passes.get(number)
    if factors is None:
        factors = passes[number] = start(*arguments)
        if number >= 0:  # the node does not run in a pass that wants only other gradients
            torch.autograd.Variable._execution_engine.queue_callback(lambda: passes.pop(number, None))
    return factors


def _open(node: Any, like: Tensor) -> None:
    node.set_materialize_grads(False)
    node.passes, node.device_type = {}, like.device.type


def _finish(node: Any, needs: Sequence[bool]) -> Sequence[Tensor | None]:
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(_finish)(node, needs)  # type: ignore[no-any-return]
    factors: Factors | None = node.passes.pop(torch._C._current_graph_task_id(), None)
    with without_autocast(node.device_type):
        return (None,) * len(needs) if factors is None else factors.finish(needs)


class Loop:
    """Whether the shared tensors have had a gradient. An optimiser may then edit them and leave no trace."""

    ended = False


class Slots:
    """Hands each step a slot, or None if there is nothing to defer."""

    def __init__(self, shared: Sequence[Tensor | None], loop: Loop | None) -> None:
        wanted = torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in shared)
        self._shared, self._loop = shared, loop if wanted else None
        self.wanted = self._loop is not None
        self._slot: Tensor | None = None
        self._taken: dict[str, int] = {}

    def take(self, kind: str = "") -> Tensor | None:
        """A slot serves `STEPS_PER_NODE` calls of each kind."""
        if self._loop is None:
            return None
        taken = self._taken.get(kind, 0)
        if taken == STEPS_PER_NODE or self._slot is None:
            if torch.compiler.is_compiling():
                present = [tensor is not None for tensor in self._shared]
                self._slot = _compiled_slot([tensor for tensor in self._shared if tensor is not None], present)
            elif in_backward():  # a checkpointed step is running again, and must add no op
                return None
            else:
                self._slot = _collect(self._loop, *self._shared)
            self._taken, taken = {}, 0
        self._taken[kind] = taken + 1
        return self._slot


class CollectFactors(torch.autograd.Function):
    # It saves no tensors: a checkpointed step would not save them again, and a second backward pass would fail.

    @staticmethod
    def forward(ctx: Any, loop: Loop, *shared: Any) -> Tensor:
        _open(ctx, shared[0])
        ctx.loop = loop
        return shared[0].new_empty(0)  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, *_: Any) -> tuple[Tensor | None, ...]:
        ctx.loop.ended = True
        return None, *_finish(ctx, ctx.needs_input_grad[1:])


_collect = direct_apply(CollectFactors)


@torch.library.custom_op("attn_seq2seq::slot", mutates_args=())
def _compiled_slot(shared: list[Tensor], present: list[bool]) -> Tensor:
    """`CollectFactors` for a compiled graph. `present` says which of the shared tensors are not None."""
    return shared[0].new_empty(0)


def _open_compiled(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _open(ctx, output)
    _, ctx.present = inputs


def _finish_compiled(ctx: Any, _: Any) -> tuple[Any, None]:
    needs = iter(ctx.needs_input_grad[0])
    found = _finish(ctx, [present and next(needs) for present in ctx.present])
    return list(itertools.compress(found, ctx.present)), None


_compiled_slot.register_fake(lambda shared, present: shared[0].new_empty(0))
_compiled_slot.register_autograd(_finish_compiled, setup_context=_open_compiled)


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
        self._state: list[int] | None = None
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
        state: list[int] = []
        for tensor in self._watched:
            state += tensor._version, tensor.requires_grad, tensor.data_ptr()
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

    def _start_again(self, state: list[int]) -> None:
        for tensor, version in zip(self._watched, self._versions, strict=True):
            if tensor._version != version:
                name = next(name for name, given in self._tensors.items() if given is tensor)
                raise RuntimeError(f"{name} was edited in place after its {self._owner} was made; make one per loop")
        self._cache, self._state, self._loop = {}, state, Loop()


def _can_be_watched(tensor: Tensor) -> bool:
    """An inference tensor has no version, and a fake one no storage."""
    return not (tensor.is_inference() or type(tensor) is FakeTensor)


_graph_numbers = itertools.count()


@constant_in_a_graph
def _graph_being_traced() -> int:
    """A number for each graph, and for each subgraph, such as a checkpoint's. Dynamo runs this as it traces."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    tracer = InstructionTranslator.current_tx().output.current_tracer
    return vars(tracer).setdefault("attn_seq2seq_number", next(_graph_numbers))  # type: ignore[no-any-return]


def join(factors: list[Tensor], dim: int) -> Tensor:
    return factors[0] if len(factors) == 1 else torch.cat(factors, dim)


def outer_sum(left: Tensor, right: Tensor) -> Tensor:
    """Sum over rows of left[row] (x) right[row], for (rows, M) and (rows, N), or a batch of them."""
    # A matmul with inner size 1 is slow on a CPU, and on CUDA goes through Triton, which may be what is missing.
    if left.shape[-2] == 1:
        return left.mT * right
    return torch.bmm(left.mT, right) if left.dim() == 3 else left.mT @ right
