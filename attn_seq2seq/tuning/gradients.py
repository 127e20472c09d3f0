"""Run a backward pass that leaves every `.grad` as it was."""

import contextlib
import functools
import gc
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from ..ops.modes import without_autocast
from .outputs import named_tensors
from .saved_tensors import SavedGrad

_MARK = "attn_seq2seq_seen"


class OutputGradients:
    """Outputs get the same random gradients at each run. Ones would not do, as a softmax's sum is constant."""

    def __init__(self) -> None:
        self._made: dict[tuple[object, ...], Tensor] = {}

    def gradient(self, index: int, output: Tensor) -> Tensor:
        key = index, output.shape, output.dtype
        if key not in self._made:
            noise = torch.randn(output.shape, generator=torch.Generator().manual_seed(index), device="cpu")
            self._made[key] = noise.to(output).masked_fill_(~output.detach().isfinite(), 0)
        return self._made[key]


class BackwardPass:
    """A `BackwardPass` finds one run's leaves beforehand, so that only the pass itself is timed."""

    def __init__(self, model: nn.Module, outputs: Sequence[Tensor], gradients: OutputGradients) -> None:
        self._outputs = [output for output in outputs if output.requires_grad]
        nodes = _nodes_behind(self._outputs)
        leaves = _leaves_of(self._outputs, nodes)
        # A reentrant checkpoint hides its parameters from the graph, and refuses `autograd.grad`.
        self._checkpoints = _reentrant_checkpoints(nodes)
        if self._checkpoints:
            leaves += [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.leaves: list[Tensor] = list({id(leaf): leaf for leaf in leaves}.values())
        self._gradients = [
            gradients.gradient(index, output) for index, output in enumerate(outputs) if output.requires_grad
        ]

    def run(self, retain_graph: bool) -> Sequence[Tensor | None]:
        """Return the gradient of each leaf."""
        if not self._outputs:
            return []
        with without_autocast(self._outputs[0].device.type):
            if not self._checkpoints:
                return torch.autograd.grad(self._outputs, self.leaves, self._gradients, retain_graph, allow_unused=True)
            with _ClearedGrads() as cleared:
                cleared.add(self.leaves, self._checkpoints)
                torch.autograd.backward(self._outputs, self._gradients, retain_graph)
                return [leaf.grad for leaf in self.leaves]


class _ClearedGrads(contextlib.ExitStack):
    """Clears the `.grad` of each leaf that a pass with reentrant checkpoints reaches, and puts it back on exit."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: set[int] = set()

    def add(self, leaves: Sequence[Tensor], checkpoints: Sequence[Any]) -> None:
        for leaf in leaves:
            if id(leaf) not in self._seen:
                self._seen.add(id(leaf))
                self.callback(setattr, leaf, "grad", leaf.grad)
                leaf.grad = None
        for checkpoint in checkpoints:
            self.callback(setattr, checkpoint, "run_function", checkpoint.run_function)
            checkpoint.run_function = functools.partial(self._recompute, checkpoint.run_function)

    def _recompute(self, function: Callable[..., object], *inputs: object) -> object:
        """Rerun a checkpointed function, and clear the `.grad` of its leaves, which cannot be found any earlier."""
        returned = function(*inputs)
        outputs = [output for _, output in named_tensors("", returned) if output.requires_grad]
        nodes = _nodes_behind(outputs)
        given = {id(input) for input in inputs}  # the checkpoint's own copies, which die with it
        self.add([leaf for leaf in _leaves_of(outputs, nodes) if id(leaf) not in given], _reentrant_checkpoints(nodes))
        return returned


def mark_graph(outputs: Sequence[Tensor]) -> None:
    """Mark each node behind the outputs, for `take_marked_nodes`."""
    for node in _nodes_behind(outputs):
        if not hasattr(node, "variable"):
            _metadata(node)[_MARK] = True


def take_marked_nodes(outputs: Sequence[Tensor]) -> set[Node]:
    """Unmark and return the marked nodes behind the outputs. Two runs share them, so they were made outside `run`."""
    return {node for node in _nodes_behind(outputs) if _metadata(node).pop(_MARK, False)}


def save_retained_grads(nodes: Collection[Node]) -> list[SavedGrad]:
    """Save the `.grad` of these nodes' results that called `retain_grad()`, since any backward pass fills it."""
    if not nodes:
        return []
    # No node leads to its results. `isinstance` would run the code of proxies.
    tensors = [each for each in gc.get_objects() if issubclass(type(each), Tensor)]
    return [SavedGrad(tensor) for tensor in tensors if tensor.retains_grad and tensor.grad_fn in nodes]


def _nodes_behind(outputs: Sequence[Tensor]) -> list[Node]:
    found: dict[Node, None] = {}
    waiting = [output.grad_fn for output in outputs]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in found:
            found[node] = None
            waiting += [earlier for earlier, _ in node.next_functions]
    return list(found)


def _metadata(node: Node) -> dict[str, bool]:
    return node.metadata  # type: ignore[return-value]  # torch's stubs call this property a method


def _leaves_of(outputs: Sequence[Tensor], nodes: Sequence[Node]) -> list[Tensor]:
    leaves = [node.variable for node in nodes if hasattr(node, "variable")]
    return leaves + [output for output in outputs if output.is_leaf]


def _reentrant_checkpoints(nodes: Sequence[Node]) -> list[Node]:
    return [node for node in nodes if node.name() == "CheckpointFunctionBackward" and hasattr(node, "run_function")]
