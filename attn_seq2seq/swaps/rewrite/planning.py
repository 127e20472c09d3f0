"""Split a step, at one set of sizes, into what a loop does `once` and what `each` step does."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, overload

import torch
from torch import Tensor, fx
from torch.fx import Node
from torch.nn import functional

from attn_seq2seq_kernels.interface import MAX_WIDTH

from ...ops import compat
from .. import pays
from . import halves, hoisting, layer_calls
from .code import Lifetime, Variable, Writer
from .findings import CHANGING_KEYS, KEY_PROJECTION, SCORES, WEIGHTED_SUM
from .forms import Form, Leaf, Projection, Term
from .keeping import LoopWork
from .layouts import Layout, Shape, calls_to, shape_of
from .matching import Matches
from .nodes import MODE_STACK, function_of, line_of, name_of
from .patterns import Half


class PlanOptions(NamedTuple):
    backend: str
    has_layers: bool  # whether torch's layers are sped up too
    is_replayed: bool  # if so, `once` gives only tensors, and `each` makes the memories


class Planner:
    """Writes a line for every node, in order. A line that a kernel replaces is left with no reader."""

    def __init__(self, matches: Matches, options: PlanOptions) -> None:
        self.matches, self.program, self._options = matches, matches.program, options
        self.writer = Writer()
        self.loop = self.writer.variable("loop", Lifetime.LOOP)
        self.modes = self.writer.variable("modes")
        self.inputs = [self.writer.variable(_short_name(node)) for node in self.program.inputs]
        self.values = dict(zip(self.program.inputs, self.inputs, strict=True))
        self.watched: set[Node] = set()  # inputs that `once` copies or computes from
        self.reasons: dict[str, str] = {}  # why a part that was found runs as it was written
        self.has_hoisted = False

    def write(self) -> None:
        for node in self.program.nodes:
            if node.op == "call_function" and node in self.program.host_numbers:
                args, kwargs = self.arguments_of(node)
                self.values[node] = float(node.target(*args, **kwargs))  # type: ignore[assignment,operator]
            elif node.op not in ("placeholder", "output"):
                self.values[node] = self._fused(node) or self._hoisted(node) or self._as_written(node)

    def arguments_of(self, node: Node, variable_of: Callable[[Node], Variable] | None = None) -> Any:
        """Return the node's (args, kwargs), with numbers for its sizes and variables for its inputs."""

        def convert(value: object) -> Any:
            if isinstance(value, Node):
                return self.values[value] if variable_of is None else variable_of(value)
            return self.modes if value is MODE_STACK else value

        return fx.node.map_aggregate(self.matches.with_numbers((node.args, node.kwargs)), convert)

    def _as_written(self, node: Node) -> Variable:
        args, kwargs = self.arguments_of(node)
        has_effects = node not in self.program.pure
        ours = self._layer_call(node, args) if self._options.has_layers and not kwargs else None
        function, *args = (node.target, *args) if ours is None else (ours[0], self._options.backend, *ours[1:])
        return self.writer.call(node.name, function, *args, kwargs=kwargs, has_effects=has_effects)

    def _layer_call(self, node: Node, args: Sequence[Any]) -> tuple[Any, ...] | None:
        """Return our function for a layer that a loop calls at every step, and its arguments after the backend."""
        program = self.program
        weights = program.parameters.intersection(node.all_input_nodes)
        is_at_every_step = weights & program.reread if program.holds_its_loop else weights
        if not is_at_every_step or node.args[0] not in program.facts:
            return None
        if node.target is compat.linear:
            return layer_calls.linear, *args
        if node.target is functional.embedding and len(args) == 7 and args[3] is None and not any(args[5:]):
            return layer_calls.embedding, *args[:3]
        input = self.matches.facts(node.all_input_nodes[0])
        if node.target in (torch.gru_cell, torch.lstm_cell) and len(args) == 6 and all(input.shape):
            return layer_calls.cell, *args
        if node.target not in (torch.gru, torch.lstm) or not isinstance(args[3], bool):  # it may be packed
            return None
        flat_weights, has_biases, count, dropout, is_training, is_bidirectional, batch_first = args[2:]
        is_plain = not is_bidirectional and len(flat_weights) == count * (4 if has_biases else 2)
        has_cudnns_masks = count > 1 and dropout and is_training and input.device.type != "cpu"
        is_one_step = input.shape[batch_first] == 1 and all(input.shape)
        return (layer_calls.recurrent_layers, *args) if is_plain and is_one_step and not has_cudnns_masks else None

    # Steady tensors.

    @overload
    def _leaf(self, leaf: Leaf, reader: Node) -> Variable: ...
    @overload
    def _leaf(self, leaf: None, reader: Node) -> None: ...
    def _leaf(self, leaf: Leaf | None, reader: Node) -> Variable | None:
        if leaf is None:
            return None
        return self._shared(leaf.node) if self.matches.is_steady(leaf, reader) else self.values[leaf.node]

    def _shared(self, node: Node) -> Variable:
        lifetime = self.matches.lifetimes[node]
        if node in self.matches.roots:
            return Variable(self.values[node].name, lifetime)
        args, kwargs = self.arguments_of(node, self._shared)
        part = KEY_PROJECTION if node in self.matches.layers and node not in self.matches.from_parameters else None
        if lifetime is Lifetime.CALL or self.program.is_an_input(node):
            return self.writer.share(node.name, node.target, *args, kwargs=kwargs, part=part)
        self._watch(node)
        self.has_hoisted = True
        return self.writer.share(
            node.name, LoopWork.hoist, self.loop, function_of(node), *args, kwargs=kwargs, part=part
        )

    def _watch(self, *nodes: Node) -> None:
        for node in nodes:
            if node in self.matches.roots:
                self.watched.add(node)
            elif self.matches.lifetimes.get(node):
                self._watch(*node.all_input_nodes)

    def _arranged(self, variable: Variable, shape: Shape, layout: Layout) -> Variable:
        for method, argument in calls_to(shape, layout):
            variable = self.writer.share(variable.name, method, variable, argument)
        return variable

    def _term(self, term: Term, reader: Node) -> Variable:
        source, layout = term
        whole = self._leaf(source, reader) if isinstance(source, Leaf) else self._projected(source, reader)
        return self._arranged(whole, source.shape, layout)

    def _weight(self, layer: Projection, reader: Node) -> Variable:
        """Return the layer's weight as (outputs, inputs, ...)."""
        weight = self._leaf(layer.weight, reader)
        weight = self.writer.share("weight", "t", weight) if layer.is_transposed else weight
        if layer.columns is None:
            return weight
        return self.writer.share("columns", operator.getitem, weight, (slice(None), slice(*layer.columns)))

    def _projected(self, layer: Projection, reader: Node) -> Variable:
        input = self._term(Term(layer.input, layer.input_layout), reader)
        arguments = input, self._weight(layer, reader), self._leaf(layer.bias, reader), layer.convolution
        lifetime = self.matches.lifetime([leaf.node for leaf in layer.leaves], reader)
        if lifetime is Lifetime.STEP and self._options.has_layers and layer.convolution is None:
            return self.writer.call("projected", layer_calls.linear, self._options.backend, *arguments[:3])
        if lifetime is Lifetime.STEP:
            return self.writer.call("projected", hoisting.project, *arguments)
        if lifetime is Lifetime.CALL:
            return self.writer.share("keys", hoisting.project, *arguments, part=KEY_PROJECTION)
        self._watch(*[leaf.node for leaf in layer.leaves])
        self.has_hoisted = True
        return self.writer.share("keys", LoopWork.project, self.loop, *arguments, part=KEY_PROJECTION)

    def _lent(self, result: Variable) -> Variable:
        if self._options.is_replayed or not (self.has_hoisted and torch.is_grad_enabled()):
            return result
        lent = self.writer.call("lent", hoisting.lend, self.writer.share("loan", getattr, self.loop, "loan"), result)
        return self.writer.call(result.name, operator.getitem, lent, 0)

    def _sum(self, parts: Sequence[Variable]) -> Variable:
        total, *others = parts
        for part in others:
            total = self.writer.call("total", operator.add, total, part)
        return total

    def _hoisted(self, node: Node) -> Variable | None:
        """Write a layer whose result is needed, with its steady terms done once. Return None if there are none."""
        terms = self.matches.layers.get(node, Form(())).terms
        layers: list[Any] = [term.source for term in terms if self.matches.is_steady(term.source, node)]
        if not layers or node in self.matches.from_parameters or node in self.program.exposed:
            return None
        elements = sum(math.prod(layer.input.shape) for layer in layers)
        multiply_adds = sum(math.prod(layer.shape) * layer.inputs for layer in layers)
        if not pays.hoisting(self._options.backend, self._like(node), elements, multiply_adds):
            self.reasons[KEY_PROJECTION] = pays.TOO_SMALL
            return None
        strides, dtype = self.matches.strides(node), self.matches.facts(node).dtype
        total = self._sum([self._term(term, node) for term in terms])
        return self._lent(self.writer.call(node.name, halves.strided_result, total, strides, dtype))

    # Scores and weighted sums.

    def _like(self, node: Node) -> Tensor:
        facts = self.program.facts[node]
        return torch.empty(0, dtype=facts.dtype, device=facts.device)

    def _fused(self, node: Node) -> Variable | None:
        for half in self.matches.halves.get(node, ()):
            large, _ = self._stand_in(half.large)
            is_sum = half.activation is None and large.stride(-2) == 1  # the axis that lies dense is the width
            if is_sum:
                *leading, own, summed = half.large.layout
                half = half._replace(large=Term(half.large.source, (*leading, summed, own)))
            obstacle = self._obstacle(half, node)
            if obstacle is None:
                return self._write_half(half, node, is_sum)
            self.reasons.setdefault(WEIGHTED_SUM if is_sum else SCORES, obstacle)
        return None

    def _stand_in(self, term: Term) -> tuple[Tensor, bool]:
        """Return a meta tensor that is laid out as the term will be, and whether that is a view of its source."""
        source, layout = term
        if isinstance(source, Leaf):
            shape, _, dtype, _ = self.matches.facts(source.node)
            tensor = torch.empty_strided(shape, self.matches.strides(source.node), dtype=dtype, device="meta")
        else:
            tensor = torch.empty(source.shape, dtype=source.dtype, device="meta")
        storage = tensor.untyped_storage()
        for method, argument in calls_to(source.shape, layout):
            tensor = getattr(tensor, method)(argument)
        return tensor, tensor.untyped_storage() is storage

    def _obstacle(self, half: Half, node: Node) -> str | None:
        like, backend = self._like(node), self._options.backend
        shape = shape_of(half.large.layout)
        if not self.matches.is_steady(half.large.source, node):
            return CHANGING_KEYS + line_of(node)
        if not pays.has_kernels(backend, like) or (like.is_cuda and shape[-1] > MAX_WIDTH):
            return f"there are no kernels for {like.dtype} of width {shape[-1]} on {like.device}"
        is_worth_it = pays.half(backend, like, math.prod(shape), half.activation is not None, half.is_matmul)
        return None if is_worth_it else pays.TOO_SMALL

    def _write_half(self, half: Half, node: Node, is_sum: bool) -> Variable:
        dtype = half.dtype
        if half.activation is not None:
            dtype = torch.promote_types(*[self._stand_in(term)[0].dtype for term in (half.large, half.small[0])])
        memory = self._memory(half, node, dtype)
        small = self._query(half, node)
        if is_sum:
            result = self.writer.call("context", halves.weighted_sum, memory, small, dtype, part=WEIGHTED_SUM)
        else:
            features = self._features(half, node)
            result = self.writer.call("scores", halves.scores, memory, small, features, dtype, part=SCORES)
        has_derived_terms = any(self._is_derived(term, node) for term in (half.large, *half.small))
        if half.activation is not None or has_derived_terms:
            result = self._lent(result)
        shape, strides = self.matches.facts(node).shape, self.matches.strides(node)
        ours = *shape_of(half.small[0].layout)[:-1], shape_of(half.large.layout)[-1 if is_sum else -2]
        is_in_order = all(method == "reshape" for method, _ in calls_to(ours, half.result))
        if is_in_order and torch.empty_strided(shape, strides, device="meta").is_contiguous():
            return self.writer.call(node.name, halves.dense_result, result, shape, half.dtype)
        arranged = self._arranged(result, ours, half.result)
        return self.writer.call(node.name, halves.strided_result, arranged, strides, half.dtype)

    def _is_derived(self, term: Term, reader: Node) -> bool:
        """True if `once` may have computed the term, so that its gradient must pass through `hoisting.lend`."""
        leaves = [leaf for leaf in term.source.leaves if self.matches.is_steady(leaf, reader)]
        return isinstance(term.source, Projection) or any(leaf.node not in self.matches.roots for leaf in leaves)

    def _memory(self, half: Half, node: Node, dtype: torch.dtype) -> Variable:
        source = half.large.source
        copies_keys = half.activation is not None and isinstance(source, Leaf) and torch.is_grad_enabled()
        settings = halves.MemorySettings(self._options.backend, dtype, half.activation, copies_keys)
        vector = None if half.vector is None else self._term(half.vector, node)
        weight = None if half.location is None else self._weight(half.location, node)
        if weight is not None and half.location is not None and half.location.convolution is not None:
            weight = self.writer.share("weight", "flatten", weight, 1)
        tensors = self._term(half.large, node), vector, self._leaf(half.bias, node), weight
        self._watch(*[leaf.node for leaf in half.parameters])
        if self._options.is_replayed:  # a replay reads copies already
            settings = settings._replace(copies_keys=False)
            return self.writer.share("memory", halves.make_memory, settings, *tensors, at_most=Lifetime.CALL)
        if any(tensor is not None and tensor.lifetime < Lifetime.LOOP for tensor in tensors):
            return self.writer.share("memory", halves.make_memory, settings, *tensors)
        # The CPU's backends read only dense rows of fp32 or better in place, and lay out the parameters anew.
        keys, is_a_view = self._stand_in(half.large)
        is_read_in_place = is_a_view and keys.dtype == dtype and keys.stride(-1) == 1 and dtype.itemsize >= 4
        if isinstance(source, Leaf) and (copies_keys or not is_read_in_place):
            self._watch(source.node)
        return self.writer.share("memory", LoopWork.memory, self.loop, settings, *tensors)

    def _query(self, half: Half, node: Node) -> Variable:
        """Write a score's query, or a sum's weights."""
        parts = [self._term(term, node) for term in half.small]
        if half.location is not None and half.location.bias is not None:
            parts.append(self._leaf(half.location.bias, node))
        source = half.small[0].source
        if len(parts) == 1 and isinstance(source, Leaf) and self._may_change(source.node, node):
            return self.writer.call("query", "clone", parts[0])
        return self._sum(parts)

    def _may_change(self, node: Node, reader: Node) -> bool:
        """True if a tensor that we save, and that torch's ops might not have, could be edited before backward."""
        if name_of(node) == "softmax":  # which saves its own result
            return False
        is_returned = self.program.storage[node] in self.program.returned
        is_the_callers = not self._options.is_replayed and (is_returned or self.program.is_an_input(node))
        is_edited = self.program.is_edited(node, after=self.program.position[reader])
        return torch.is_grad_enabled() and (is_the_callers or is_edited)

    def _features(self, half: Half, node: Node) -> Variable | None:
        layer = half.location
        if layer is None:
            return None
        input = self._term(Term(layer.input, layer.input_layout), node)
        if layer.convolution is None:
            return self._arranged(input, shape_of(layer.input_layout), half.features)
        _, padding, dilation, _ = layer.convolution
        unfolded = self.writer.call("windows", halves.windows, input, layer.weight.shape[2:], padding, dilation)
        return self._arranged(unfolded, (layer.shape[0], layer.inputs, math.prod(layer.shape[2:])), half.features)


def _short_name(node: Node) -> str:
    """Shorten Dynamo's name for an input, such as l_module_modules_key_parameters_weight_."""
    words = [word for word in node.name.split("_") if word not in ("l", "module", "modules", "parameters", "")]
    return "_".join(words) or "input"
