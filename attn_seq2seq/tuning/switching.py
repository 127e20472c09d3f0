"""Switch a model between settings of `accelerate`, each of which keeps what it has traced and captured."""

from collections.abc import Callable
from typing import Any

from torch import nn

from ..replay import Replayer
from ..swaps import Model, accelerate, as_one_module, install, restore
from ..swaps.base import Swap
from ..swaps.rewrite import NamedStep

Arguments = dict[str, Any]  # the keywords of `accelerate`

_AS_GIVEN = "as given"


class Switcher:
    """Builds each setting's swaps once, and installs the same objects whenever that setting is asked for again."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._whole = as_one_module(model)
        self._installers: dict[str, list[Callable[[], None]]] = {}  # by the setting's text
        self._stand_ins: dict[tuple[int, str], object] = {}  # by the module's id and the method's name
        self._current: str | None = _AS_GIVEN  # None: whatever is installed belongs to no setting

    def set_aside(self) -> None:
        """Leave the model with no swaps. The setting keeps all that it has, also those that its runs installed."""
        if self._current is None:
            restore(self._whole)
            return
        installers = self._installers.setdefault(self._current, [])
        for module in self._whole.modules():
            for swap in install.installed(module):
                swap.end_loops(module)  # or one run's work on the keys would serve the next
            installers.append(install.set_aside(module))
        self._current = None

    def switch_to_as_given(self) -> None:
        """Install the swaps that the caller had installed, if any."""
        self.set_aside()
        self._install(_AS_GIVEN)

    def switch_to(self, arguments: Arguments | None) -> None:
        """Apply the setting, or none at all for None."""
        self.set_aside()
        if arguments is None:
            return
        key = repr(arguments)
        if key not in self._installers:
            accelerate(self._model, **arguments)
            self._reuse_stand_ins()
        self._install(key)

    def close(self, arguments: Arguments) -> None:
        """Free what the setting's swaps hold. It leaves the model with no swaps."""
        self._close(repr(arguments))

    def close_all(self, *, but: Arguments | None = None) -> None:
        """Close every setting that was tried, except one. It leaves the model with no swaps."""
        self.set_aside()
        for key in self._installers.keys() - {_AS_GIVEN, repr(but)}:
            self._close(key)

    def close_as_given(self) -> None:
        """Close the swaps that the caller had installed. It leaves the model with no swaps."""
        self._close(_AS_GIVEN)

    def _reuse_stand_ins(self) -> None:
        """Give every setting the same stand-ins, since on torch 2.11 a trace serves only its own."""
        for module in self._whole.modules():
            attributes = vars(module)
            for swap in install.installed(module):
                attributes[swap.name] = self._stand_ins.setdefault((id(module), swap.name), attributes[swap.name])

    def _close(self, key: str) -> None:
        self.set_aside()
        self._install(key)
        self._current = None
        restore(self._whole)

    def _install(self, key: str) -> None:
        for put_back in self._installers.get(key, ()):
            put_back()
        self._installers.pop(key, None)
        self._current = key


def installed_swaps(model: nn.Module) -> list[Swap]:
    return [swap for module in model.modules() for swap in install.installed(module)]


def replayers_of(model: nn.Module) -> list[Replayer]:
    """Return the owners of the CUDA graphs that the installed swaps have."""
    return [swap.replayer for swap in installed_swaps(model) if isinstance(swap, NamedStep) and swap.replayer]
