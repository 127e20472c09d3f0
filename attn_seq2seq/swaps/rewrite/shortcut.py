"""Run a loop's later replayed steps with fewer checks.

On a GPU such a step costs only its host time, and much of that would go to working out again what the step before it
found. A `Shortcut` instead compares all that this answer rested on. If anything differs, the call goes the usual way.
"""

from collections.abc import Callable, Sequence

from torch import nn

from ...ops.modes import Reader, Readings
from .boundary import Args, Kwargs
from .findings import MISS
from .refusals import state_readers
from .routes import OtherInputsError, StepRoute
from .trace import Trace
from .watching import GuardWatch


class Shortcut:
    def __init__(self, trace: Trace, watch: GuardWatch, route: StepRoute, loop_readers: Sequence[Reader]) -> None:
        """Record the present state, just after a call for which the watch held has taken this trace and this route."""
        self.trace = trace
        self.route = route
        self.is_unused = True
        self._holds = watch.holds
        self._readings = Readings([*state_readers(), *loop_readers])
        self._bytecode = trace.calling(route.repeat)

    @staticmethod
    def suits(trace: Trace, route: StepRoute) -> bool:
        """Return True for a replayed route whose calls may be stopped at the graph, and begun again."""
        is_replayed = route.is_settled and route.why_not_replayed is None
        return is_replayed and not (trace.draws_before_the_graph or trace.program.host_numbers_at)

    def call(self, method: Callable[..., object], module: nn.Module, args: Args, kwargs: Kwargs) -> object:
        """Return the method's result, or `MISS` if the call must go the usual way. It has then had no effect."""
        frame = {"function": method, "module": module, "args": args, "kwargs": kwargs}
        if not (self._readings.holds() and self._holds(frame) and self.trace.guards() is not None):
            return MISS
        try:
            return self._bytecode(method, module, args, kwargs)
        except OtherInputsError:
            return MISS
