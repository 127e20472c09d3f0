"""`GRUStep`: a user's own `nn.GRU` or `nn.GRUCell`, stepped faster."""

from torch import Tensor, nn

from ..ops import checks
from ..ops.gru import GRULoop, Weights
from ..ops.modes import autocast_dtype


class GRUStep:
    """Steps a GRU with its own parameters and results. Make one per loop, as you do an `AttentionMemory`.

    The gates take one launch each way, and the weights' gradients one matmul per loop.

    Args:
        gru: An `nn.GRUCell`, or a one-directional `nn.GRU`. Its hooks are not run.
        layer: Which layer to step; required if there are several.
        backend: "auto", "eager" or "triton".
    """

    def __init__(self, gru: nn.GRU | nn.GRUCell, *, layer: int | None = None, backend: str = "auto") -> None:
        if not isinstance(gru, (nn.GRU, nn.GRUCell)):
            raise TypeError(f"gru must be an nn.GRU or nn.GRUCell, got {type(gru).__name__}")
        layers = gru.num_layers if isinstance(gru, nn.GRU) else 1
        if isinstance(gru, nn.GRU) and gru.bidirectional:
            raise ValueError("gru is bidirectional, so it cannot be run one step at a time")
        if (layers > 1 and layer is None) or not 0 <= (layer or 0) < layers:
            raise ValueError(f"gru has {layers} layers, so layer must be in 0..{layers - 1}, got {layer}")
        suffix = f"_l{layer or 0}" if isinstance(gru, nn.GRU) else ""
        self._weight_ih, weight_hh = getattr(gru, f"weight_ih{suffix}"), getattr(gru, f"weight_hh{suffix}")
        bias_ih, bias_hh = getattr(gru, f"bias_ih{suffix}", None), getattr(gru, f"bias_hh{suffix}", None)
        self._loop = GRULoop(Weights(weight_hh, bias_hh, self._weight_ih, bias_ih), backend)
        self._sizes = (self._weight_ih.shape[1], weight_hh.shape[1])

    def __call__(self, input: Tensor, hidden: Tensor) -> Tensor:
        """The new state, for `input` (..., input_size) and `hidden` (..., hidden_size)."""
        device, dtype = self._weight_ih.device, self._weight_ih.dtype
        checks.floating("input", input, device)
        checks.floating("hidden", hidden, device)
        if (
            hidden.dim() < 2
            or input.shape[:-1] != hidden.shape[:-1]
            or (input.shape[-1], hidden.shape[-1]) != self._sizes
        ):
            raise ValueError(
                f"input and hidden must have shapes (B,...,{self._sizes[0]}) and (B,...,{self._sizes[1]}), "
                f"got {tuple(input.shape)} and {tuple(hidden.shape)}"
            )
        if (input.dtype != dtype or hidden.dtype != dtype) and autocast_dtype(device.type) is None:
            raise TypeError(f"input is {input.dtype} and hidden is {hidden.dtype}, but the GRU's weights are {dtype}")
        return self._loop.step(hidden, input)
