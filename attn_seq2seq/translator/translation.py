"""A trained model, and translating with it."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..nn import DecoderState
from ..search import Hypothesis, beam_search
from . import checkpoint
from .corpus import MAX_CHARACTERS, PathLike, tidy
from .devices import find_device
from .model import Network, pad
from .settings import Settings
from .vocabulary import END, START, Vocabulary

DEFAULT_BEAM = 5
MAX_BEAM = 256
_HYPOTHESES_PER_BATCH = 256


class Translation(NamedTuple):
    text: str
    source_tokens: list[str]
    target_tokens: list[str]
    alignment: Tensor | None  # (target tokens, source tokens); None for a blank line, or without attention


class Translator:
    """Get one from `Translator.load` or `train`."""

    def __init__(
        self, settings: Settings, source: Vocabulary, target: Vocabulary, device: torch.device, backend: str
    ) -> None:
        self.settings, self._source, self._target, self._device = settings, source, target, device
        self._network = Network(settings, len(source), len(target), backend).to(device)

    @classmethod
    def load(cls, folder: PathLike, *, device: str | torch.device | None = None, backend: str = "auto") -> "Translator":
        """Open a model folder. No pickle is run."""
        folder, device = Path(folder), find_device(device)
        manifest = checkpoint.read_manifest(folder)
        weights = checkpoint.read_tensors(folder, manifest, "weights")
        try:
            parts = Settings(**manifest["settings"]), Vocabulary(**manifest["source"]), Vocabulary(**manifest["target"])
        except (KeyError, TypeError, ValueError) as error:
            raise checkpoint.damaged(folder / checkpoint.MANIFEST, repr(error)) from error
        try:
            with torch.random.fork_rng(devices=[]):  # loading must not move the caller's random numbers
                translator = cls(*parts, device, backend)
            translator._network.load_state_dict(weights)
        except (RuntimeError, TypeError) as error:
            raise checkpoint.damaged(folder / checkpoint.MANIFEST, error) from error
        return translator

    def _describe(self) -> dict[str, Any]:
        description = {"settings": asdict(self.settings)}
        for side, words in (("source", self._source), ("target", self._target)):
            description[side] = {"unit": words.unit, "lowercase": words.lowercase, "tokens": words.tokens}
        return description

    def translate(self, sentences: Sequence[str], beam: int = DEFAULT_BEAM) -> list[str]:
        """One translation per sentence; a blank one stays blank."""
        return [translation.text for translation in self.align(sentences, beam)]

    def align(self, sentences: Sequence[str], beam: int = DEFAULT_BEAM) -> list[Translation]:
        """As `translate`, with the tokens and the attention weights."""
        if isinstance(sentences, str):
            raise TypeError("sentences must be a list of strings, not one string")
        if not 1 <= beam <= MAX_BEAM:
            raise ValueError(f"--beam must be in 1..{MAX_BEAM}, got {beam}")
        texts = []
        for number, sentence in enumerate(sentences, 1):
            text = tidy(sentence)
            if text is None:
                raise ValueError(f"line {number} is over the limit of {MAX_CHARACTERS} characters; split it")
            texts.append(text)
        sources = {index: self._source.encode(text) for index, text in enumerate(texts) if text}
        order = sorted(sources, key=lambda index: len(sources[index]))
        results = [Translation("", [], [], None)] * len(texts)
        size = _HYPOTHESES_PER_BATCH // beam
        for start in range(0, len(order), size):
            batch = order[start : start + size]
            for index, best in zip(batch, self._search([sources[index] for index in batch], beam), strict=True):
                typed = [*self._source.split(texts[index]), *self._source.names([END])]
                alignment = None if best.alignment is None else best.alignment[:, : len(typed)].clone()
                names = self._target.names(best.tokens)
                results[index] = Translation(self._target.decode(best.tokens), typed, names, alignment)
        return results

    @torch.no_grad()
    def _search(self, sources: list[list[int]], beam: int) -> list[Hypothesis]:
        network = self._network.eval()
        tokens, lengths = pad(sources, self._device)
        state, memory = network.decoder.start(*network.encode(tokens, lengths), lengths=lengths)

        def step(previous: Tensor, state: DecoderState) -> tuple[Tensor, DecoderState, Tensor | None]:
            log_probs, state, weights = network.decoder.step(previous, state, memory)
            log_probs[..., :END] = -math.inf  # padding, unknown and start are not text
            return log_probs, state, weights

        # Each source has its own limit, so that its translation does not depend on its neighbours.
        growth = 10 if (self._source.unit, self._target.unit) == ("word", "char") else 4
        limits = [min(growth * len(source) + 20, MAX_CHARACTERS + 1) for source in sources]
        found = beam_search(step, state, start_token=START, end_token=END, max_length=limits, beam_size=beam)
        return [hypotheses[0] for hypotheses in found]
