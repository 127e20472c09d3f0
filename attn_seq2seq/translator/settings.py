"""Everything that decides what a training run produces."""

import math
from dataclasses import dataclass, field, fields
from typing import Any

from .vocabulary import UNITS

_TOKENS = ("auto", *UNITS)


def _setting(default: object, help: str, choices: tuple[str, ...] | None = None) -> Any:
    return field(default=default, metadata={"help": help, "choices": choices})


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Each field is also an option of `attn-seq2seq train`."""

    steps: int = _setting(1700, "optimiser steps in all")
    attention: str = _setting("general", "the score", ("dot", "general", "additive", "location", "none"))
    source_tokens: str = _setting(
        "auto", "auto: characters for spelling, segmentation or text without spaces, else subwords", _TOKENS
    )
    target_tokens: str = _setting("auto", "as --source-tokens", _TOKENS)
    embedding_size: int = _setting(128, "width of the token embeddings")
    hidden_size: int = _setting(256, "width of the decoder, and of the encoder's two directions together")
    dropout: float = _setting(0.1, "share of embeddings and outputs dropped")
    batch_size: int = _setting(64, "sentences per step, over all processes")
    learning_rate: float = _setting(0.007, "Adam's peak rate")
    held_out: float = _setting(0.04, "share of the sources kept for validation")
    seed: int = _setting(0, "seed of the weights, the order and the dropout")
    precision: str = _setting("fp32", "bf16 trains the decoder under autocast", ("fp32", "bf16"))

    def __post_init__(self) -> None:
        for setting in fields(self):
            choices = setting.metadata["choices"]
            self._require(setting.name, not choices or getattr(self, setting.name) in choices, f"one of {choices}")
        for name in ("steps", "embedding_size", "hidden_size", "batch_size", "learning_rate"):
            self._require(name, 0 < getattr(self, name) < math.inf, "positive")
        for name in ("dropout", "held_out"):
            self._require(name, 0 <= getattr(self, name) < 1, "at least 0 and below 1")
        self._require("hidden_size", self.hidden_size % 2 == 0, "even")
        self._require("seed", 0 <= self.seed < 2**32, "in 0..4294967295")

    def _require(self, name: str, holds: bool, need: str) -> None:
        if not holds:
            raise ValueError(f"--{name.replace('_', '-')} must be {need}, got {getattr(self, name)!r}")
