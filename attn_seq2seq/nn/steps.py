"""Step a user's own cells and linear layers faster. Make each step once per loop, as you do an `AttentionMemory`."""

from typing import Any

from torch import Tensor, nn

from attn_seq2seq_kernels.interface import State

from ..ops import backends, checks
from ..ops.cells.gru import GRU
from ..ops.cells.linear import LinearLoop
from ..ops.cells.lstm import LSTM
from ..ops.cells.step import Cell, CellLoop
from ..ops.modes import autocast_dtype
from . import layers


class _CellStep:
    def __init__(
        self,
        cell: Cell,
        kinds: tuple[Any, Any],
        module: Any,
        layer: int | None,
        backend: str,
    ) -> None:
        """Check that the module is one of `kinds`, torch's (class with layers, class of one cell)."""
        name = cell.name
        if not isinstance(module, kinds):
            wanted = " or ".join(f"nn.{kind.__name__}" for kind in kinds)
            raise TypeError(f"{name} must be an {wanted}, got {type(module).__name__}")
        layered = isinstance(module, nn.RNNBase)
        count = module.num_layers if layered else 1
        projection = module.proj_size if layered else 0
        if layered and module.bidirectional:
            raise ValueError(f"{name} is bidirectional, so it cannot be run one step at a time")
        if (count > 1 and layer is None) or not 0 <= (layer or 0) < count:
            raise ValueError(f"{name} has {count} layers, so layer must be in 0..{count - 1}, got {layer}")
        if count > 1 and projection:
            raise ValueError(f"{name} has a proj_size and several layers, so one cannot be stepped alone; call it")
        backends.check_name(backend)
        self._module = module
        self._name = name.upper()
        kind = kinds[0 if layered else 1]
        self._sizes = (module.hidden_size if layer else module.input_size, projection or module.hidden_size)
        self._loop: CellLoop | None = None
        if count > 1 or (layers.is_plain(module, kind) and not projection):
            layers.fold(module, kind, name if count == 1 else f"one layer of {name}", module.input_size)
            weights = layers.cell_weights(module, layer or 0)
            self._loop = CellLoop(weights, cell, backend, f"{self._name} step")
            self._weight = weights.weight_hh

    def _step(self, input: Tensor, state: State) -> State:
        hidden = state[0]
        device = None if self._loop is None else self._weight.device
        checks.floating("input", input, device)
        checks.floating("hidden", hidden, device)
        input_shape = input.shape
        shape = hidden.shape
        if len(shape) < 2 or input_shape[:-1] != shape[:-1] or (input_shape[-1], shape[-1]) != self._sizes:
            raise ValueError(
                f"input and hidden must have shapes (B,...,{self._sizes[0]}) and (B,...,{self._sizes[1]}), "
                f"got {tuple(input_shape)} and {tuple(shape)}"
            )
        for memory in state[1:]:
            checks.floating("the cell state", memory, device)
            checks.shape("the cell state", memory, {"(B,...,H)": (*shape[:-1], self._module.hidden_size)})
        if self._loop is None:
            return call_cell(self._module, input, state)
        dtype = self._weight.dtype
        if not input.dtype == hidden.dtype == state[-1].dtype == dtype and autocast_dtype(hidden.device.type) is None:
            memory_dtype = f" with a cell state in {state[-1].dtype}" if len(state) > 1 else ""
            raise TypeError(
                f"input is {input.dtype} and hidden is {hidden.dtype}{memory_dtype}, "
                f"but the {self._name}'s weights are {dtype}"
            )
        return self._loop.step(state, input)


def call_cell(module: nn.Module, input: Tensor, state: State) -> State:
    """Run one step by calling the module itself, and return the new state."""
    rows = input.flatten(0, -2)
    given = [part.flatten(0, -2) for part in state]
    if isinstance(module, nn.RNNBase):
        given = [part.unsqueeze(0) for part in given]
        _, found = module(rows.unsqueeze(1 if module.batch_first else 0), _as_torch_takes(given))
    else:
        found = module(rows, _as_torch_takes(given))
    new_state = [found] if len(state) == 1 else found
    return tuple([new.reshape(old.shape) for new, old in zip(new_state, state, strict=True)])


def _as_torch_takes(state: list[Tensor]) -> Tensor | State:
    return state[0] if len(state) == 1 else tuple(state)


class GRUStep(_CellStep):
    """Steps a GRU with its own parameters and results.

    The gates take one launch each way, and the weights' gradients one matmul per loop.

    Args:
        gru: An `nn.GRUCell`, or a one-directional `nn.GRU`. If it has hooks or a forward of its own, it is called.
        layer: Which layer to step; required if there are several.
        backend: "auto", "eager", "triton" or "numba".
    """

    def __init__(self, gru: nn.GRU | nn.GRUCell, *, layer: int | None = None, backend: str = "auto") -> None:
        super().__init__(GRU, (nn.GRU, nn.GRUCell), gru, layer, backend)

    def __call__(self, input: Tensor, hidden: Tensor) -> Tensor:
        """Return the new state, for `input` (..., input_size) and `hidden` (..., hidden_size)."""
        return self._step(input, (hidden,))[0]


class LSTMStep(_CellStep):
    """Steps an `nn.LSTMCell` or one layer of an `nn.LSTM`, as `GRUStep` does. One with a `proj_size` is called."""

    def __init__(self, lstm: nn.LSTM | nn.LSTMCell, *, layer: int | None = None, backend: str = "auto") -> None:
        super().__init__(LSTM, (nn.LSTM, nn.LSTMCell), lstm, layer, backend)

    def __call__(self, input: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        """Return the new (h, c), for `input` (..., input_size) and a `state` of two (..., hidden_size)."""
        if not isinstance(state, (tuple, list)) or len(state) != 2:
            got = f"{len(state)} parts" if isinstance(state, (tuple, list)) else type(state).__name__
            raise TypeError(f"state must be a pair (h, c), got {got}")
        hidden, memory = self._step(input, tuple(state))
        return hidden, memory


class LinearStep:
    """Steps an `nn.Linear` that a loop calls at every step. Its weight's gradient takes one matmul per loop.

    If it has hooks or a forward of its own, it is called.
    """

    def __init__(self, linear: nn.Linear) -> None:
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"linear must be an nn.Linear, got {type(linear).__name__}")
        self._linear = linear
        self._loop: LinearLoop | None = None
        if layers.is_plain(linear, nn.Linear):
            layers.check_whole(linear, "linear")
            self._weight = linear.weight
            self._loop = LinearLoop((self._weight, linear.bias), "auto", "LinearStep")

    def __call__(self, x: Tensor) -> Tensor:
        """Apply the layer to `x` (..., in_features), which may change shape from step to step."""
        if self._loop is None:
            return self._linear(x)  # type: ignore[no-any-return]
        weight = self._weight
        checks.floating("x", x, weight.device)
        if x.dim() == 0 or x.shape[-1] != weight.shape[1]:
            raise ValueError(f"x must have shape (..., {weight.shape[1]}), got {tuple(x.shape)}")
        if x.dtype != weight.dtype and autocast_dtype(x.device.type) is None:
            raise TypeError(f"x is {x.dtype}, but the layer's weights are {weight.dtype}")
        return self._loop.step(x)
