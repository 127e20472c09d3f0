"""Define the base classes of the *swaps*, each of which replaces one method of a module."""

from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor, nn

from ..ops import compat, gate, loops
from ..ops.modes import autocast_dtype


class Swap:
    """A `Swap` replaces one method of one module, and runs the class's own wherever ours would change anything.

    It keeps nothing of a batch, so shallow copies and replicas of the module share it.
    """

    name = "forward"  # of the method
    description = ""  # for the result of `accelerate`
    is_copied = True  # whether copies and pickles of the module get it
    function: Any = None  # the class's own, once `accepts` has passed it
    listener: Callable[[str | None], None] | None = None  # hears why each call was declined, or None if it was not

    def __init__(self, backend: str = "auto") -> None:
        self.backend = backend

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.backend,)

    def accepts(self, function: object) -> bool:
        """True if `run` may replace this function, which is the class's method as it is now."""
        return True

    def run(self, module: Any, /, *args: Any, **kwargs: Any) -> object:
        raise NotImplementedError

    def run_packed(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        """Do as `run` does. A swap that only hands its arguments on overrides this, to spare unpacking them."""
        return self.run(module, *args, **kwargs)

    def end_loops(self, module: nn.Module) -> None:
        """Drop the work that the module's present loop keeps between its steps."""
        loops.end_loops_of(module)

    def close(self, module: nn.Module) -> None:
        """Free whatever is kept for the module."""
        self.end_loops(module)


class ClassSwap(Swap):
    """A `ClassSwap` serves one exact class, whose code it knows."""

    replaces: ClassVar[str]  # the class's full name

    @classmethod
    def obstacle(cls, module: Any) -> str | None:
        """Say why every call of the module would run its own code, or return None."""
        if full_name(type(module)) != cls.replaces:
            known = cls.replaces.rpartition(".")[2]
            return f"{type(module).__name__} is a subclass of {known}, and only that exact class is swapped"
        return cls.unknown_code(module)

    @classmethod
    def unknown_code(cls, module: nn.Module) -> str | None:
        """Say which of the functions that the swap replaces differs from the code that we know, or return None."""
        raise NotImplementedError

    @classmethod
    def setting_obstacle(cls, module: Any) -> str | None:
        """Say why the module's present settings, mode or layers make its calls run its own code, or return None."""
        return None

    def accepts(self, function: object) -> bool:
        is_known = self.knows(function)
        if is_known:
            self.function = function
        elif self.listener is not None:
            self.listener("its class's forward is patched, or is not of a release that accelerate knows")
        return is_known

    def knows(self, forward: object) -> bool:
        raise NotImplementedError

    def passing_obstacle(self, module: nn.Module) -> str | None:
        """Say why this call cannot be taken over, whatever its arguments, or return None. Ask before reading a weight.

        A parametrisation makes a subclass, and a new weight at each read. FSDP wants each call's gradients at once.
        """
        if gate.is_traced():
            return "it runs under a tracer, a transform or a function mode"
        return "FSDP manages it" if compat.is_managed_by_fsdp(module) else self.obstacle(module)

    def decline(self, reason: str, module: nn.Module, /, *args: object) -> Any:
        """Run the class's own code."""
        if self.listener is not None:
            self.listener(reason)
        return self.function(module, *args)

    def note_taken(self) -> None:
        if self.listener is not None:
            self.listener(None)


def class_method(module: object, name: str) -> Any:
    """Return the class's method, bound as its descriptor says, and ignore any instance attribute of that name."""
    kind = type(module)
    found = next(vars(base)[name] for base in kind.__mro__ if name in vars(base))
    return found.__get__(module, kind) if hasattr(type(found), "__get__") else found


def full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def would_repeat_casts(like: Tensor) -> bool:
    """True if a checkpointed step would cast the weights on its second run, though its first used the loop's casts."""
    return compat.has_saved_tensor_hooks() and autocast_dtype(like.device.type) is not None
