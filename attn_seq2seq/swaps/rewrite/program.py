"""A traced graph, with what each node may share, edit and expose. It serves every copy of a module, at any sizes."""

import collections
import contextlib
import functools
import operator
import re
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx, nn
from torch.fx import Node
from torch.nn import functional

from ...ops.compat import tensors_in
from . import compat
from .spellings import SPELLINGS, functions_named

_CASTS = functions_named("to", "type_as", "float", "double", "half", "bfloat16", "bool", "long", "contiguous")
# These give the same result whenever they are called, and do nothing else. Only these are skipped or done once.
_PURE = {*SPELLINGS, *_CASTS, compat.weight_norm, torch.empty, *functions_named("clone", "detach", "masked_fill")}
_PURE |= {*functions_named("sub", "div", "truediv", "neg", "pow", "sqrt", "exp", "sigmoid", "norm", "mean", "softmax")}
_PURE |= {*functions_named("invert", "eq", "ne", "lt", "le", "gt", "ge", "layer_norm", "normalize")}
_MAY_GIVE_THEIR_INPUT = {*_CASTS, *functions_named("flatten", "type", "cpu", "cuda")}
_RESHAPES = functions_named("view", "reshape", "unflatten", "expand", "repeat")
_OUT_OF_PLACE: dict[object, Callable[..., Tensor]] = {
    function: getattr(torch, name)
    for name in ("add", "mul", "tanh", "relu")
    for function in functions_named(f"{name}_", f"i{name}", f"__i{name}__")
}
_KEEP_STATISTICS = functions_named("batch_norm", "instance_norm")
_EDIT_A_SHAPE = re.compile(r"(unsqueeze|squeeze|t|transpose|swap\w+|resize\w*|set|as_strided|detach|requires_grad)_")
_WHOLE_LOOP = 8  # steps. Fewer may be the hops or the heads of one step; not measured.
_FRAME = re.compile(r'File "(.+)", line (\d+)')


class RefusalError(Exception):
    """A step cannot be traced. The message says why, as a clause that starts with "it"."""


class TensorFacts(NamedTuple):
    """In a `Program` each size may be an expression. A `Shaped` gives numbers."""

    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    dtype: torch.dtype
    device: torch.device


def function_of(node: Node) -> object:
    return getattr(Tensor, str(node.target), None) if node.op == "call_method" else node.target


