"""A named step: when it is traced, when its own code runs, and what the user is told.

Dynamo is imported only once a call is to be traced.
"""

import collections
import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ...ops import compat, gate, loops
from ...ops.modes import is_capturing
from ...replay import Replayer, can_replay
from .. import install, pays
from ..base import Swap, class_method
from . import boundary
from .findings import MISS, Findings

if TYPE_CHECKING:
    from .plans import Plan
    from .program import Program

_MOST_TRACES = 10  # in each mode. The public styles need up to five, over batches whose sizes all change.
_CALLS_PER_EXTRA_TRACE = 5000  # so that a rate may change at each epoch
_MOST_LONE_TRACES = 3  # of calls that differ from those around them, as a loop's first does
FIRST_CALL = "it was the first call, which may set things up"
_LOOP_ADVICE = "; move the loop's body into a method, and name that"


@dataclasses.dataclass
class _Attempts:
    """What tracing has come to in one mode, such as training."""

    traces: int = 0
    lone_traces: int = 0
    has_just_missed: bool = False
    steps: int = 1  # of the loop that its last trace held
    refusal: str | None = None


class NamedStep(Swap):
    def __init__(
        self,
        backend: str = "auto",
        name: str = "forward",
        has_layers: bool = True,
        cuda_graph: bool = False,
        is_a_librarys: bool = False,
    ) -> None:
        """A library's step is traced only to be replayed, since its attention has a swap of its own."""
        super().__init__(backend)
        self.name = name
        self.description = (
            "traced: its attention is fused, and its key projection done once per loop, where they are found"
        )
        self.description += "; replayed from CUDA graphs" * cuda_graph
        self.findings = Findings()
        self.replayer: Replayer | None = None
        self.on_traced_call: Callable[[Plan, str | None], None] | None = None  # also hears why it was not replayed
        self._has_layers, self._cuda_graph, self._is_a_librarys = has_layers, cuda_graph, is_a_librarys
        self._attempts: dict[tuple[bool, bool], _Attempts] = collections.defaultdict(_Attempts)
        self._was_called = False
        self._traced_calls = 0
        self._traces: Any = None
        self._runner: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return NamedStep, (self.backend, self.name, self._has_layers, self._cuda_graph, self._is_a_librarys)

    def with_graphs(self) -> "NamedStep":
        return NamedStep(self.backend, self.name, self._has_layers, True, self._is_a_librarys)

    def adds_to(self, module: nn.Module) -> bool:
        """False if the module's method is named already, and this would add nothing."""
        before = install.swap_of(module, self.name)
        if type(before) is not NamedStep:
            return True
        return self._cuda_graph > before._cuda_graph or self._is_a_librarys < before._is_a_librarys

    def end_loops(self, module: nn.Module) -> None:
        loops.end_loops_of(self._runner)

    def close(self, module: nn.Module) -> None:
        super().close(module)
        if self.replayer is not None:
            self.replayer.close()

    def run(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        reason = state_obstacle()
        if reason is not None:
            return self._run_own_code(reason, module, args, kwargs)
        attempts = self._attempts[module.training, torch.is_grad_enabled()]
        if self._traces is not None:
            result = self._call(module, args, kwargs)
            if result is not MISS:
                attempts.has_just_missed = False
                return result
        is_lone = not attempts.has_just_missed
        attempts.has_just_missed = True
        reason = attempts.refusal or self._tracing_obstacle(module, attempts, is_lone, (*args, *kwargs.values()))
        if reason is not None:
            result = self._run_own_code(reason, module, args, kwargs)
            self.findings.note_own_code()
            return result
        return self._trace_and_run(attempts, is_lone, module, args, kwargs)

    def _call(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        return self._traces.call(self._run_graph, getattr(type(module), self.name), module, args, kwargs)

    def _run_graph(self, program: "Program", inputs: Sequence[Any]) -> Any:
        self._traced_calls += 1
        return self._runner.run(program, inputs, self._report)

    def _report(self, plan: "Plan", replay_obstacle: str | None) -> None:
        self.findings.note(plan, needs_attention=not self._cuda_graph)
        if self.on_traced_call is not None:
            self.on_traced_call(plan, replay_obstacle)

    def _run_own_code(self, reason: str, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if self.listener is not None:
            self.listener(reason)
        return boundary.call_bounded(class_method(module, self.name), args, kwargs)

    def _tracing_obstacle(self, module: nn.Module, attempts: _Attempts, is_lone: bool, given: Any) -> str | None:
        """Why this call is not to be traced, though a later one may be."""
        self.findings.name = self.findings.name or f"{type(module).__name__}.{self.name}"
        if self._is_a_librarys and not can_replay(next(module.parameters())):
            return "it is not on an NVIDIA GPU, or lies within another capture"
        if not self._was_called:
            self._was_called = True
            return FIRST_CALL
        if is_lone and attempts.lone_traces >= _MOST_LONE_TRACES:
            return "it differed from the calls around it, and such calls kept needing new traces"
        largest = _largest_tensor(module, given)
        if largest is not None and not (
            pays.may_trace(self.backend, largest) or (self._cuda_graph and can_replay(largest))
        ):
            return pays.TOO_SMALL
        if any(is_capturing(own.device) for own in (largest, next(module.parameters(), None)) if own is not None):
            return "no trace fitted it during a capture; run the loop twice beforehand"
        if any(map(compat.is_managed_by_fsdp, module.modules())):  # it frees a layer's weights after each call
            return "FSDP manages it"
        return "Dynamo is disabled" if _tracer().compat.is_switched_off() else None

    def _trace_and_run(self, attempts: _Attempts, is_lone: bool, module: nn.Module, args: Any, kwargs: Any) -> Any:
        tracer = _tracer()
        try:
            if self._traces is None:
                self._start(module)
                result = self._call(module, args, kwargs)  # another instance may have traced it
                if result is not MISS:
                    attempts.has_just_missed = False
                    return result
            self._add_trace(attempts, is_lone, module, args, kwargs)
        except tracer.RefusalError as error:
            reason, is_a_loop = str(error), isinstance(error, tracer.LongLoopError)
        else:
            result = self._call(module, args, kwargs)
            if result is not MISS:
                attempts.has_just_missed = False
                return result
            reason, is_a_loop = "its own trace does not fit it", False
        result = self._run_own_code(reason, module, args, kwargs)  # if this raises, the call was at fault
        if is_lone and not is_a_loop:
            attempts.lone_traces = _MOST_LONE_TRACES
        else:
            attempts.refusal = reason
            has_parts = self._name_what_it_calls(module)
            self.findings.note_refusal(
                reason + _LOOP_ADVICE * is_a_loop, may_be_harmless=is_a_loop and has_parts and not self._cuda_graph
            )
        return result

    def _start(self, module: nn.Module) -> None:
        from .running import StepRunner

        name = f"{type(module).__name__}.{self.name}"
        self.replayer = Replayer(name) if self._cuda_graph else None
        self._runner = StepRunner(name, self.backend, self._has_layers, self.replayer)
        self._traces = _tracer().traces_of(type(module), self.name)

    def _add_trace(self, attempts: _Attempts, is_lone: bool, module: nn.Module, args: Any, kwargs: Any) -> None:
        tracer = _tracer()
        function = inspect.getattr_static(type(module), self.name)
        if not inspect.isfunction(function):
            raise tracer.RefusalError(f"it is a {type(function).__name__}, and not a plain method")
        if attempts.traces >= _MOST_TRACES + self._traced_calls // _CALLS_PER_EXTRA_TRACE:
            raise tracer.RefusalError(
                f"it has needed {attempts.traces} traces, the last because of {self._traces.last_change}"
            )
        program = self._traces.add(function, module, args, kwargs)
        attempts.traces += 1
        attempts.lone_traces += is_lone
        before, attempts.steps = attempts.steps, program.steps
        if 1 < before != program.steps > 1:
            raise tracer.LongLoopError(f"it holds a loop whose length changes{program.loop_line}")

    def _name_what_it_calls(self, module: nn.Module) -> bool:
        """Name the modules and methods that this one's code mentions. True if there are any."""
        parts = list(_parts_called_by(module, self.name))
        for part, name in parts:
            if not isinstance(install.swap_of(part, name), Swap):
                step = InferredStep(self.backend, name, self._has_layers, self._cuda_graph)
                step.findings = self.findings.for_a_part()
                install.install(part, step)
        return bool(parts)


class InferredStep(NamedStep):
    """A part of a named step that could not be traced whole. A copy of the model finds its parts again."""

    is_copied = False
    _last_seen: frozenset[int] = frozenset()

    def _tracing_obstacle(self, module: nn.Module, attempts: _Attempts, is_lone: bool, given: Any) -> str | None:
        """An encoder or a prenet would cost a trace, and gain nothing."""
        if self._traces is None:
            tensors = [*_tensors_among(given), *_tensors_among(_attributes(module))]
            before, self._last_seen = self._last_seen, frozenset(own.data_ptr() for own in tensors if own.dim() > 1)
            if before.isdisjoint(self._last_seen):
                self._was_called = True
                return "no two calls in a row brought it the same tensor"
        return super()._tracing_obstacle(module, attempts, is_lone, given)


def state_obstacle() -> str | None:
    """Why no step may be traced, or run from a trace, in this thread's present state."""
    if compat.any_mode_is_on() and (gate.is_traced() or gate.ops_are_counted()):
        return "it runs under a tracer, a transform, or a function or dispatch mode"
    if compat.has_saved_tensor_hooks():
        return "it is checkpointed, or runs under other hooks on saved tensors"
    if compat.has_global_hooks():
        return "a global hook must see the modules that it calls"
    if compat.has_a_compiler_stance():
        return "torch.compiler.set_stance is in force"
    return None if sys.gettrace() is None else "a debugger or a coverage tool must see its lines"


def _tracer() -> Any:
    from . import tracer

    return tracer


def _parts_called_by(module: nn.Module, method: str) -> Iterator[tuple[nn.Module, str]]:
    code = getattr(inspect.unwrap(getattr(type(module), method)), "__code__", None)
    names = (
        set()
        if code is None
        else {*code.co_names, *[name for own in code.co_consts for name in getattr(own, "co_names", ())]}
    )
    for name in sorted(names - {method}):
        function = inspect.getattr_static(type(module), name, None)
        if inspect.isfunction(function) and not _is_torchs(function) and install.obstacle(module, name) is None:
            yield module, name
    waiting = [part for name, part in module.named_children() if name in names or isinstance(module, nn.Sequential)]
    for part in waiting:
        if isinstance(part, torch.jit.ScriptModule):
            continue
        if _is_torchs(type(part).forward):
            waiting += part.children()
        elif install.obstacle(part) is None:
            yield part, "forward"


def _is_torchs(function: object) -> bool:
    return getattr(function, "__module__", "").startswith("torch.")


def _largest_tensor(module: nn.Module, arguments: Iterable[Any]) -> Tensor | None:
    """None if it has no floating tensors, as a whole model that takes tokens."""
    tensors = _tensors_among(arguments)
    if not any(tensor.dim() > 2 for tensor in tensors):  # the keys may be kept on the module
        tensors += _tensors_among(value for part in module.modules() for value in _attributes(part))
    return max(tensors, key=Tensor.numel, default=None)


def _attributes(module: nn.Module) -> list[Any]:
    return [value for value in vars(module).values() if type(value) is Tensor]


def _tensors_among(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if (
            type(value) is Tensor
            and value.is_floating_point()
            and value.layout == torch.strided
            and not value.is_nested
        ):
            found.append(value)
        elif isinstance(value, (tuple, list, dict)) and len(value) < 64:  # not a history, or a vocabulary
            found += _tensors_among(value.values() if isinstance(value, dict) else value)
    return found
