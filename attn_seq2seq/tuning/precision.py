"""Find the precision in which a run computes, and how much of a difference that explains."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import nn


class Tolerance(NamedTuple):
    limit: float  # the relative error that passes with no closer look
    perturbation: float  # the relative change of the weights that moves results as far as rounding differently does


# From the finest to the coarsest. On a CPU the benchmark's styles, before a ReLU network, erred by up to 3e-6 in
# float32 (width 64) and 0.14 in bfloat16 (width 16), over ten seeds. The other rows are not measured.
TOLERANCES = {
    "float64": Tolerance(1e-6, 1e-13),
    "float32": Tolerance(2e-3, 1e-5),
    "tf32": Tolerance(2e-2, 2**-10),
    "float16": Tolerance(2e-2, 2**-10),
    "bfloat16": Tolerance(8e-2, 2**-8),
}


def precision_of(model: nn.Module, device: torch.device, dtypes: Iterable[torch.dtype]) -> str:
    """Return the coarsest precision in which the run computes, as a key of `TOLERANCES`."""
    names = {str(dtype).removeprefix("torch.") for dtype in dtypes}
    if "float32" in names:
        names |= {{"bf16": "bfloat16"}.get(mode, mode) for mode in _float32_modes(model, device)}
    return max(names & TOLERANCES.keys(), key=list(TOLERANCES).index, default="float32")


def _float32_modes(model: nn.Module, device: torch.device) -> list[str]:
    """Return the precisions to which torch may round this model's float32. cuDNN takes TF32 by default."""
    backends: Any = torch.backends  # its stubs lack these settings
    if device.type != "cuda":
        return [backends.mkldnn.matmul.fp32_precision]
    modes = [backends.cuda.matmul.fp32_precision]
    if any(isinstance(module, nn.RNNBase) for module in model.modules()):
        modes.append(backends.cudnn.rnn.fp32_precision)
    if any(isinstance(module, (nn.Conv1d, nn.Conv2d, nn.Conv3d)) for module in model.modules()):
        modes.append(backends.cudnn.conv.fp32_precision)
    return modes