def name_of(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def line_of(node: Node) -> str:
    """The user's file and line, as " (file:line)", or nothing."""
    return users_line(_FRAME.findall(node.meta.get("stack_trace") or ""))


def users_line(frames: Iterable[tuple[str, object]]) -> str:
    return next((f" ({file}:{line})" for file, line in reversed(list(frames)) if is_the_users(file)), "")


def is_the_users(file: str) -> bool:
    return not file.startswith((*torch.__path__, __file__.rpartition("rewrite")[0]))


def repeated_reads(node: Node) -> list[Hashable]:
    """Two nodes that have one of these in common are one line of a loop, reading the same tensor again."""
    tensors = [given for given in node.all_input_nodes if isinstance(given.meta.get("example_value"), Tensor)]
    return [(given, node.target, node.meta.get("stack_trace")) for given in tensors]


class Program:
    def __init__(self, traced: fx.Graph, inputs: list[Any]) -> None:
        self.graph = fx.Graph()
        self.graph.output(self.graph.graph_copy(traced, {}))
        self.inputs = list(self.graph.find_nodes(op="placeholder"))
        self.facts: dict[Node, TensorFacts] = {}
        self.storage: dict[Node, Hashable] = {}  # equal for tensors that share their memory
        self.pure: set[Node] = set()
        self.unversioned: set[Hashable] = set()  # storage that it may edit without raising a version
        self.has_modes = False  # whether it enters `no_grad` or autocast
        self._edits: dict[Hashable, list[Node]] = collections.defaultdict(list)
        pairs = list(zip(self.inputs, inputs, strict=True))
        self.parameters = {node for node, value in pairs if isinstance(value, nn.Parameter)}
        self._fold_sizes()
        self._follow_storage()
        self.nodes = list(self.graph.nodes)
        self.position = {node: at for at, node in enumerate(self.nodes)}
        self._find_what_is_exposed()
        self._sort_the_inputs()
        reads = collections.Counter(read for node in self.nodes for read in repeated_reads(node))
        self.steps = max(reads.values(), default=1)  # of the longest loop that it holds
        self.holds_its_loop = self.steps >= _WHOLE_LOOP
        in_the_loop = (node for node in self.nodes if self.steps in map(reads.get, repeated_reads(node)))
        self.loop_line = next(map(line_of, in_the_loop), "")
        self.reread = {given for (given, *_), count in reads.items() if count > 1}  # type: ignore[has-type]
        for node in self.nodes:  # fake tensors would keep the tracer's state alive
            node.meta = {"stack_trace": node.meta.get("stack_trace")}

    def is_edited(self, node: Node, after: int = -1, before: float = float("inf")) -> bool:
        """Whether the tensor's memory is written between these positions."""
        return any(after < self.position[edit] < before for edit in self._edits.get(self.storage.get(node), ()))

    def is_an_input(self, node: Node) -> bool:
        """Whether the tensor is one of the graph's inputs, or shares its memory with one."""
        return self.storage[node] in map(self.storage.get, self.inputs)

    def _fold_sizes(self) -> None:
        """Arithmetic on sizes becomes expressions in the arguments, which a plan turns into numbers."""
        values = {node: node.meta.get("example_value") for node in self.graph.nodes}
        sizes = [size for fake in tensors_in(list(values.values())) for size in (*fake.shape, *fake.stride())]
        reshapes = [node for node in values if function_of(node) in _RESHAPES]
        sizes += [values[given] for node in reshapes for given in node.all_input_nodes]
        in_shapes = _symbols_in(map(compat.expression_of, sizes))
        given = {at: compat.expression_of(values[node]) for at, node in enumerate(self.inputs)}
        self.sizes = {at: size for at, size in given.items() if isinstance(size, sympy.Symbol) and size in in_shapes}
        self.symbols = set(self.sizes.values())
        for node, value in reversed(values.items()):
            if not isinstance(value, (int, float, torch.SymInt, torch.SymBool, torch.SymFloat, torch.Size)):
                continue
            parts = tuple(map(compat.expression_of, value if isinstance(value, torch.Size) else [value]))
            if _symbols_in(parts) <= self.symbols:
                self._replace(node, parts if isinstance(value, torch.Size) else parts[0])

    def _replace(self, node: Node, value: object) -> None:
        for user in list(node.users):
            user.args, user.kwargs = fx.map_arg((user.args, user.kwargs), lambda own: value if own is node else own)  # type: ignore[arg-type,return-value]
        if node.op != "placeholder":
            self.graph.erase_node(node)

    def _follow_storage(self) -> None:
        renamed: dict[int, Hashable] = {}  # by a fake tensor's storage, once an edit has been made out of place
        holders: collections.Counter[Hashable] = collections.Counter()
        reshaped = set()
        modes = _Modes()
        for node in list(self.graph.nodes)[:-1]:
            value = node.meta.get("example_value")
            if node.op != "placeholder" and (modes.follow(node) or self._drop_if_idle(node, value)):
                continue
            edited = [] if node.op == "placeholder" else _edited_by(node, value)
            target = edited[0] if len(edited) == 1 else None
            if target in self.pure and holders[self.storage[target]] == 1 and modes.are_the_callers:
                if _make_out_of_place(node, target):
                    renamed[compat.storage_of(value)] = node
                    edited = []
            if node.target in _KEEP_STATISTICS or node.target is compat.data_of:
                self.unversioned.update(self.storage[each] for each in edited or node.all_input_nodes[:1])
            for each in edited:
                self._edits[self.storage[each]].append(node)
            if _EDIT_A_SHAPE.fullmatch(name_of(node)):  # earlier nodes' fake tensors have been edited too
                reshaped.add(self.storage[edited[0]])
            if edited and value is edited[0].meta["example_value"]:
                node.replace_all_uses_with(edited[0])
            elif isinstance(value, Tensor):
                self.storage[node] = renamed.get(compat.storage_of(value), compat.storage_of(value))
                holders[self.storage[node]] += 1
                self._note_tensor(node, value, not edited and modes.are_the_callers)
        self.has_modes = modes.were_changed
        self.facts = {node: facts for node, facts in self.facts.items() if self.storage[node] not in reshaped}
        self.pure &= self.facts.keys()

    def _note_tensor(self, node: Node, fake: Tensor, may_be_pure: bool) -> None:
        shape, strides = (tuple(map(compat.expression_of, sizes)) for sizes in (fake.shape, fake.stride()))
        if _symbols_in((*shape, *strides)) <= self.symbols:
            self.facts[node] = TensorFacts(shape, strides, fake.dtype, fake.device)
        if node.op == "placeholder" or node not in self.facts:
            return
        _respell(node, shape)
        if may_be_pure and function_of(node) in _PURE:
            self.pure.add(node)

    def _drop_if_idle(self, node: Node, value: object) -> bool:
        """Drop a call that only gives its input back. Refuse one whose effect is unknown."""
        if node.target is compat.assert_on_the_device:
            node.target = check
        elif node.target is compat.log_usage:
            self.graph.erase_node(node)
            return True
        elif value is None and not _edited_by(node, value):
            raise RefusalError(f"it calls {name_of(node)}, whose effects a trace may not keep{line_of(node)}")
        first = node.args[0] if node.args else None
        if not isinstance(first, Node):
            return False
        is_idle = _drops_nothing(node) or (
            function_of(node) in _MAY_GIVE_THEIR_INPUT and value is first.meta.get("example_value")
        )
        if is_idle:
            self._replace(node, first)
        return is_idle

    def _find_what_is_exposed(self) -> None:
        """The caller may edit an exposed tensor, hook it or ask for its gradient. So it is computed as written."""
        self.exposed = set(self.nodes[-1].all_input_nodes)
        self.returned = {self.storage.get(node) for node in self.exposed}
        for node in reversed(self.nodes):  # the base of a view can be reached from it
            if node in self.exposed:
                self.exposed.update(own for own in node.all_input_nodes if self._is_a_new_base(own))

    def _is_a_new_base(self, node: Node) -> bool:
        """A list of tensors, such as `chunk` gives, may hold views."""
        if node not in self.storage:
            return True
        return self.storage[node] in self.returned and not self.is_an_input(node)

    def _sort_the_inputs(self) -> None:
        """Each of these lists has places among the graph's inputs."""
        self.names = [str(node.target) for node in self.inputs]  # which say where they came from
        tensors = {at: node for at, node in enumerate(self.inputs) if node in self.storage}
        self.edited_inputs = [at for at, node in tensors.items() if self.is_edited(node)]
        unedited = [at for at in tensors if at not in self.edited_inputs and tensors[at] in self.facts]
        self.parameters_at = tuple([at for at in unedited if tensors[at] in self.parameters])
        self.unedited = [(at, self.names[at]) for at in unedited if at not in self.parameters_at]
        self.numbers_at = [at for at, node in enumerate(self.inputs) if at not in tensors and node.users]
        self.like_at = next(iter(self.parameters_at or tensors))  # of one that gives the device


def check(condition: Tensor, message: str) -> None:
    """The user's `assert`. On a GPU it stays on the device, where it needs no sync."""
    if not condition.is_cpu:
        compat.assert_on_the_device(condition, message)
    elif not condition:
        raise AssertionError(*[message] * (message != "assertion error"))


class _Modes:
    """Follows the step's own `no_grad` and autocast, and has an `ExitStack` undo them if the step raises."""

    def __init__(self) -> None:
        self._grad = self._callers_grad = torch.is_grad_enabled()
        self._autocasts = 0
        self.were_changed = False

    @property
    def are_the_callers(self) -> bool:
        return self._grad == self._callers_grad and not self._autocasts

    def follow(self, node: Node) -> bool:
        """Whether the node changes a mode."""
        if node.target is compat.set_grad_enabled:
            self._grad = bool(node.args[0])
            node.target = _set_grad_enabled
        elif node.target is compat.enter_autocast:
            self._autocasts += 1
            node.target = _enter_autocast
        elif node.target is compat.exit_autocast:
            self._autocasts -= 1
            node.target = contextlib.ExitStack.close
            return True
        else:
            return False
        node.args = (MODES, *node.args)
        self.were_changed = True
        return True


MODES: Any = contextlib.ExitStack  # among a node's arguments, it stands for the stack of one call


def _set_grad_enabled(modes: contextlib.ExitStack, is_enabled: bool) -> None:
    modes.enter_context(torch.set_grad_enabled(is_enabled))


def _enter_autocast(modes: contextlib.ExitStack, *settings: Any) -> contextlib.ExitStack:
    own = modes.enter_context(contextlib.ExitStack())
    own.callback(compat.exit_autocast, compat.enter_autocast(*settings))
    return own


def _symbols_in(sizes: Iterable[object]) -> set[sympy.Symbol]:
    return {symbol for size in sizes if isinstance(size, sympy.Basic) for symbol in size.free_symbols}


def _argument(node: Node, at: int, name: str, default: object = None) -> Any:
    return node.args[at] if at < len(node.args) else node.kwargs.get(name, default)


def _drops_nothing(node: Node) -> bool:
    if "dropout" not in name_of(node) or not _is_torchs(node):
        return False
    return _argument(node, 1, "p") == 0 or not _argument(node, 2, "training", node.kwargs.get("train", True))


def _is_torchs(node: Node) -> bool:
    """Whether the call follows torch's rules for naming what edits."""
    module = getattr(node.target, "__module__", None) or ""
    is_known = module.partition(".")[0] in ("torch", "_operator", "builtins", "math")
    return node.op == "call_method" or (is_known and not module.startswith(compat.PYTHON_WRAPPERS))


def _edited_by(node: Node, value: object) -> list[Node]:
    tensors = [given for given in node.all_input_nodes if isinstance(given.meta.get("example_value"), Tensor)]
    name = name_of(node)
    if compat.is_an_operator(node.target):
        return tensors if compat.declares_an_edit(node.target) else []
    if node.target is check:
        return []
    if node.target in _KEEP_STATISTICS:
        statistics = [given for given in tensors[1:] if not isinstance(given.meta["example_value"], nn.Parameter)]
        return statistics if _argument(node, 5, "training", True) else []
    has_a_norm = name.startswith("embedding") and _argument(node, 3, "max_norm") is not None
    if not _is_torchs(node) or has_a_norm or "out" in node.kwargs:
        return sorted(tensors, key=lambda given: given.meta["example_value"] is not value)
    if name.strip("_") == "setitem" or (
        name.endswith("_") and name.strip("_") not in ("and", "or") and name[-2] != "_"
    ):
        return tensors if "foreach" in name else tensors[:1]
    return [given for given in tensors if given.meta["example_value"] is value]


def _make_out_of_place(node: Node, target: Node) -> bool:
    """For an edit of a new tensor that nothing else shares. The matcher can then read it."""
    function = torch.relu if node.target is functional.relu else _OUT_OF_PLACE.get(function_of(node))
    fakes = tensors_in([given.meta.get("example_value") for given in node.all_input_nodes])
    if function is None or node.args[0] is not target or len({fake.dtype for fake in fakes}) > 1:
        return False
    node.op, node.target = "call_function", function
    if function is torch.relu:
        node.args, node.kwargs = (target,), {}
    target.replace_all_uses_with(node, functools.partial(operator.lt, node))
    return True


def _respell(node: Node, shape: tuple[Any, ...]) -> None:
    """`x.T` becomes a call that the matcher knows, and `x.view_as(y)` one that does not read `y`."""
    name = node.args[1] if node.target is getattr else name_of(node)
    if name in ("T", "numpy_T", "mT"):
        axes = tuple(range(len(shape)))
        order = axes[:-2] + axes[:-3:-1] if name == "mT" else axes[::-1]
        node.op, node.target, node.args = "call_method", "permute", (node.args[0], order)
    elif node.op == "call_method" and name in ("view_as", "reshape_as", "expand_as"):
        node.target, node.args, node.kwargs = name_of(node).removesuffix("_as"), (node.args[0], shape), {}
