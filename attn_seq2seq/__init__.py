"""Fused attention for recurrent decoders."""

from . import nn as nn  # not in `__all__`, where it would replace the user's `torch.nn`
from . import search
from .nn import AttentionEncoderDecoder
from .ops.attention.functional import FusedAttention, attend
from .ops.attention.memory import AttentionMemory
from .ops.attention.scores import Additive, Dot
from .swaps import accelerate, restore
from .tuning import autotune, explain

__version__ = "0.2.0"  # setup.py reads this line

__all__ = [
    "Additive",
    "AttentionEncoderDecoder",
    "AttentionMemory",
    "Dot",
    "FusedAttention",
    "__version__",
    "accelerate",
    "attend",
    "autotune",
    "explain",
    "restore",
    "search",
]
