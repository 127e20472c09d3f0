"""Form the gradients of the tensors that a loop's steps share, once for many steps.

A step's share of such a gradient is a product of thin *factors*. Instead of multiplying them out, the step takes a
*slot* as an input: an empty tensor, made from the shared tensors by one autograd node for many steps. Autograd
therefore runs that node after those steps, and it multiplies their factors once.

The factors belong to the backward pass that left them, and are dropped when that pass ends or fails. So
`retain_graph`, `autograd.grad` and an error leave nothing stale. They must be ours alone: an incoming gradient or a
saved tensor may be edited by another node while they wait.

A step that is recorded for replay has a slot to itself. That slot's node does not multiply its factors out: it *hands
them over*, and the recorder brings them back with those of many other steps.
"""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from . import compat
from .loops import Loop
from .modes import device_type_of, in_backward, without_autocast

STEPS_PER_NODE = 32  # bounds the memory that deferred factors take. Not measured against other values


class Factors(Protocol):
    """`Factors` holds what the steps of one slot have deferred in one backward pass."""

    def finish(self, needs: Sequence[bool]) -> Sequence[Tensor | None]:
        """Multiply the factors out, and return, as new tensors, the gradients of the shared ones that `needs` marks."""


class Handover(NamedTuple):
    """A `Handover` holds one step's factors as bare tensors. Each kind of `Factors` makes one in `hand_over`."""

    kind: Hashable  # equal for two handovers if one's `resume` serves for the other
    tensors: list[Tensor]
    resume: Callable[[Sequence[Tensor]], Factors]  # of the same tensors, each with a leading axis of steps


class Recorder(Protocol):
    """A `Recorder` receives a step's factors while the step is recorded for replay."""

    def are_steady(self, tensors: Sequence[Tensor | None]) -> bool:
        """True if these tensors are the same at every step of a loop. Only then can their gradients be deferred."""

    def add_site(self, shared: Sequence[Tensor | None]) -> Callable[[Factors], bool]:
        """Register a new slot over these tensors. The function returned is offered its factors, and may take them."""


class _ThreadRecorder(threading.local):
    recorder: Recorder | None = None


_this_thread = _ThreadRecorder()


@contextlib.contextmanager
def handing_over(recorder: Recorder) -> Iterator[None]:
    """Make the slots that are created in this context hand their factors to the recorder."""
    before = _this_thread.recorder
    _this_thread.recorder = recorder
    try:
        yield
    finally:
        _this_thread.recorder = before


def hand_over_rows(steps: Sequence[Sequence[Tensor | None]], gather: Callable[[list[Any]], Factors]) -> Handover:
    """Make the `Handover` of factors that hold a tuple of matrices per call. `gather` rebuilds them from tuples."""
    present = tuple([tuple([part is not None for part in step]) for step in steps])

    def resume(stacked: Sequence[Tensor]) -> Factors:
        parts = iter(stacked)
        return gather([tuple([next(parts).flatten(0, 1) if has else None for has in step]) for step in present])

    return Handover(present, [part for step in steps for part in step if part is not None], resume)


def collector_of(slot: Tensor | None) -> object:
    """Return the autograd node that made a slot. None if a compiler cut the graph there: nothing is deferred."""
    node = None if slot is None else slot.grad_fn
    return node if hasattr(node, "passes") else None


class _Waiting:
    """This holds one backward pass's factors. The pass owns it as a callback; on the node it would form a cycle."""

    def __init__(self, factors: Factors) -> None:
        self.factors: Factors | None = factors

    def take(self) -> Factors | None:
        factors = self.factors
        self.factors = None
        return factors


def factors_of(node: Any, start: Callable[..., Factors], *arguments: object) -> Any:
    """Return the factors that a slot's node has in this backward pass. `start(*arguments)` creates them."""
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
    node.receive = None  # a recorder's function, if the factors are to be handed over


