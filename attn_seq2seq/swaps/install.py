"""Put our code in place of a module's method, and take it out again. Every swap is installed this way.

The class is left alone: a `StandIn` goes in the instance's own attributes, where Python looks first. It holds its
module weakly, so a dropped model is freed at once. It also holds the module's attributes, so a `forward` that outlives
its module still works. That is a cycle, but the module is no part of it, and its death breaks it.
"""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from ..nn.layers import Substitute
from ..ops import compat
from ..ops.compat import dynamo_callback
from .base import Swap, class_method


class _Installation:
    """An `_Installation` holds one module's swaps and a weak reference to it, which its stand-ins share."""

    def __init__(self, module: nn.Module) -> None:
        self.swaps: dict[str, Swap] = {}  # by the method's name
        self.reference = weakref.ref(module, functools.partial(_release, vars(module)))
        self._kind = type(module)
        self._attributes = vars(module)

    @functools.cached_property
    def successor(self) -> nn.Module:
        """Make a module with the attributes of the one that has been freed."""
        module = object.__new__(self._kind)
        object.__setattr__(module, "__dict__", self._attributes)
        return module

    def module(self) -> nn.Module:
        module = self.reference()
        return self.successor if module is None else module


def _release(attributes: dict[str, object], reference: weakref.ref[nn.Module]) -> None:
    for name, value in list(attributes.items()):
        if type(value) is StandIn and value.installation.reference is reference:
            del attributes[name]


def _caller(installation: _Installation, name: str) -> Callable[..., object]:
    """Make the function that a stand-in calls."""
    is_a_function = inspect.isfunction(inspect.getattr_static(type(installation.module()), name))

    @compat.never_compiled_alone
    def call(*args: object, **kwargs: object) -> object:
        module = installation.reference()
        if module is None:
            module = installation.successor
        function = getattr(type(module), name)
        if is_dynamo_compiling() or dynamo_callback() is not None:
            return function(module, *args, **kwargs) if is_a_function else class_method(module, name)(*args, **kwargs)
        swap = installation.swaps.get(name)
        if swap is None or not (function is swap.function or swap.accepts(function)):
            return class_method(module, name)(*args, **kwargs)
        if len(args) == 1 and not kwargs:  # as most layers are called, and quicker than unpacking
            return swap.run(module, args[0])
        return swap.run_packed(module, args, kwargs)

    return call


class StandIn(functools.partial[Any], Substitute):
    """A `StandIn` replaces a bound method, and has its attributes. Once its swap is removed, it calls that method.

    Dynamo guards a `partial` of a closure by its code alone, so a trace through one serves the module's copies too.
    """

    __slots__ = ("_name", "installation")
    installation: _Installation
    _name: str

    def __new__(cls, installation: _Installation, name: str) -> "StandIn":
        stand_in = super().__new__(cls, _caller(installation, name))
        stand_in.installation = installation
        stand_in._name = name
        return stand_in

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Pass for a method, since `inspect` and `torch.compile` ask whether a module's `forward` is one."""
        return MethodType

    @property
    def __wrapped__(self) -> Callable[..., object]:
        return class_method(self.installation.module(), self._name)  # type: ignore[no-any-return]

    @property
    def __doc__(self) -> str | None:  # type: ignore[override]
        return self.__wrapped__.__doc__

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle or copy a stand-in that another tool has kept, or that a class's own `__deepcopy__` meets."""
        return _stand_in, (self.installation.module(), self._name, self.installation.swaps.get(self._name))


def obstacle(module: nn.Module, name: str = "forward") -> str | None:
    """Say why no swap can be installed for this method, or return None if one can."""
    kind = type(module)
    own = vars(module).get(name)
    if name in vars(module) and not (type(own) is StandIn and own.installation.module() is module):
        return f"its {name} is set on the instance"
    if kind.__reduce_ex__ is not object.__reduce_ex__ or kind.__reduce__ is not object.__reduce__:
        return "its class has its own way to be pickled"
    return "its class has its own way to be copied" if hasattr(kind, "__copy__") else None


