"""Match attention's patterns in a program at one set of sizes, and find which of its tensors are steady."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import sympy
from torch import fx
from torch.fx import Node
from torch.fx.node import Argument

from attn_seq2seq_kernels.interface import MAX_FEATURES

from . import layouts
from .code import Lifetime
from .forms import Contraction, Form, Leaf, Operand, Projection, Result, Term
from .layouts import NoMatchError, require
from .nodes import function_of, line_of, name_of
from .patterns import Half, halves_of
from .program import Program, TensorFacts
from .spellings import LAYERS, SPELLINGS, Spelling

_NUMPYS_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}


class Matches:
    def __init__(self, program: Program, inputs: Sequence[object]) -> None:
        """Bind the program's symbolic sizes to those in `inputs`."""
        self.program = program
        self._sizes = {symbol: sympy.Integer(inputs[at]) for at, symbol in program.sizes.items()}
        self._numbers: dict[sympy.Basic, object] = {}
        self.lifetimes: dict[Node, Lifetime] = {}  # of the tensors that several steps can share
        self.roots: set[Node] = set()  # those of them that are not made from others
        self.from_parameters = set(program.parameters)
        self.forms: dict[Node, Form] = {}  # of the nodes that a kernel could do without
        self.layers: dict[Node, Form] = {}
        self.halves: dict[Node, list[Half]] = {}
        self.near_miss: str | None = None  # why the first thing that looked like a score was none

    def read(self, steady: dict[Node, Lifetime]) -> None:
        """Match each node and find its lifetime. `steady` has the lifetimes of the inputs that steps can share."""
        program = self.program
        self.lifetimes |= steady
        self.roots.update(steady)
        for node in program.nodes:
            self._follow_lifetime(node)
            if node in program.pure and function_of(node) in SPELLINGS:
                self._match(node)
            elif node.op != "output":
                self._note_a_hidden_layer(node.all_input_nodes, f"goes into {name_of(node)}{line_of(node)}")

    def with_numbers(self, arguments: Argument) -> Any:
        return fx.node.map_aggregate(arguments, self._number)

    def facts(self, node: Node) -> TensorFacts:
        """Return a tensor's facts without its strides, so that a plan depends only on those that it asks for."""
        shape, _, dtype, device = self.program.facts[node]
        return TensorFacts(tuple(map(self._number, shape)), (), dtype, device)

    def strides(self, node: Node) -> tuple[int, ...]:
        return tuple(map(self._number, self.program.facts[node].strides))

    def sizes_read(self) -> set[int]:
        """Return the indices of the inputs that are sizes, and have been asked for so far."""
        symbols = {symbol for size in self._numbers for symbol in size.free_symbols}
        return {at for at, symbol in self.program.sizes.items() if symbol in symbols}

    def lifetime(self, nodes: Sequence[Node], reader: Node) -> Lifetime:
        """Return for how long work on these tensors could be shared, if it is done where the reader stands."""
        if any(self.program.is_edited(node, after=self.program.position[reader]) for node in nodes):
            return Lifetime.STEP
        return min((self.lifetimes.get(node, Lifetime.STEP) for node in nodes), default=Lifetime.STEP)

    def is_steady(self, source: Leaf | Projection, reader: Node) -> bool:
        return self.lifetime([leaf.node for leaf in source.leaves], reader) > Lifetime.STEP

    def _number(self, size: Any) -> Any:
        if not isinstance(size, sympy.Basic):
            return size
        if size not in self._numbers:
            value = size.xreplace(self._sizes)
            kind: type = int if value.is_Integer else float if value.is_number else bool
            self._numbers[size] = kind(value)
        return self._numbers[size]

    def _follow_lifetime(self, node: Node) -> None:
        program = self.program
        given = node.all_input_nodes
        if node in program.pure and node not in program.exposed and given:
            if self.from_parameters.issuperset(given):
                self.from_parameters.add(node)
            if not program.is_edited(node, after=program.position[node]):
                self.lifetimes[node] = self.lifetime(given, node)
        is_stored_keys = node in program.exposed and node in program.pure and self.lifetime(given, node)
        if (is_stored_keys or node in program.reread) and node in program.facts and not self.lifetimes.get(node):
            self.lifetimes[node] = Lifetime.CALL
            self.roots.add(node)

    def _match(self, node: Node) -> None:
        found = self._read(node, through_forms=True)
        if found is None:
            self._note_a_hidden_layer(node.all_input_nodes, f"goes into {name_of(node)}{line_of(node)}")
            found = self._read(node, through_forms=False)  # a pattern may start here
        if isinstance(found, list):
            self.halves[node] = found
            if node not in self.roots:  # even if its query is steady, a kernel makes it at each step
                self.lifetimes.pop(node, None)
        elif found is not None:
            if SPELLINGS[function_of(node)] in LAYERS:
                self.layers[node] = found
            if self._may_be_skipped(node, found):
                self.forms[node] = found

    def _may_be_skipped(self, node: Node, form: Form) -> bool:
        """True if the node's users may look through it to its form. Otherwise they see it as a leaf."""
        program = self.program
        is_hidden = form.activation is not None
        if node in program.exposed or program.is_edited(node, after=program.position[node]):
            self._note(is_hidden, f"is returned, stored or edited{line_of(node)}")
            return False
        if node in self.roots:
            return False
        readers = list(node.users)
        if len(readers) > 1 and not form.is_one_term:
            self._note(is_hidden, f"goes into both {name_of(readers[0])} and {name_of(readers[1])}{line_of(node)}")
            return False
        if node in self.layers:  # only the keys' layer, and that of location features, are of use to a kernel
            sources = [term.source for term in form.terms if isinstance(term.source, Projection)]
            is_narrow = len(readers) == len(sources) == 1 and sources[0].inputs <= MAX_FEATURES
            return is_narrow or any(self.is_steady(source, node) for source in sources)
        if node in self.from_parameters:  # a layer needs its weight as a leaf
            return form.is_one_term and layouts.repeats(form.terms[0].layout)
        if form.is_one_term or form.is_concatenation or not self.lifetimes.get(node):
            return True
        return any(layouts.repeats(term.layout) for term in form.terms)  # if not, it is part of the keys

    def _note_a_hidden_layer(self, nodes: Sequence[Node], fate: str) -> None:
        self._note(any(node in self.forms and self.forms[node].activation for node in nodes), fate)

    def _note(self, is_hidden: bool, fate: str) -> None:
        if is_hidden and self.near_miss is None:
            self.near_miss = f"its hidden layer {fate}"

    def _read(self, node: Node, through_forms: bool) -> Form | list[Half] | None:
        spelling = SPELLINGS[function_of(node)]
        try:
            shape, _, dtype, _ = self.facts(node)
            require(dtype.is_floating_point and all(shape))
            operand = functools.partial(self._operand, node, through_forms)
            args, kwargs = fx.map_arg(self.with_numbers((node.args, node.kwargs)), operand)
            kwargs = {_NUMPYS_KEYWORDS.get(name, name): value for name, value in kwargs.items()}
            require(args and _takes(spelling, len(args), tuple(kwargs)))
            found = spelling(Result(shape, dtype), *args, **kwargs)
            return halves_of(found) if isinstance(found, Contraction) else found
        except NoMatchError as error:
            if error.args and self.near_miss is None:
                self.near_miss = f"{error}{line_of(node)}"
            return None

    def _operand(self, reader: Node, through_forms: bool, node: Node) -> Operand:
        require(node in self.program.facts)
        shape, _, dtype, device = self.facts(node)
        require(dtype.is_floating_point and all(shape) and device == self.program.facts[reader].device)
        form = self.forms.get(node) if through_forms else None
        span = self.program.position[node], self.program.position[reader]
        if form is not None and not any(self.program.is_edited(leaf.node, *span) for leaf in form.leaves):
            return Operand(form, shape, is_leaf=False)
        leaf = Leaf(node, shape, node in self.from_parameters)
        return Operand(Form((Term(leaf, layouts.dense(shape)),)), shape, is_leaf=True)


@functools.cache
def _takes(spelling: Spelling, count: int, keywords: tuple[str, ...]) -> bool:
    try:
        inspect.signature(spelling).bind(None, *[None] * count, **dict.fromkeys(keywords))
    except TypeError:  # a rarer form of the call, such as one with a dtype
        return False
    return True
