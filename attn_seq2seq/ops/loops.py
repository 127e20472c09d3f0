"""Decide, for the whole package, when a loop has ended, and so when the work that its steps share is stale.

A loop ends when a backward pass reaches its shared tensors, since an optimiser may then edit them and leave no trace.
It also ends when one of them is edited, moved, frozen or unfrozen. Work that was done under other modes is never used.

The user declares a loop by making a memory or a Step, which owns a `LoopCache`. `accelerate` sees no loop, so it infers
one from the tensors that its calls bring. Those are kept here, by thread, so that copies and replicas share nothing.
"""

import functools
import operator
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Generic, Self, TypeVar

import torch
from torch import Tensor

from . import compat, gate
from .modes import Reader, autocast_dtype, autocast_region, current_modes, device_type_of, in_backward

Work = TypeVar("Work")


class Loop:
    """A `Loop` marks one run of a decoder's loop. Autograd nodes hold it, so it must hold no tensor."""

    ended = False
    on_end: Callable[[], object] | None = None

    def end(self, *_: object) -> None:
        """End the loop. Arguments are ignored, so that this can be a hook or a weak reference's callback."""
        self.ended = True
        if self.on_end is not None:
            self.on_end()


def pin(tensors: Sequence[Tensor | None], loop: Loop | None = None) -> list[Any]:
    """Return aliases with the same storage, version and history. A backward pass through them ends `loop`.

    They keep their storage if `.data` is replaced. Unlike views, they do not hold the tensors themselves, which would
    keep a batch alive and stop `swap_tensors`; and selective checkpointing sees no op.
    """
    if not torch.is_grad_enabled():
        return [None if tensor is None else tensor.detach() for tensor in tensors]
    return list(_Pin.apply(loop, *tensors))