def install(module: nn.Module, swap: Swap) -> None:
    """Put the swap in place of its method, and of any earlier swap for that."""
    for each in (swap, _Reduce(), _Replicate()):
        vars(module)[each.name] = _stand_in(module, each.name, each)


def remove(module: nn.Module, name: str | None = None) -> None:
    """Take out the swap for this method, or all of them. A stand-in that another tool holds goes on working."""
    installation = _installations.get(id(module))
    if installation is None:
        return
    others = [swap.name for swap in installed(module) if name not in (None, swap.name)]
    for each in [name] if others else list(installation.swaps):
        swap = installation.swaps.pop(each, None)  # type: ignore[arg-type]
        if swap is not None:
            swap.close(module)
    for key, value in list(vars(module).items()):
        if type(value) is StandIn and value._name == key and key not in installation.swaps:
            del vars(module)[key]


def set_aside(module: nn.Module) -> Callable[[], None]:
    """Take out the module's swaps without closing them, and return a function that puts them back.

    It puts back the very same stand-ins, since torch 2.11 would trace again for new ones.
    """
    installation = _installations.get(id(module))
    if installation is None or installation.reference() is not module:
        return lambda: None
    swaps = {name: installation.swaps.pop(name) for name in list(installation.swaps)}
    stand_ins = {key: value for key, value in vars(module).items() if type(value) is StandIn and value._name == key}
    remove(module)

    def put_back() -> None:
        installation.swaps.update(swaps)
        vars(module).update(stand_ins)

    return put_back


def installed(module: nn.Module) -> Iterator[Swap]:
    installation = _installations.get(id(module))
    swaps = () if installation is None or installation.reference() is not module else installation.swaps.values()
    return (swap for swap in list(swaps) if not isinstance(swap, (_Reduce, _Replicate)))


def swap_of(module: nn.Module, name: str = "forward") -> Swap | None:
    return next((swap for swap in installed(module) if swap.name == name), None)


_installations: weakref.WeakValueDictionary[int, _Installation] = weakref.WeakValueDictionary()


def _stand_in(module: nn.Module, name: str, swap: Swap | None) -> StandIn:
    """Make a stand-in for the module's method. Saved pickles refer to this function, so keep its name and place."""
    installation = _installations.get(id(module))
    if installation is None or installation.reference() is not module:
        installation = _installations[id(module)] = _Installation(module)
    if swap is not None:
        installation.swaps[name] = swap
    return StandIn(installation, name)


# A shallow copy of a module's attributes would go on calling the original module. So each copy gets its own stand-ins.


def _without_stand_ins(attributes: dict[str, object]) -> tuple[dict[str, object], list[Swap]]:
    ours = {key: value for key, value in attributes.items() if type(value) is StandIn and value._name == key}
    swaps = [stand_in.installation.swaps.get(key) for key, stand_in in ours.items()]
    kept = [swap for swap in swaps if swap is not None and swap.is_copied]
    return {key: value for key, value in attributes.items() if key not in ours}, kept


def _new_module(make: Callable[..., nn.Module], arguments: tuple[object, ...], swaps: list[Swap]) -> nn.Module:
    """Rebuild a module and install its swaps. Saved pickles refer to this function, so keep its name and place."""
    module = make(*arguments)
    for swap in swaps:
        install(module, swap)
    return module


class _Reduce(Swap):
    name = "__reduce_ex__"
    is_copied = False

    def run(self, module: nn.Module, protocol: int) -> tuple[object, ...]:
        make, arguments, state, *rest = class_method(module, self.name)(protocol)
        swaps: list[Swap] = []
        if isinstance(state, dict):
            state, swaps = _without_stand_ins(state)
        return _new_module, (make, arguments, swaps), state, *rest


class _Replicate(Swap):
    name = compat.REPLICATE
    is_copied = False

    def run(self, module: nn.Module) -> nn.Module:
        replica: nn.Module = class_method(module, self.name)()
        replica.__dict__, swaps = _without_stand_ins(vars(replica))
        for swap in swaps:
            install(replica, swap)
        return replica
