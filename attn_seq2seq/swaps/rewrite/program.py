"""Analyse what each node of a traced graph may share, edit and expose, for every copy of a module and any sizes."""

import collections
import functools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx, nn
from torch.fx import Node
from torch.fx.node import Argument

from ...ops.compat import tensors_in
from . import compat, nodes
from .nodes import fake_of, function_of, line_of
from .refusals import RefusalError

_WHOLE_LOOP = 8  # steps. Fewer may be the hops or the heads of one step; not measured.
_NUMBERS = (int, float, torch.SymInt, torch.SymBool, torch.SymFloat, torch.Size)


class TensorFacts(NamedTuple):
    """`TensorFacts` describes a tensor. In a `Program` a size may be an expression, which `Matches` makes a number."""

    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    dtype: torch.dtype
    device: torch.device


class Program:
    def __init__(self, traced: fx.Graph, inputs: Sequence[object]) -> None:
        """Copy and analyse the graph. Raise `RefusalError` if it holds or reads anything that a plan cannot keep."""
        _check_plain(traced, inputs)
        self.settings = compat.global_settings()
        self.graph = fx.Graph()
        self.graph.output(self.graph.graph_copy(traced, {}))
        self.inputs: list[Node] = list(self.graph.find_nodes(op="placeholder"))
        self.parameters = {node for node, own in zip(self.inputs, inputs, strict=True) if isinstance(own, nn.Parameter)}
        self.facts: dict[Node, TensorFacts] = {}  # of each tensor whose shape follows from the inputs'
        self.storage: dict[Node, Hashable] = {}  # equal for tensors that share their memory
        self.pure: set[Node] = set()
        self.host_numbers: set[Node] = set()  # tensors of Dynamo's that a plan turns back into numbers
        self.unversioned: set[Hashable] = set()  # storage that it may edit without raising a version
        self._edits: dict[Hashable, list[Node]] = collections.defaultdict(list)
        self._fold_sizes()
        self._follow_storage()
        self.nodes: list[Node] = list(self.graph.nodes)
        self.position = {node: at for at, node in enumerate(self.nodes)}
        self._find_what_is_exposed()
        self._sort_the_inputs()
        self._find_the_loop()
        for node in self.nodes:  # fake tensors would keep the tracer's state alive
            node.meta = {"stack_trace": node.meta.get("stack_trace")}

    def is_edited(self, node: Node, after: int = -1, before: float = math.inf) -> bool:
        """True if the tensor's memory is written between these positions."""
        return any(after < self.position[edit] < before for edit in self._edits.get(self.storage.get(node), ()))

    def is_an_input(self, node: Node) -> bool:
        """True if the tensor is one of the graph's inputs, or shares its memory with one."""
        return self.storage[node] in map(self.storage.get, self.inputs)

    def _fold_sizes(self) -> None:
        """Turn arithmetic on sizes into expressions in the arguments, for which a plan puts numbers."""
        values = {node: fake_of(node) for node in self.graph.nodes}
        sizes = [size for fake in tensors_in(list(values.values())) for size in (*fake.shape, *fake.stride())]
        reshapes = [node for node in values if function_of(node) in nodes.RESHAPES]
        sizes += [values[given] for node in reshapes for given in node.all_input_nodes]
        in_shapes = _symbols_in(map(compat.expression_of, sizes))
        given = {at: compat.expression_of(values[node]) for at, node in enumerate(self.inputs)}
        self.sizes = {at: size for at, size in given.items() if isinstance(size, sympy.Symbol) and size in in_shapes}
        self._symbols = set(self.sizes.values())
        for node, value in reversed(values.items()):
            if isinstance(value, _NUMBERS):
                parts = tuple(map(compat.expression_of, value if isinstance(value, torch.Size) else [value]))
                if _symbols_in(parts) <= self._symbols:
                    self._replace(node, parts if isinstance(value, torch.Size) else parts[0])

    def _replace(self, node: Node, value: Argument) -> None:
        for user in list(node.users):
            user.args, user.kwargs = fx.map_arg((user.args, user.kwargs), lambda own: value if own is node else own)
        if node.op != "placeholder":
            self.graph.erase_node(node)

    def _follow_storage(self) -> None:
        self._renamed: dict[int, Hashable] = {}  # by a fake tensor's storage, once an edit has been made out of place
        self._holders: collections.Counter[Hashable] = collections.Counter()  # the tensors of each storage
        modes = nodes.ModeChanges()
        for node in list(self.graph.nodes)[:-1]:
            if nodes.is_a_host_number(node):
                self.host_numbers.add(node)
            elif node.op == "placeholder":
                self._note_tensor(node, may_be_pure=False)
            elif node.target is compat.assert_on_the_device:
                node.target = nodes.check
            elif node.target is compat.log_usage:
                self.graph.erase_node(node)
            elif nodes.gives_its_input(node):
                self._replace(node, node.args[0])
            elif not modes.follow(node):
                self._note_call(node, modes.are_undone)
        self.has_modes = modes.has_any  # whether it enters `no_grad` or autocast
        # An edit of a shape has reached the fake tensors of earlier nodes too.
        reshaped = {storage for storage, edits in self._edits.items() if any(map(nodes.edits_a_shape, edits))}
        self.facts = {node: facts for node, facts in self.facts.items() if self.storage[node] not in reshaped}
        self.pure &= self.facts.keys()

    def _note_call(self, node: Node, has_the_callers_modes: bool) -> None:
        edited = nodes.edited_by(node)
        if fake_of(node) is None and not edited:
            raise RefusalError(f"it calls {nodes.name_of(node)}, whose effects a trace may not keep{line_of(node)}")
        is_of_a_new_tensor = len(edited) == 1 and edited[0] in self.pure and self._holders[self.storage[edited[0]]] == 1
        if is_of_a_new_tensor and has_the_callers_modes and nodes.make_out_of_place(node, edited[0]):
            self._renamed[compat.storage_of(fake_of(node))] = node
            edited = []
        if node.target in nodes.KEEP_STATISTICS or node.target is compat.data_of:
            self.unversioned.update(self.storage[each] for each in edited or node.all_input_nodes[:1])
        for each in edited:
            self._edits[self.storage[each]].append(node)
        if edited and fake_of(node) is fake_of(edited[0]):
            node.replace_all_uses_with(edited[0])
        else:
            self._note_tensor(node, may_be_pure=has_the_callers_modes and not edited)

    def _note_tensor(self, node: Node, may_be_pure: bool) -> None:
        fake = fake_of(node)
        if not isinstance(fake, Tensor):
            return
        storage = self.storage[node] = self._renamed.get(compat.storage_of(fake), compat.storage_of(fake))
        self._holders[storage] += 1
        shape, strides = (tuple(map(compat.expression_of, sizes)) for sizes in (fake.shape, fake.stride()))
        if _symbols_in((*shape, *strides)) <= self._symbols:
            self.facts[node] = TensorFacts(shape, strides, fake.dtype, fake.device)
            if may_be_pure:
                nodes.respell(node, shape)
                self.pure.update([node] if function_of(node) in nodes.PURE else [])

    def _find_what_is_exposed(self) -> None:
        """Find the tensors that the caller may edit, hook or ask the gradient of. These are computed as written."""
        self.exposed = set(self.nodes[-1].all_input_nodes)
        self.returned = {self.storage.get(node) for node in self.exposed}  # their storage
        for node in reversed(self.nodes):
            if node in self.exposed:
                self.exposed.update(filter(self._may_be_a_results_base, node.all_input_nodes))

    @functools.cached_property
    def results_read_inside(self) -> list[int]:
        """List the indices of the results from which the step itself computes something new."""
        storage = self.storage.get
        read = {
            storage(own) for node in self.nodes[:-1] for own in node.all_input_nodes if storage(own) != storage(node)
        }
        results: Any = self.nodes[-1].args[0]
        return [
            at
            for at, node in enumerate(results)
            if node in self.storage and storage(node) in read and not self.is_an_input(node)
        ]

    def _may_be_a_results_base(self, node: Node) -> bool:
        if node not in self.storage:  # a list of tensors, such as `chunk` gives
            return True
        return self.storage[node] in self.returned and not self.is_an_input(node)

    def _sort_the_inputs(self) -> None:
        """Sort the graph's inputs by role. Each attribute that ends in `_at` holds indices into them."""
        self.names = [str(node.target) for node in self.inputs]  # which say where each came from
        tensors = {at: node for at, node in enumerate(self.inputs) if node in self.storage}
        self.edited_at = [at for at, node in tensors.items() if self.is_edited(node)]
        unedited = [at for at, node in tensors.items() if at not in self.edited_at and node in self.facts]
        self.parameters_at = tuple([at for at in unedited if tensors[at] in self.parameters])
        self.unedited_at = [at for at in unedited if at not in self.parameters_at]
        self.unedited = [(at, self.names[at]) for at in self.unedited_at]
        self.numbers_at = [at for at, node in enumerate(self.inputs) if at not in tensors and node.users]  # not sizes
        self.host_numbers_at = [at for at, node in enumerate(self.inputs) if node in self.host_numbers]
        self.like_at = next(iter(self.parameters_at or tensors))  # of a tensor that gives the device

    def _find_the_loop(self) -> None:
        reads = collections.Counter(read for node in self.nodes for read in nodes.reads_of(node))
        self.reread = {tensor for (tensor, _, _), count in reads.items() if count > 1}
        self.steps = max(reads.values(), default=1)  # of the longest loop that it holds
        self.holds_its_loop = self.steps >= _WHOLE_LOOP
        in_the_loop = (node for node in self.nodes if self.steps in map(reads.get, nodes.reads_of(node)))
        self.loop_line = next(map(line_of, in_the_loop), "")


def _check_plain(graph: fx.Graph, inputs: Sequence[object]) -> None:
    for node in graph.nodes:
        if node.op in ("get_attr", "call_module") or compat.is_a_higher_order_operator(node.target):
            line = line_of(next(iter(node.users), node))
            raise RefusalError(f"it holds a checkpoint, a hook or an autograd.Function{line}")
        if compat.draws_from_numpy(node.target):
            raise RefusalError(f"it draws from NumPy's random numbers{line_of(node)}")
    tensors = [each for each in inputs if isinstance(each, Tensor)]
    if not tensors:
        raise RefusalError("it reads no tensors")
    for tensor in tensors:
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided or tensor.is_nested:
            raise RefusalError("it reads a tensor that is sparse, nested or of a subclass")


def _symbols_in(sizes: Iterable[object]) -> set[sympy.Symbol]:
    return {symbol for size in sizes if isinstance(size, sympy.Basic) for symbol in size.free_symbols}
