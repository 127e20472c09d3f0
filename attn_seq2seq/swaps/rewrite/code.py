"""Write a plan's two functions, `once` and `each`, as Python."""

import collections
import enum
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from torch import fx


class Lifetime(enum.IntEnum):
    """A `Lifetime` says for how long a computed value stays valid."""

    STEP = 0
    CALL = 1  # all steps of a loop that the trace itself holds
    LOOP = 2  # all calls of one loop


class Variable:
    def __init__(self, name: str, lifetime: Lifetime = Lifetime.STEP) -> None:
        self.name = name
        self.lifetime = lifetime


class Line(NamedTuple):
    result: Variable
    function: Callable[..., object] | str  # a string is a method of the first argument
    args: Sequence[object]
    kwargs: dict[str, object]
    has_effects: bool
    part: str | None  # of attention, if it is one

    @property
    def reads(self) -> list[Variable]:
        return variables_in((self.args, self.kwargs))


def variables_in(arguments: Any) -> list[Variable]:
    found: list[Variable] = []
    fx.node.map_aggregate(arguments, lambda value: found.append(value) if isinstance(value, Variable) else None)
    return found


class Writer:
    """Collects the lines of one step, in order. Those whose result lasts for a loop will go into `once`."""

    def __init__(self) -> None:
        self._lines: list[Line] = []
        self._names: collections.Counter[str] = collections.Counter()
        self._known: dict[Hashable, Variable] = {}

    def variable(self, name: str, lifetime: Lifetime = Lifetime.STEP) -> Variable:
        """Make a variable with a new name, which ends in a number so that it is no keyword and no function's name."""
        name = name.strip("_0123456789") or "value"
        self._names[name] += 1
        return Variable(f"{name}_{self._names[name]}", lifetime)

    def call(self, name: str, function: Callable[..., object] | str, *args: object, **options: Any) -> Variable:
        """Write a call that runs at each step. The options are `kwargs`, `has_effects`, `part` and `lifetime`."""
        result = self.variable(name, options.get("lifetime", Lifetime.STEP))
        details = options.get("kwargs", {}), options.get("has_effects", False), options.get("part")
        self._lines.append(Line(result, function, args, *details))
        return result

    def share(self, name: str, function: Callable[..., object] | str, *args: object, **options: Any) -> Variable:
        """Write a call without effects, which runs only as often as its arguments change."""
        arguments = args, options.get("kwargs", {})
        lifetime = min(options.pop("at_most", Lifetime.LOOP), *[own.lifetime for own in variables_in(arguments)])
        if lifetime is Lifetime.STEP:
            return self.call(name, function, *args, **options)
        key = function, _text(arguments, repr)
        if key not in self._known:
            self._known[key] = self.call(name, function, *args, **options, lifetime=lifetime)
        return self._known[key]

    def lines_for(self, results: object) -> list[Line]:
        """Return the lines that the results need, or that have effects."""
        needed = {variable.name for variable in variables_in(results)}
        kept = []
        for line in reversed(self._lines):
            if line.has_effects or line.result.name in needed:
                kept.append(line)
                needed.update(variable.name for variable in line.reads)
        return kept[::-1]


def define(name: str, parameters: Iterable[Variable], lines: Sequence[Line], results: object) -> Any:
    """Compile the lines into a function, which drops each value after its last use.

    Its attribute `source` is its text. Two functions that have the same `key` do the same.
    """
    constants: dict[str, object] = {}

    def constant(value: object) -> str:
        stem = getattr(value, "__name__", type(value).__name__).strip("_")
        label = stem if stem.isidentifier() and stem not in ("and", "or", "not", "is") else "function"
        while constants.setdefault(label, value) is not value:
            label += "_"
        return label

    last_use = {variable.name: at for at, line in enumerate(lines) for variable in (line.result, *line.reads)}
    made = {line.result.name for line in lines} - {variable.name for variable in variables_in(results)}
    text = [f"def {name}({', '.join(variable.name for variable in parameters)}):"]
    for at, line in enumerate(lines):
        arguments = [_text(value, constant) for value in line.args]
        arguments += [f"{keyword}={_text(value, constant)}" for keyword, value in line.kwargs.items()]
        function = f"{arguments.pop(0)}.{line.function}" if isinstance(line.function, str) else constant(line.function)
        dropped = {
            own.name: None for own in (line.result, *line.reads) if own.name in made and last_use[own.name] == at
        }
        ending = f"; del {', '.join(dropped)}" if dropped else ""
        text.append(f"    {line.result.name} = {function}({', '.join(arguments)}){ending}")
    source = "\n".join([*text, f"    return {_text(results, constant)}"])
    exec(compile(source, f"<traced step: {name}>", "exec"), constants)
    defined: Any = constants.pop(name)  # or it would be in a cycle with its globals
    defined.source = source
    defined.key = source, *[_key_of(value) for label, value in constants.items() if label != "__builtins__"]
    return defined


def _key_of(constant: object) -> Hashable:
    """Return a key for a constant. As numbers, 0.0 and -0.0 would be equal, and a NaN unequal to itself."""
    if isinstance(constant, (float, complex, tuple)):
        return repr(constant)
    return constant if isinstance(constant, Hashable) else object(), getattr(constant, "__code__", None)


def _text(value: object, constant: Callable[[object], str]) -> str:
    if isinstance(value, Variable):
        return value.name
    if value is None or value is ... or type(value) in (bool, int, str):
        return "..." if value is ... else repr(value)
    if type(value) is tuple:
        return f"({', '.join(_text(part, constant) for part in value)}{',' * (len(value) == 1)})"
    if isinstance(value, list):
        return f"[{', '.join(_text(part, constant) for part in value)}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key!r}: {_text(part, constant)}' for key, part in value.items())}}}"
    if isinstance(value, slice):
        return f"slice{_text((value.start, value.stop, value.step), constant)}"
    return constant(value)
