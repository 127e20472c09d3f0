"""Trace a step with Dynamo. Tracing starts only in a plain state, takes the step whole, and needs a plain graph."""

import collections
import contextlib
import functools
import gc
import itertools
import logging
import random
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor, fx, nn

from ...ops.compat import constant_in_a_graph
from ...ops.modes import Reader, Readings
from . import compat
from .boundary import Args, Kwargs
from .findings import MISS
from .lists import AppendedLists, ListsByName
from .nodes import line_of, reads_of
from .program import Program
from .refusals import LongLoopError, RefusalError, check_code, users_line
from .trace import Frame, Trace
from .watching import QuickGuards

# Dynamo takes about a fifth of a second for each step of a loop, on a Zen 3. No other cap was measured.
MOST_STEPS = 64  # of a loop within one trace
_READS_IN_ONE_STEP = 4  # of a tensor that only one step has, at most; not measured
Runner = Callable[[Trace, Sequence[object]], object]
_tracing = threading.RLock()  # filters of warnings, and some of torch's settings, belong to the whole process


class _CallOnThisThread(threading.local):
    runner: Runner | None = None
    traces: "Traces"  # this and the rest serve while a call is traced
    set_aside: ListsByName
    refusal: RefusalError | None = None


_current = _CallOnThisThread()


class _TracedError(Exception):
    """This error stops a call once it is traced, before it has any effect. Its argument is the `Program`."""


def _entry(function: Callable[..., object], module: nn.Module, args: Args, kwargs: Kwargs) -> object:
    if not torch.compiler.is_dynamo_compiling():
        return MISS
    _limit_loops()
    torch.empty(0)  # or a step with no ops would not reach the backend
    return function(module, *args, **kwargs)


class Traces:
    """`Traces` holds the traces of one method of one class, for all its instances."""

    def __init__(self) -> None:
        self._start_again()

    def _start_again(self) -> None:
        # Its own code object, so that the user's `torch.compile` and its limits know nothing of it.
        names = {
            "__builtins__": __builtins__,
            "__name__": __name__,
            "torch": torch,
            "MISS": MISS,
            "_limit_loops": _limit_loops,
        }
        self._entry = FunctionType(_entry.__code__.replace(), names)
        self._methods: dict[tuple[type, str], Reader] = {}  # each looks up a method that was traced
        self._unpatched = Readings([])
        self._lists = AppendedLists()
        self._known: list[tuple[Trace, Callable[..., object]]] = []  # with their functions; the last to fit comes first

    def call(self, runner: Runner, quick: Mapping[Trace, QuickGuards], frame: Frame) -> object:
        """Return the method's result, with `runner` in place of the graph, or `MISS` if no trace fits the call."""
        if self._lists.names:
            with self._lists.set_aside(frame["module"]):
                return self._run(runner, quick, frame)
        return self._run(runner, quick, frame)

    def _run(self, runner: Runner, quick: Mapping[Trace, QuickGuards], frame: Frame) -> object:
        known = self._known
        for at, (trace, function) in enumerate(known):
            fits = quick[trace].fit if trace in quick else trace.fits
            if fits(frame) and trace.guards() in compat.cached_for(self._entry):
                if at:
                    self._known = [known[at], *known[:at], *known[at + 1 :]]
                _current.runner = runner
                try:
                    return function(**frame)
                finally:
                    _current.runner = None
        if not self._unpatched.holds():  # Dynamo would find its old trace again
            self._start_again()
        return MISS

    @property
    def last_change(self) -> str:
        return compat.last_failed_guard(self._entry.__code__)

    def add(
        self, function: Callable[..., object], module: nn.Module, args: Args, kwargs: Kwargs
    ) -> Program | RefusalError:
        """Trace this call, without running it."""
        while True:
            lists = self._lists.names
            outcome = self._trace(function, module, args, kwargs)
            if isinstance(outcome, Program):
                return outcome
            if self._lists.names == lists:
                gc.collect()  # a failed trace holds its batch in a cycle
                return outcome

    def _trace(
        self, function: Callable[..., object], module: nn.Module, args: Args, kwargs: Kwargs
    ) -> Program | RefusalError:
        with (
            _tracing,
            _quiet(),
            compat.tracing_settings(),
            self._lists.set_aside(module) as _current.set_aside,
        ):
            _current.traces, _current.refusal = self, None
            random_state = random.getstate()
            try:
                compat.compile_whole(self._entry, _backend)(function, module, args, kwargs)
            except _TracedError as traced:
                program: Program = traced.args[0]
                self._keep(program, {"function": function, "module": module, "args": args, "kwargs": kwargs})
                return program
            except Exception as error:
                message, frames = compat.failure_in(error)
                line = users_line([(frame.filename, frame.lineno) for frame in frames])
                return _current.refusal or RefusalError(f'it cannot be traced whole: Dynamo says "{message}"{line}')
            finally:
                _current.refusal, _current.set_aside = None, []
                random.setstate(random_state)
                compat.unmark([*module.parameters(), *module.buffers()])
        return RefusalError("Dynamo skips it")

    def _keep(self, program: Program, frame: Frame) -> None:
        """Take the trace that Dynamo has just made for this frame from its cache."""
        cached = compat.cached_for(self._entry)
        known = [(trace, function) for trace, function in self._known if cached.pop(trace.guards(), None)]
        for guards, bytecode in cached.items():
            if guards.check(frame):
                trace = Trace(program, self._entry, guards, bytecode, self._methods, self._lists)
                known.insert(0, (trace, trace.calling(functools.partial(_run_graph, trace))))
        self._known = known

    def note_what_was_traced(self, code: Sequence[CodeType], objects: Sequence[object]) -> None:
        names = {name for each in code for name in each.co_names} | {"forward"}
        for kind, name in itertools.product({Tensor, *map(type, objects)}, names):
            found = getattr(kind, name, None)
            if getattr(found, "__code__", None) in code or (kind is Tensor and callable(found)):
                self._methods[kind, name] = functools.partial(getattr, kind, name, None)
        self._unpatched = Readings(list(self._methods.values()))
        if self._lists.learn(code, objects, _current.set_aside):
            raise RefusalError("its lists must be set aside")


