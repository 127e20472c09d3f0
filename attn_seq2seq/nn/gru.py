"""`GRUStep`: a user's own `nn.GRU` or `nn.GRUCell`, stepped faster."""

from torch import Tensor, nn

from ..ops import backends, checks
from ..ops.cells.affine import Weights
from ..ops.cells.gru import GRU
from ..ops.cells.step import CellLoop
from ..ops.modes import autocast_dtype
from . import layers


class GRUStep:
    """Steps a GRU with its own parameters and results. Make one per loop, as you do an `AttentionMemory`.

    The gates take one launch each way, and the weights' gradients one matmul per loop.

    Args:
        gru: An `nn.GRUCell`, or a one-directional `nn.GRU`. If it has hooks or a forward of its own, it is called.
        layer: Which layer to step; required if there are several.
        backend: "auto", "eager" or "triton".
    """

    def __init__(self, gru: nn.GRU | nn.GRUCell, *, layer: int | None = None, backend: str = "auto") -> None:
        if not isinstance(gru, (nn.GRU, nn.GRUCell)):
            raise TypeError(f"gru must be an nn.GRU or nn.GRUCell, got {type(gru).__name__}")
        kind, count = (nn.GRU, gru.num_layers) if isinstance(gru, nn.GRU) else (nn.GRUCell, 1)
        if isinstance(gru, nn.GRU) and gru.bidirectional:
            raise ValueError("gru is bidirectional, so it cannot be run one step at a time")
        if (count > 1 and layer is None) or not 0 <= (layer or 0) < count:
            raise ValueError(f"gru has {count} layers, so layer must be in 0..{count - 1}, got {layer}")
        backends.check_name(backend)
        self._gru, self._sizes = gru, (gru.hidden_size if layer else gru.input_size, gru.hidden_size)
        self._loop: CellLoop | None = None
        if count > 1 or layers.is_plain(gru, kind):
            layers.fold(gru, kind, "gru" if count == 1 else "one layer of gru", gru.input_size)
            suffix = f"_l{layer or 0}" if kind is nn.GRU else ""
            weights = Weights(*[getattr(gru, name + suffix, None) for name in Weights._fields])
            self._loop, self._weight = CellLoop(GRU, weights, backend), weights.weight_hh

    def __call__(self, input: Tensor, hidden: Tensor) -> Tensor:
        """The new state, for `input` (..., input_size) and `hidden` (..., hidden_size)."""
        device = None if self._loop is None else self._weight.device
        checks.floating("input", input, device)
        checks.floating("hidden", hidden, device)
        input_shape, shape = input.shape, hidden.shape
        if len(shape) < 2 or input_shape[:-1] != shape[:-1] or (input_shape[-1], shape[-1]) != self._sizes:
            raise ValueError(
                f"input and hidden must have shapes (B,...,{self._sizes[0]}) and (B,...,{self._sizes[1]}), "
                f"got {tuple(input_shape)} and {tuple(shape)}"
            )
        if self._loop is None:
            return call_gru(self._gru, input, hidden)
        dtype = self._weight.dtype
        if (input.dtype != dtype or hidden.dtype != dtype) and autocast_dtype(hidden.device.type) is None:
            raise TypeError(f"input is {input.dtype} and hidden is {hidden.dtype}, but the GRU's weights are {dtype}")
        return self._loop.step((hidden,), input)[0]


def call_gru(gru: nn.Module, input: Tensor, hidden: Tensor) -> Tensor:
    """One step through the module itself."""
    rows, state = input.flatten(0, -2), hidden.flatten(0, -2)
    if isinstance(gru, nn.GRU):
        _, state = gru(rows.unsqueeze(1 if gru.batch_first else 0), state.unsqueeze(0))
    else:
        state = gru(rows, state)
    new_hidden: Tensor = state.reshape(hidden.shape)
    return new_hidden
