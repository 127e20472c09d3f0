"""What a loop does once: preparing the tensors that its steps share, and forming their gradients.

A step's share of such a gradient is a product of thin *factors*. Instead of multiplying them out, the step takes a
*slot* as an input: an empty tensor, made from the shared tensors by one autograd node for many steps. Autograd
therefore runs that node after those steps, and it multiplies their factors once.

The factors belong to the backward pass that left them, and are dropped when that pass ends or fails. So
`retain_graph`, `autograd.grad` and an error leave nothing stale. They must be ours alone: an incoming gradient or a
saved tensor may be edited by another node while they wait.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Generic, Protocol, Self, TypeVar

import torch
from torch import Tensor

from . import compat, gate
from .modes import autocast_dtype, device_type_of, in_backward, without_autocast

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


class _Waiting:
    """One pass's factors. The pass owns this, as a callback; on the node it would be in a cycle with the graph."""

    def __init__(self, factors: Factors) -> None:
        self.factors: Factors | None = factors

    def take(self) -> Factors | None:
        factors = self.factors
        self.factors = None
        return factors


def factors_of(node: Any, start: Callable[..., Factors], *arguments: Any) -> Any:
    """This pass's factors on a collector. The first step to ask gets `start(*arguments)`."""
    if torch.compiler.is_dynamo_compiling():  # compiled autograd
        return torch.compiler.disable(factors_of)(node, start, *arguments)
    number = compat.backward_pass_number()
    reference = node.passes.get(number)
    waiting = None if reference is None else reference()
    if waiting is None:
        waiting = _Waiting(start(*arguments))
        node.passes[number] = weakref.ref(waiting)
        if number >= 0:
            compat.after_this_backward_pass(waiting.take)
        else:  # compiled autograd runs the nodes outside the engine
            node.without_a_pass = waiting
    return waiting.factors


def _open(node: Any, like: Tensor) -> None:
    node.set_materialize_grads(False)
    node.passes = {}  # a weak reference to each pass's `_Waiting`
    node.device_type = device_type_of(like)


def _finish(node: Any, needs: Sequence[bool]) -> Sequence[Tensor | None]:
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(_finish)(node, needs)  # type: ignore[no-any-return]
    reference = node.passes.pop(compat.backward_pass_number(), None)
    waiting = None if reference is None else reference()
    if waiting is None:
        return (None,) * len(needs)
    with without_autocast(node.device_type):
        return waiting.take().finish(needs)  # type: ignore[no-any-return]


class Loop:
    """Whether the shared tensors have had a gradient. An optimiser may then edit them and leave no trace."""

    ended = False


class Slots:
    """Hands each step a slot, or None if there is nothing to defer."""

    def __init__(self, shared: Sequence[Tensor | None], loop: Loop | None) -> None:
        wanted = torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in shared)
        self._shared = shared
        self._loop = loop if wanted else None
        self.wanted = self._loop is not None
        self._slot: Tensor | None = None
        self._taken: dict[str, int] = {}

    def take(self, kind: str = "", counts_as: int = 1) -> Tensor | None:
        """A slot serves `STEPS_PER_NODE` calls of each kind, or fewer if their factors should not wait so long."""
        if self._loop is None:
            return None
        taken = self._taken.get(kind, 0)
        if self._slot is None or taken + counts_as > STEPS_PER_NODE:
            if torch.compiler.is_compiling():
                present = [tensor is not None for tensor in self._shared]
                self._slot = _compiled_slot([tensor for tensor in self._shared if tensor is not None], present)
            elif in_backward():  # a checkpointed step is running again, and must add no op
                return None
            else:
                self._slot = CollectFactors.apply(self._loop, *self._shared)
            self._taken = {}
            taken = 0
        self._taken[kind] = taken + counts_as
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


def pin(tensors: Sequence[Tensor | None], on_backward: Callable[[], object] | None = None) -> list[Any]:
    """Aliases with the same storage, version and history, which keep that storage if `.data` is replaced.

    Unlike views, they do not keep the tensors themselves alive, and selective checkpointing sees no op.
    """
    return list(_Pin.apply(on_backward, *tensors))


