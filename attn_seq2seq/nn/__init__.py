"""These modules are built on the fused attention step."""

from .attention import AdditiveAttention, Attention, DotAttention, GeneralAttention, LocationAttention
from .decoder import AttentionDecoder, DecoderState
from .steps import GRUStep, LinearStep, LSTMStep
from .textbook import AttentionEncoderDecoder

__all__ = [
    "AdditiveAttention",
    "Attention",
    "AttentionDecoder",
    "AttentionEncoderDecoder",
    "DecoderState",
    "DotAttention",
    "GRUStep",
    "GeneralAttention",
    "LSTMStep",
    "LinearStep",
    "LocationAttention",
]
