"""Dynamo as a tracer. It enters only in a plain state, traces a step whole, and accepts only a plain graph."""

import collections
import contextlib
import dis
import functools
import gc
import itertools
import logging
import random
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor, fx, nn

from ...ops.compat import constant_in_a_graph
from . import compat
from .findings import MISS
from .program import Program, RefusalError, is_the_users, line_of, repeated_reads, users_line
from .spellings import SPELLINGS

MOST_STEPS = 64  # of a loop within one trace. Each takes Dynamo about a fifth of a second, on a Zen 3.
Runner = Callable[[Program, Sequence[Any]], Any]
_tracing = threading.RLock()  # filters of warnings, and some of torch's settings, belong to the whole process


class LongLoopError(RefusalError):
    pass


class _CallOnThisThread(threading.local):
    runner: Any = None
    traces: Any = None  # while they are being added to
    set_aside: Any = None  # the user's lists, each with its name
    refusal: RefusalError | None = None


_current = _CallOnThisThread()


class _TracedError(Exception):
    """Stops the call that was traced before it has any effect."""


def _entry(function: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        return MISS
    _limit_loops()
    torch.empty(0)  # or a step with no ops would not reach the backend
    return function(module, *args, **kwargs)


class Traces:
    """The traces of one method of one class, for all its instances."""

    def __init__(self) -> None:
        self._start_again()
        self._lock = threading.RLock()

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
        self._methods: tuple[tuple[Any, ...], ...] = (), (), ()  # that were traced: classes, names and functions
        self._appended: set[str] = set()  # names of lists that the traced code only appends to
        self._read: set[str] = set()

    def call(self, runner: Runner, function: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """The method's result, with `runner` in place of the graph; or `MISS`."""
        kinds, names, methods = self._methods
        if tuple(map(getattr, kinds, names, itertools.repeat(None))) != methods:  # Dynamo would not notice
            self._start_again()
        _current.runner = runner
        try:
            if not self._appended:
                return compat.run_traced(self._entry, function, module, args, kwargs)
            with self._empty_lists(module):
                return compat.run_traced(self._entry, function, module, args, kwargs)
        finally:
            _current.runner = None

    @property
    def last_change(self) -> str:
        return compat.last_failed_guard(self._entry.__code__)

    def add(self, function: Any, module: nn.Module, args: Any, kwargs: Any) -> Program:
        """Trace this call, without running it. Raises `RefusalError`."""
        while True:
            appended = set(self._appended)
            outcome = self._trace(function, module, args, kwargs)
            if isinstance(outcome, Program):
                return outcome
            if self._appended == appended:
                gc.collect()  # a failed trace holds its batch in a cycle
                raise type(outcome)(*outcome.args)  # a new one, or it would be in a cycle with this frame

    def _trace(self, function: Any, module: nn.Module, args: Any, kwargs: Any) -> Program | RefusalError:
        programs: list[Program] = []
        with (
            _tracing,
            _quiet(),
            _without_onednn(module),
            compat.tracing_settings(),
            self._empty_lists(module) as _current.set_aside,
        ):
            _current.runner, _current.traces, _current.refusal = functools.partial(_stop, programs), self, None
            random_state = random.getstate()
            try:
                compat.compile_whole(self._entry, _backend)(function, module, args, kwargs)
            except _TracedError:
                return programs[0]
            except Exception as error:
                message, frames = compat.failure_in(error)
                line = users_line((frame.filename, frame.lineno) for frame in frames)
                return _current.refusal or RefusalError(f'it cannot be traced whole: Dynamo says "{message}"{line}')
            finally:
                _current.runner = _current.traces = _current.refusal = _current.set_aside = None
                random.setstate(random_state)
                compat.unmark([*module.parameters(), *module.buffers()])
        return RefusalError("Dynamo skips it")

    def note_what_was_traced(self, code: Sequence[CodeType], objects: Sequence[object]) -> None:
        names = {name for each in code for name in each.co_names} | {"forward"}
        methods = set(zip(*self._methods, strict=True))
        for kind, name in itertools.product({Tensor, *map(type, objects)}, names):
            found = getattr(kind, name, None)
            if getattr(found, "__code__", None) in code or (kind is Tensor and callable(found) and found in SPELLINGS):
                methods.add((kind, name, found))
        self._methods = tuple(zip(*methods, strict=True)) or ((), (), ())
        appended, read = _uses_of_attributes(filter(lambda each: is_the_users(each.co_filename), code))
        holders = [each for each in objects if isinstance(each, nn.Module)]
        lists = {name for each in holders for name in appended if type(vars(each).get(name)) is list}
        touched = set(map(id, objects))
        self._read |= read | {name for name, own in _current.set_aside if id(own) in touched}  # under another name
        appended = (self._appended | lists) - self._read
        if appended != self._appended:
            self._appended = appended
            raise RefusalError("its lists must be set aside")

    @contextlib.contextmanager
    def _empty_lists(self, module: nn.Module) -> Iterator[list[tuple[str, list[object]]]]:
        """A trace holds for one length of a list. So the step appends to an empty one, which then joins the user's."""
        with self._lock:
            places = itertools.product(map(vars, module.modules()), self._appended)
            lists = [(held, name, held[name]) for held, name in places if type(held.get(name)) is list]
            for held, name, _ in lists:
                held[name] = []
            try:
                yield [(name, own) for _, name, own in lists]
            finally:
                for held, name, own in lists:
                    own.extend(held[name])
                    held[name] = own


@functools.lru_cache(maxsize=256)
def traces_of(kind: type, name: str) -> Traces:
    return Traces()


def _stop(programs: list[Program], program: Program, _: object) -> None:
    programs.append(program)
    raise _TracedError


def _backend(module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    try:
        code, objects = compat.traced_code(), compat.traced_objects()
        _check_code(code, objects)
        _check_graph(module.graph, inputs)
        _current.traces.note_what_was_traced(code, objects)
        program = Program(module.graph, inputs)
    except RefusalError as refusal:
        _current.refusal = type(refusal)(*refusal.args)  # without the traceback, which holds the batch
        raise
    return lambda *arguments: _current.runner(program, arguments)


def _check_code(code: Sequence[CodeType], objects: Sequence[object]) -> None:
    """Refuse Python whose meaning a trace would change."""
    if any(isinstance(each, random.Random) for each in objects):
        raise RefusalError("it draws from a random.Random, or samples or shuffles with Python's random")
    if nn.TransformerEncoder.forward.__code__ in code and not torch.is_grad_enabled():
        raise RefusalError("it calls an nn.TransformerEncoder, which gives other values at padding when traced")
    for each in filter(lambda own: is_the_users(own.co_filename), code):
        for one, following in itertools.pairwise(dis.get_instructions(each)):
            line = f" ({each.co_filename}:{one.positions and one.positions.lineno})"
            if one.opname == "CHECK_EXC_MATCH" or (one.opname, following.opname) == ("PUSH_EXC_INFO", "POP_TOP"):
                raise RefusalError(f"it has an except clause, which a trace would skip{line}")
            if one.opname.startswith("LOAD") and one.argval in ("is_compiling", "is_dynamo_compiling", "register_hook"):
                raise RefusalError(f"it calls {one.argval}, which a trace would change{line}")


def _check_graph(graph: fx.Graph, inputs: list[Any]) -> None:
    for node in graph.nodes:
        if node.op in ("get_attr", "call_module") or compat.is_a_higher_order_operator(node.target):
            user = next(iter(node.users), node)
            raise RefusalError(f"it holds a checkpoint, a hook or an autograd.Function{line_of(user)}")
        if compat.draws_from_numpy(node.target):
            raise RefusalError(f"it draws from NumPy's random numbers{line_of(node)}")
    tensors = [each for each in inputs if isinstance(each, Tensor)]
    if not tensors:
        raise RefusalError("it reads no tensors")
    if any(
        type(each) not in (Tensor, nn.Parameter) or each.layout != torch.strided or each.is_nested for each in tensors
    ):
        raise RefusalError("it reads a tensor that is sparse, nested or of a subclass")


def _uses_of_attributes(code: Iterator[CodeType]) -> tuple[set[str], set[str]]:
    """(the names of attributes that are appended to, those that are used in any other way)"""
    appended, read = set(), set()
    for each in code:
        for one, following in itertools.pairwise(dis.get_instructions(each)):
            if (
                one.opname == "LOAD_ATTR"
                and following.opname.startswith("LOAD")
                and following.argval in ("append", "extend")
            ):
                appended.add(one.argval)
            elif one.opname.endswith(("_ATTR", "_CONST")) and isinstance(one.argval, str):
                read.add(one.argval)
    return appended, read


@constant_in_a_graph
def _limit_loops() -> None:
    """Dynamo runs this as it starts to trace. It would unroll a loop of any length."""
    graph: Any = compat.graph_being_traced()
    create_node = graph.create_node
    reads: collections.Counter[object] = collections.Counter()
    counts: collections.deque[int] = collections.deque(maxlen=16)  # one line may read a tensor twice in each step

    def create_and_count(*args: Any, **kwargs: Any) -> Any:
        last = next(iter(reversed(graph.nodes)), None)
        if last is not None and last not in reads:
            found = repeated_reads(last)
            reads.update([last, *found])
            counts.extend(reads[read] for read in found if reads[read] > 1)
            if min(counts, default=0) > MOST_STEPS:
                _current.refusal = LongLoopError(f"it holds a loop of more than {MOST_STEPS} steps{line_of(last)}")
                raise RuntimeError("the loop is too long")
        return create_node(*args, **kwargs)

    graph.create_node = create_and_count


@contextlib.contextmanager
def _without_onednn(module: nn.Module) -> Iterator[None]:
    """On torch 2.11 a traced `nn.LSTM` would give a state with an axis too many."""
    onednn: Any = torch.backends.mkldnn
    was_enabled = onednn.enabled
    onednn.enabled = was_enabled and not any(isinstance(part, nn.LSTM) for part in module.modules())
    try:
        yield
    finally:
        onednn.enabled = was_enabled


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Torch logs and warns as it traces. The user gets one warning of ours, or their own code's error."""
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
