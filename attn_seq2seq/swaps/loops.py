"""Finding the loop that a layer's call belongs to, with no knowledge of the caller's code.

None of this is kept on a module, so copies, replicas and threads share nothing. The steps' autograd nodes own it, so it
dies with the graph.
"""

import functools
import operator
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_Key = tuple[int, int, int]  # the module, its layer, and the thread
_loops: weakref.WeakValueDictionary[_Key, Any] = weakref.WeakValueDictionary()


def _key(module: object, layer: int) -> _Key:
    return id(module), layer, threading.get_ident()


def running_loop(module: object, layer: int, weights: Sequence[Tensor | None]) -> Any:
    """None if there is none. It lasts while the module has the same weights, and some result is `holding` it."""
    loop = _loops.get(_key(module, layer))
    return loop if loop is not None and all(map(operator.is_, loop.weights, weights)) else None


def layer_loop(module: object, layer: int, weights: Sequence[Tensor | None], make: Callable[[], Any]) -> Any:
    loop = running_loop(module, layer, weights)
    if loop is None:
        loop = _loops[_key(module, layer)] = make()
    return loop


def holding(result: Tensor, loop: object) -> Tensor:
    node: Any = result.grad_fn
    if isinstance(node, torch.autograd.function.BackwardCFunction):
        node.layer_loop = loop  # type: ignore[attr-defined]
    return result


# Every layer of a plain MLP comes here, and a WeakValueDictionary would slow it.
_first_calls: dict[_Key, weakref.ref[Any]] = {}


def is_called_again(module: object) -> bool:
    """Whether the graph of a `first_call` is alive, and still awaits its backward pass."""
    return _key(module, 0) in _first_calls


def first_call(module: object, result: Tensor) -> Tensor:
    """For a result of torch's own code."""
    node = result.grad_fn
    if node is not None:
        key = _key(module, 0)

        def end(_: object) -> None:
            _first_calls.pop(key, None)

        _first_calls[key] = weakref.ref(end, functools.partial(_first_calls.pop, key))  # the node alone holds `end`
        node.register_prehook(end)
    return result