class _Pin(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, on_backward: Callable[[], object] | None, *tensors: Any) -> tuple[Tensor | None, ...]:
        ctx.set_materialize_grads(False)
        ctx.on_backward = on_backward
        aliases = tuple([None if tensor is None else tensor.detach() for tensor in tensors])
        pairs = zip(aliases, ctx.needs_input_grad[1:], strict=True)
        ctx.mark_non_differentiable(*[alias for alias, needed in pairs if alias is not None and not needed])
        return aliases

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        if ctx.on_backward is not None:
            ctx.on_backward()
        return None, *grads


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
    or given other storage, and after a backward pass. An edit in place is an error that names the owner; with no
    owner, it too starts the work again.
    """

    def __init__(self, owner: str | None, tensors: dict[str, Any]) -> None:
        """The first tensor gives the device and dtype."""
        self._owner = owner
        self._tensors = tensors
        self._present = [tensor for tensor in tensors.values() if tensor is not None]
        self._cache: dict[object, Prepared] = {}
        self._stamp: gate.Stamp | None = None  # None until the gate has admitted the tensors
        self._loop = Loop()
        self._graph = compat.graph_being_traced() if torch.compiler.is_dynamo_compiling() else None
        self._versions = None if owner is None or torch.compiler.is_compiling() else self._read_versions()
        self._locate()

    def __reduce__(self) -> tuple[type[Self], tuple[Any, ...]]:
        return type(self), (self._owner, self._tensors)  # a copy's tensors have versions of their own

    def get(self, prepare: Callable[[torch.dtype | None, Loop | None], Prepared | None]) -> Prepared | None:
        """The result of `prepare(autocast's dtype, the loop)`. None if the gate, or that, refuses the tensors."""
        if self._stamp is None or not self._stamp.holds() or (self._loop.ended and not in_backward()):
            self._start_again()
            if self._stamp is None:
                return None
        autocast = self._autocast() if compat.any_autocast_is_on() else None
        key = autocast, torch.is_grad_enabled(), None if self._gpu is None else compat.current_stream(self._gpu)
        found = self._cache.get(key)
        if found is None:
            found = prepare(autocast, self._loop)
            if found is not None:
                self._cache[key] = found
        return found

    def get_traced(self, prepare: Callable[[torch.dtype | None, Loop | None], Prepared]) -> Prepared:
        """Nothing made under a trace may be used outside it. So only a loop that began in this graph can defer."""
        if not torch.compiler.is_dynamo_compiling() or self._graph != compat.graph_being_traced():
            return self.get_once(prepare)
        autocast = self._autocast()
        key = str(autocast), torch.is_grad_enabled()
        if key not in self._cache:
            self._cache[key] = prepare(autocast, self._loop)
        return self._cache[key]

    def get_once(self, prepare: Callable[[torch.dtype | None, Loop | None], Prepared]) -> Prepared:
        """For one step, with nothing kept or deferred."""
        return prepare(self._autocast(), None)

    def _locate(self) -> None:
        first = self._present[0]
        self._autocast_type = None if first.dtype == torch.float64 else device_type_of(first)
        self._gpu = first.device.index if first.is_cuda and torch.cuda.is_available() else None

    def _autocast(self) -> torch.dtype | None:
        return None if self._autocast_type is None else autocast_dtype(self._autocast_type)

    def _read_versions(self) -> dict[str, int | None]:
        return {name: gate.version(tensor) for name, tensor in self._tensors.items() if tensor is not None}

    def _start_again(self) -> None:
        if self._versions is not None:
            for name, version in self._read_versions().items():
                if version != self._versions[name]:
                    message = f"{name} was edited in place after its {self._owner} was made; make one per loop"
                    raise RuntimeError(message)
        self._cache = {}
        self._loop = Loop()
        self._locate()
        self._stamp = gate.Stamp(self._present) if gate.admits(self._present[0].device, *self._present) else None


def join(factors: list[Tensor], dim: int) -> Tensor:
    return factors[0] if len(factors) == 1 else torch.cat(factors, dim)


def outer_sum(left: Tensor, right: Tensor) -> Tensor:
    """Sum over rows of left[row] (x) right[row], for (rows, M) and (rows, N), or a batch of them."""
    # A matmul with inner size 1 is slow on a CPU, and on CUDA goes through Triton, which may be what is missing.
    if left.shape[-2] == 1:
        return left.mT * right
    return torch.bmm(left.mT, right) if left.dim() == 3 else left.mT @ right