@functools.lru_cache(maxsize=256)  # bounds the methods whose traces are shared; not measured
def traces_of(kind: type, name: str) -> Traces:
    return Traces()


def _backend(module: fx.GraphModule, inputs: list[object]) -> Callable[..., object]:
    try:
        code, objects = compat.traced_code(), compat.traced_objects()
        check_code(code, objects)
        program = Program(module.graph, inputs)
        _current.traces.note_what_was_traced(code, objects)
    except RefusalError as refusal:
        _current.refusal = type(refusal)(*refusal.args)  # without the traceback, which holds the batch
        raise

    def stop(*_: object) -> None:
        raise _TracedError(program)

    return stop


def _run_graph(trace: Trace, *inputs: object) -> object:
    assert _current.runner is not None
    return _current.runner(trace, inputs)


@constant_in_a_graph
def _limit_loops() -> None:
    """Stop a trace at a loop of over `MOST_STEPS` steps, which Dynamo would unroll. Dynamo runs this as it starts."""
    graph: Any = compat.graph_being_traced()
    create_node = graph.create_node
    reads: collections.Counter[object] = collections.Counter()
    # One line may read a tensor twice in each step, so several counts must agree. How many was not measured.
    counts: collections.deque[int] = collections.deque(maxlen=16)

    def create_and_count(*args: object, **kwargs: object) -> object:
        last = next(iter(reversed(graph.nodes)), None)
        if last is not None and last not in reads:
            found = reads_of(last)
            reads.update([last, *found])
            counts.extend(reads[read] for read in found if reads[read] > _READS_IN_ONE_STEP)
            if min(counts, default=0) > MOST_STEPS:
                _current.refusal = LongLoopError(f"it holds a loop of more than {MOST_STEPS} steps{line_of(last)}")
                raise RuntimeError("the loop is too long")
        return create_node(*args, **kwargs)

    graph.create_node = create_and_count


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silence torch's logs and warnings during a trace. The user gets one warning of ours, or their code's error."""
    thread = threading.get_ident()

    def is_shown(record: logging.LogRecord) -> bool:
        return record.thread != thread or not record.name.startswith("torch")

    loggers = [logging.getLogger(name) for name in list(logging.root.manager.loggerDict) if name.startswith("torch")]
    handlers = {handler for logger in (logging.root, *loggers) for handler in logger.handlers}
    with warnings.catch_warnings(action="ignore"), contextlib.ExitStack() as stack:
        for handler in handlers:
            handler.addFilter(is_shown)
            stack.callback(handler.removeFilter, is_shown)
        yield