@compat.without_wrappers
class _Pin(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loop: Loop | None, *tensors: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.set_materialize_grads(False)
        ctx.loop = loop
        aliases = tuple([None if tensor is None else tensor.detach() for tensor in tensors])
        pairs = zip(aliases, ctx.needs_input_grad[1:], strict=True)
        ctx.mark_non_differentiable(*[alias for alias, needed in pairs if alias is not None and not needed])
        return aliases

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if ctx.loop is not None:
            ctx.loop.end()
        return None, *grads


# Loops over tensors that are known beforehand.


class LoopCache(Generic[Work]):
    """A `LoopCache` keeps what a loop computes once from some tensors, per set of modes (`modes.current_modes`).

    An edit in place is an error that names the owner. With no owner, it only starts a new loop.
    """

    def __init__(self, owner: str | None, tensors: dict[str, Tensor | None]) -> None:
        """Watch these tensors. The first one's device and dtype decide which modes apply."""
        self._owner = owner
        self._tensors = tensors
        self._present = [tensor for tensor in tensors.values() if tensor is not None]
        self._cache: dict[object, Work] = {}
        self._stamp: gate.Stamp | None = None  # None until the gate has admitted the tensors
        self._loop = Loop()
        self._graph = compat.graph_being_traced() if torch.compiler.is_dynamo_compiling() else None
        self._versions = None if owner is None or torch.compiler.is_compiling() else self._read_versions()

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        return type(self), (self._owner, self._tensors)  # a copy's tensors have versions of their own

    def get(self, prepare: Callable[[torch.dtype | None, Loop | None], Work | None]) -> Work | None:
        """Return the cached `prepare(autocast's dtype, the loop)`, or None if no kernel may read the tensors."""
        if self._stamp is None or not self._stamp.holds() or (self._loop.ended and not in_backward()):
            self._start_again()
            if self._stamp is None:
                return None
        modes = current_modes(self._present[0])
        found = self._cache.get(modes)
        if found is None:
            found = prepare(self._autocast(), self._loop)
            if found is not None:
                self._cache[modes] = found
        return found

    def get_traced(self, prepare: Callable[[torch.dtype | None, Loop | None], Work]) -> Work:
        """Do as `get` does, under a trace. Nothing may outlive it, so only a loop begun in this graph is cached."""
        if not torch.compiler.is_dynamo_compiling() or self._graph != compat.graph_being_traced():
            return self.get_once(prepare)
        autocast = self._autocast()
        key = str(autocast), torch.is_grad_enabled()
        if key not in self._cache:
            self._cache[key] = prepare(autocast, self._loop)
        return self._cache[key]

    def get_once(self, prepare: Callable[[torch.dtype | None, Loop | None], Work]) -> Work:
        """Call `prepare` for a single step, with nothing cached or deferred."""
        return prepare(self._autocast(), None)

    def _autocast(self) -> torch.dtype | None:
        first = self._present[0]
        return None if first.dtype == torch.float64 else autocast_dtype(device_type_of(first))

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
        self._stamp = gate.Stamp(self._present) if gate.admits(self._present[0].device, *self._present) else None


class CastLifetime:
    """A `CastLifetime` says when a loop's casts of its weights are stale.

    A fused optimiser or `.data` edits a weight without a trace, so a cast lasts no longer than autocast's own would.
    Where autocast keeps none, it lasts for a loop that the user has declared, and otherwise for one step.
    """

    def __init__(self, device: torch.device, is_declared: bool) -> None:
        self._device = device
        self._is_declared = is_declared
        self._region: object = None
        self._is_unused = True

    def has_run_out(self) -> bool:
        """True if the caller must cast the weights again. Call this exactly once per step."""
        was_unused = self._is_unused
        self._is_unused = False
        if compat.has_saved_tensor_hooks() or in_backward():  # a checkpointed step must run the same ops both times
            return False
        last = self._region
        self._region = autocast_region(self._device)
        return not was_unused and (self._region is not last or (self._region is None and not self._is_declared))


# Inferred loops over a layer's weights. Their steps' autograd nodes own them, so they die with the graph.

_over_weights: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
_first_calls: dict[Hashable, weakref.ref[Loop]] = {}  # every layer of an MLP comes here, so it is a plain dict


def over_weights(kind: Callable[..., Work], weights: Sequence[Tensor | None], *settings: Hashable) -> Work:
    """Get or build this thread's `kind(weights, *settings)`. It lives while a result is `holding` it."""
    key = threading.get_ident(), kind, *settings, *map(id, weights)
    found: Work | None = _over_weights.get(key)
    if found is None:
        found = _over_weights[key] = kind(weights, *settings)
    return found


def holding(result: Tensor, work: object) -> Tensor:
    """Return `result`, whose autograd node now keeps `work` alive if it is that of a Python Function."""
    node = result.grad_fn
    if isinstance(node, torch.autograd.function.BackwardCFunction):
        node.work_of_its_loop = work
    return result


def is_in_a_loop(weight: Tensor) -> bool:
    """True if the graph of this weight's first call is alive, and still awaits its backward pass."""
    reference = _first_calls.get((threading.get_ident(), id(weight)))
    loop = None if reference is None else reference()
    return loop is not None and not loop.ended


def note_first_call(weight: Tensor, result: Tensor) -> Tensor:
    """Record, for `is_in_a_loop`, that torch's own code has made `result` from the weight. Return `result`."""
    node = result.grad_fn
    if node is not None:
        key = threading.get_ident(), id(weight)
        loop = Loop()
        _first_calls[key] = weakref.ref(loop, functools.partial(_first_calls.pop, key))
        node.register_prehook(loop.end)  # the node alone holds the loop
    return result


# Inferred loops over a batch. They own none of the caller's tensors, so a batch dies when it would have.


class BatchLoop(Loop):
    """A `BatchLoop` is an inferred loop, which also ends when one of its owners dies or the modes change."""

    def __init__(self, key: Hashable, modes: object, owners: Iterable[object]) -> None:
        self.modes = modes
        self.on_end = functools.partial(_forget, key, weakref.ref(self))
        self._watchers = [weakref.ref(owner, self.on_end) for owner in owners]


_over_batches: dict[Hashable, tuple[BatchLoop, object]] = {}


def kept_at(keeper: object, site: Hashable, like: Tensor) -> Any:
    """Return what `keep_at` stored on this thread, or None if its loop has ended or the modes have changed."""
    entry = _over_batches.get((id(keeper), site, threading.get_ident()))
    return entry[1] if entry is not None and entry[0].modes == current_modes(like) else None


def reader_of(keeper: object, site: Hashable) -> Reader:
    """Return a function that says whether this thread keeps anything at the site."""
    return functools.partial(operator.contains, _over_batches, (id(keeper), site, threading.get_ident()))


def keep_at(
    keeper: object, site: Hashable, like: Tensor, owners: Iterable[object], make: Callable[[Loop], Work]
) -> Work:
    """Start a loop in place of the site's last one, and keep `make(loop)` until it ends."""
    key = id(keeper), site, threading.get_ident()
    _over_batches.pop(key, None)  # first, so that two loops' work is never alive at once
    loop = BatchLoop(key, current_modes(like), (keeper, *owners))
    work = make(loop)
    _over_batches[key] = loop, work
    return work


def end_loops_of(keeper: object, on_every_thread: bool = True) -> list[Any]:
    """End the loops that this keeper has, and return their work."""
    keys: list[Any] = list(_over_batches)
    own = [key for key in keys if key[0] == id(keeper) and (on_every_thread or key[2] == threading.get_ident())]
    return [entry[1] for key in own if (entry := _over_batches.pop(key, None)) is not None]


def _forget(key: Hashable, loop: weakref.ref[BatchLoop], _: object = None) -> None:
    """Drop this loop's entry, unless a later loop has replaced it: a backward pass may come that late."""
    entry = _over_batches.get(key)
    if entry is not None and entry[0] is loop():
        _over_batches.pop(key, None)
