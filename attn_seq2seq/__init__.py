"""Fused attention for recurrent decoders."""

from . import nn, search
from .nn import AttentionEncoderDecoder
from .ops.functional import FusedAttention, attend
from .ops.memory import AttentionMemory
from .ops.scores import Additive, Dot

__all__ = ["Additive", "AttentionEncoderDecoder", "AttentionMemory", "Dot", "FusedAttention", "attend", "nn", "search"]