def _finish(node: Any, needs: Sequence[bool]) -> Sequence[Tensor | None]:
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(_finish)(node, needs)  # type: ignore[no-any-return]
    reference = node.passes.pop(compat.backward_pass_number(), None)
    waiting = None if reference is None else reference()
    if waiting is None:
        return (None,) * len(needs)
    factors = waiting.take()
    if node.receive is not None and node.receive(factors):
        return (None,) * len(needs)
    with without_autocast(node.device_type):
        return factors.finish(needs)  # type: ignore[no-any-return]


class Slots:
    """`Slots` hands each step a slot, or None if there is nothing to defer."""

    def __init__(self, shared: Sequence[Tensor | None], loop: Loop | None, read: Sequence[Tensor | None] = ()) -> None:
        """Defer the gradients of `shared`, which are formed from the factors and from the tensors in `read`."""
        wanted = torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in shared)
        self._shared = shared
        self._read = read
        self._loop = loop if wanted else None
        self.wanted = self._loop is not None
        self._slot: Tensor | None = None
        self._taken: dict[str, int] = {}

    def take(self, kind: str = "", counts_as: int = 1) -> Tensor | None:
        """Return the current slot. Each serves `STEPS_PER_NODE` calls of each kind; this call uses up `counts_as`."""
        if self._loop is None:
            return None
        taken = self._taken.get(kind, 0)
        if self._slot is None or taken + counts_as > STEPS_PER_NODE:
            if torch.compiler.is_compiling():
                present = [tensor is not None for tensor in self._shared]
                self._slot = _compiled_slot([tensor for tensor in self._shared if tensor is not None], present)
            elif in_backward():  # a checkpointed step is running again, and must add no op
                return None
            elif _this_thread.recorder is None:
                self._slot = CollectFactors.apply(self._loop, *self._shared)
            elif _this_thread.recorder.are_steady([*self._shared, *self._read]):
                slot = self._slot = CollectFactors.apply(self._loop, *self._shared)
                slot.grad_fn.receive = _this_thread.recorder.add_site(self._shared)
            else:
                return None
            self._taken = {}
            taken = 0
        self._taken[kind] = taken + counts_as
        return self._slot


class CollectFactors(torch.autograd.Function):
    """This autograd node makes a slot, and in backward multiplies out the factors of the steps that took it.

    It saves no tensors: a checkpointed step would not save them again, and a second backward pass would fail.
    """

    @staticmethod
    def forward(ctx: Any, loop: Loop, *shared: Tensor) -> Tensor:
        _open(ctx, shared[0])
        ctx.loop = loop
        return shared[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, *_: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.loop.end()
        return None, *_finish(ctx, ctx.needs_input_grad[1:])


@torch.library.custom_op("attn_seq2seq::slot", mutates_args=())
def _compiled_slot(shared: list[Tensor], present: list[bool]) -> Tensor:
    """Make a slot in a compiled graph, as `CollectFactors` does. `present` marks the shared tensors that exist."""
    return shared[0].new_empty(0)


def _open_compiled(ctx: Any, inputs: tuple[list[Tensor], list[bool]], output: Tensor) -> None:
    _open(ctx, output)
    _, ctx.present = inputs


def _finish_compiled(ctx: Any, _: Tensor | None) -> tuple[list[Tensor | None], None]:
    needs = iter(ctx.needs_input_grad[0])
    found = _finish(ctx, [present and next(needs) for present in ctx.present])
    return list(itertools.compress(found, ctx.present)), None


_compiled_slot.register_fake(lambda shared, present: shared[0].new_empty(0))
_compiled_slot.register_autograd(_finish_compiled, setup_context=_open_compiled)


def join(factors: list[Tensor], dim: int) -> Tensor:
    return factors[0] if len(factors) == 1 else torch.cat(factors, dim)


def outer_sum(left: Tensor, right: Tensor) -> Tensor:
    """Sum over rows of left[row] (x) right[row], for (rows, M) and (rows, N), or a batch of them."""
    # A matmul with inner size 1 is slow on a CPU, and on CUDA goes through Triton, which may be what is missing.
    if left.shape[-2] == 1:
        return left.mT * right
    return torch.bmm(left.mT, right) if left.dim() == 3 else left.mT @ right
