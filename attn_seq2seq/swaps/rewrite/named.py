"""Decide when a *named step*, a method that the user named to `accelerate`, is traced and when its own code runs.

Dynamo is imported only for the first trace.
"""

import collections
import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import nn

from ...ops import compat, loops
from ...ops.modes import is_capturing
from ...replay import Replayer, can_replay
from .. import install, pays
from ..base import Swap, class_method
from . import boundary, surroundings
from .boundary import Args, Kwargs
from .findings import MISS, NO_GPU, Findings
from .refusals import LongLoopError, RefusalError, state_obstacle

if TYPE_CHECKING:
    from .plans import Plan
    from .running import StepRunner
    from .trace import Trace
    from .tracer import Traces

FIRST_CALL = "it was the first call, which may set things up"
_MOST_TRACES = 10  # in each mode. The benchmark's styles need at most six, over batches whose sizes all change.
_CALLS_PER_EXTRA_TRACE = 5000  # so that a rate may change at each epoch; not measured
_MOST_LONE_TRACES = 3  # in each mode, of calls that differ from the one before, as a loop's first does; not measured
_DESCRIPTION = "traced: its attention is fused, and its key projection done once per loop, where they are found"


@dataclasses.dataclass
class _Attempts:
    """`_Attempts` counts a step's traces in one mode, such as training, and keeps the reason if tracing was refused."""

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
        """Swap the method `name`. A library's step is traced only for replay, since its attention has its own swap."""
        super().__init__(backend)
        self.name = name
        self.description = f"{_DESCRIPTION}; on a GPU, replayed from CUDA graphs" if cuda_graph else _DESCRIPTION
        self.findings = Findings()
        self.replayer: Replayer | None = None
        self.on_traced_call: Callable[[Plan, str | None], None] | None = None  # also hears why it was not replayed
        self._has_layers = has_layers
        self._cuda_graph = cuda_graph
        self._is_a_librarys = is_a_librarys
        self._attempts: dict[tuple[bool, bool], _Attempts] = collections.defaultdict(_Attempts)
        self._was_called = False
        self._traced_calls = 0
        self._traces: Traces | None = None
        self._runner: StepRunner | None = None

    def __reduce__(self) -> tuple[object, ...]:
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

    def run(self, module: nn.Module, /, *args: object, **kwargs: object) -> object:
        return self.run_packed(module, args, kwargs)

    def run_packed(self, module: nn.Module, args: Args, kwargs: Kwargs) -> object:
        runner = self._runner
        reference = None if runner is None else runner.history.shortcut
        shortcut = None if reference is None else reference()
        if runner is not None and shortcut is not None:
            method = getattr(type(module), self.name)
            if shortcut.trace.lists.names:
                with shortcut.trace.lists.set_aside(module):
                    result = shortcut.call(method, module, args, kwargs)
            else:
                result = shortcut.call(method, module, args, kwargs)
            if result is not MISS:
                self._traced_calls += 1
                if shortcut.is_unused:
                    runner.note_first_use(shortcut)
                if self.on_traced_call is not None:
                    self.on_traced_call(shortcut.route.plan, shortcut.route.why_not_replayed)
                return result
            del shortcut  # so that two loops' work is never alive at once
        reason = state_obstacle()
        if reason is not None:
            return self._run_own_code(reason, module, args, kwargs)
        attempts = self._attempts[module.training, torch.is_grad_enabled()]
        is_lone = not attempts.has_just_missed
        result = self._run_traced(attempts, module, args, kwargs)
        if result is not MISS:
            return result
        reason = attempts.refusal or self._tracing_obstacle(module, attempts, is_lone, (*args, *kwargs.values()))
        if reason is None:
            return self._trace_and_run(attempts, is_lone, module, args, kwargs)
        result = self._run_own_code(reason, module, args, kwargs)
        self.findings.note_own_code()
        return result

    def _run_traced(self, attempts: _Attempts, module: nn.Module, args: Args, kwargs: Kwargs) -> object:
        """Return the call's result from a trace that fits it, or `MISS` if none does."""
        result = MISS
        if self._traces is not None and self._runner is not None:
            frame = {"function": getattr(type(module), self.name), "module": module, "args": args, "kwargs": kwargs}
            result = self._traces.call(self._run_graph, self._runner.history.quick_guards, frame)
        attempts.has_just_missed = result is MISS
        return result

    def _run_graph(self, trace: "Trace", inputs: Sequence[object]) -> object:
        assert self._runner is not None
        self._traced_calls += 1
        route, results = self._runner.run(trace, inputs)
        self.findings.note(route.plan, needs_attention=not self._cuda_graph)
        if self.on_traced_call is not None:
            self.on_traced_call(route.plan, route.why_not_replayed)
        return results

    def _run_own_code(self, reason: str, module: nn.Module, args: Args, kwargs: Kwargs) -> object:
        if self.listener is not None:
            self.listener(reason)
        return boundary.call_bounded(class_method(module, self.name), args, kwargs)

    def _tracing_obstacle(
        self, module: nn.Module, attempts: _Attempts, is_lone: bool, arguments: Sequence[object]
    ) -> str | None:
        """Say why this call is not to be traced, though a later one may be, or return None."""
        if self._is_a_librarys and not can_replay(next(module.parameters())):
            return NO_GPU
        if not self._was_called:
            self._was_called = True
            return FIRST_CALL
        if is_lone and attempts.lone_traces >= _MOST_LONE_TRACES:
            return "it differed from the calls around it, and such calls kept needing new traces"
        largest = surroundings.largest_tensor(module, arguments)
        would_replay = self._cuda_graph and largest is not None and can_replay(largest)
        if largest is not None and not (would_replay or pays.may_trace(self.backend, largest)):
            return pays.TOO_SMALL
        like = next(module.parameters(), None) if largest is None else largest
        if like is not None and is_capturing(like.device):
            return "no trace fitted it during a capture; run the loop twice beforehand"
        if any(map(compat.is_managed_by_fsdp, module.modules())):  # it frees a layer's weights after each call
            return "FSDP manages it"
        return "Dynamo is disabled" if compat.dynamo_is_disabled() else None

    def _trace_and_run(
        self, attempts: _Attempts, is_lone: bool, module: nn.Module, args: Args, kwargs: Kwargs
    ) -> object:
        refusal = None
        if self._traces is None:
            refusal = self._start(module)
            result = self._run_traced(attempts, module, args, kwargs)  # another instance may have traced it
            if result is not MISS:
                return result
        refusal = refusal or self._add_trace(attempts, is_lone, module, args, kwargs)
        if refusal is None:
            result = self._run_traced(attempts, module, args, kwargs)
            if result is not MISS:
                return result
            refusal = RefusalError("its own trace does not fit it")
        result = self._run_own_code(str(refusal), module, args, kwargs)  # if this raises, the call was at fault
        if is_lone and not isinstance(refusal, LongLoopError):
            attempts.lone_traces = _MOST_LONE_TRACES
        else:
            attempts.refusal = str(refusal)
            self._fall_back_to_its_parts(module, refusal)
        return result

    def _start(self, module: nn.Module) -> RefusalError | None:
        name = self.findings.name = f"{type(module).__name__}.{self.name}"
        try:
            from .running import StepRunner
            from .tracer import traces_of
        except (AttributeError, ImportError) as error:
            return RefusalError(f"it cannot be traced on torch {torch.__version__}: {error}")
        self.replayer = Replayer(name) if self._cuda_graph else None
        self._runner = StepRunner(name, self.backend, self._has_layers, self.replayer)
        self._traces = traces_of(type(module), self.name)  # type: ignore[arg-type]
        return None

    def _add_trace(
        self, attempts: _Attempts, is_lone: bool, module: nn.Module, args: Args, kwargs: Kwargs
    ) -> RefusalError | None:
        assert self._traces is not None
        function = inspect.getattr_static(type(module), self.name)
        if not inspect.isfunction(function):
            return RefusalError(f"it is a {type(function).__name__}, and not a plain method")
        if attempts.traces >= _MOST_TRACES + self._traced_calls // _CALLS_PER_EXTRA_TRACE:
            return RefusalError(
                f"it has needed {attempts.traces} traces, the last because of {self._traces.last_change}"
            )
        program = self._traces.add(function, module, args, kwargs)
        if isinstance(program, RefusalError):
            return program
        attempts.traces += 1
        attempts.lone_traces += is_lone
        before, attempts.steps = attempts.steps, program.steps
        if before != program.steps and min(before, program.steps) > 1:
            return LongLoopError(f"it holds a loop whose length changes{program.loop_line}")
        return None

    def _fall_back_to_its_parts(self, module: nn.Module, refusal: RefusalError) -> None:
        """Make a step of each module and method that the refused one calls."""
        parts = list(surroundings.parts_called_by(module, self.name))
        for part, name in parts:
            if install.swap_of(part, name) is None:
                step = InferredStep(self.backend, name, self._has_layers, self._cuda_graph)
                step.findings = self.findings.for_a_part()
                install.install(part, step)
        may_be_harmless = isinstance(refusal, LongLoopError) and bool(parts) and not self._cuda_graph
        self.findings.note_refusal(str(refusal), may_be_harmless)


class InferredStep(NamedStep):
    """An `InferredStep` is a part of a named step that could not be traced whole. Copies of the model find it anew."""

    is_copied = False
    _last_addresses: frozenset[int] = frozenset()

    def _tracing_obstacle(
        self, module: nn.Module, attempts: _Attempts, is_lone: bool, arguments: Sequence[object]
    ) -> str | None:
        if self._traces is None:  # an encoder or a prenet would cost a trace, and gain nothing
            tensors = surroundings.floating_tensors(arguments) + surroundings.tensors_on(module)
            before = self._last_addresses
            self._last_addresses = frozenset(tensor.data_ptr() for tensor in tensors if tensor.dim() > 1)
            if before.isdisjoint(self._last_addresses):
                self._was_called = True
                return "no two calls in a row brought it the same tensor"
        return super()._tracing_obstacle(module, attempts, is_lone, arguments)
