"""Real decoders of three libraries, for the benchmarks and the tests.

Their pins clash with ours, so they are installed with `--no-deps`. Their model files then import once their
packages' `__init__`s, and what they need only for logs, audio and data, are left out.
"""

import importlib
import importlib.util
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

_BYPASSED = {
    "torchaudio": ("", ".models"),
    "speechbrain": ("", ".nnet", ".dataio", ".utils", ".decoders"),
    "joeynmt": ("",),
}
_LEFT_OUT = {
    "torchaudio": (),
    "speechbrain": (".dataio.audio_io", ".utils.logger", ".utils.torch_audio_backend", ".utils.data_utils"),
    "joeynmt": (".plotting", ".vocabulary"),
}
_OTHERS = {"joeynmt": ("importlib_metadata", "yaml", "torch.utils.tensorboard")}


def is_installed(library: str) -> bool:
    return library in sys.modules or importlib.util.find_spec(library) is not None


def load(name: str) -> Any:
    library = name.partition(".")[0]
    if library not in sys.modules:
        spec: Any = importlib.util.find_spec(library)
        for package in _BYPASSED[library]:
            sys.modules[library + package] = bare = types.ModuleType(library + package)
            bare.__path__ = [spec.submodule_search_locations[0] + package.replace(".", "/")]
        sys.modules.update({library + module: mock.MagicMock() for module in _LEFT_OUT[library]})
    absent = [other for other in _OTHERS.get(library, ()) if other not in sys.modules]
    sys.modules.update(dict.fromkeys(absent, mock.MagicMock()))
    try:
        return importlib.import_module(name)
    finally:
        for other in absent:
            del sys.modules[other]


class Decoder(NamedTuple):
    model: nn.Module
    inputs: tuple[Any, ...]
    run: Callable[..., tuple[Tensor, ...]]  # (model, *inputs) -> its floating outputs


def _lengths(batch: int, source: int) -> Tensor:
    return torch.linspace(source, source / 2, batch).ceil().long()


def tacotron(batch: int, source: int, steps: int, infer: bool = False, **sizes: Any) -> Decoder:
    """The whole model, encoder and postnet included."""
    model = load("torchaudio.models.tacotron2").Tacotron2(decoder_max_step=steps, decoder_early_stopping=False, **sizes)
    tokens = torch.randint(148, (batch, source))
    lengths = _lengths(batch, source)
    if infer:
        return Decoder(model, (tokens, lengths), lambda model, *inputs: model.infer(*inputs)[::2])
    inputs = (tokens, lengths, torch.randn(batch, model.n_mels, steps), torch.full((batch,), steps))
    return Decoder(model, inputs, lambda model, *inputs: model(*inputs))


def speechbrain(
    batch: int,
    source: int,
    steps: int,
    cell: str = "gru",
    attention: str = "location",
    width: int = 1024,
    **options: Any,
) -> Decoder:
    sizes = {"hidden_size": width, "attn_dim": width, "enc_dim": width // 2, "input_size": width // 8}
    options = {"num_layers": 1, "channels": 10, "kernel_size": min(100, width), "re_init": False, **options}
    model = load("speechbrain.nnet.RNN").AttentionalRNNDecoder(cell, attention, **sizes, **options)
    embedded = torch.randn(batch, steps, width // 8)
    encoded = torch.randn(batch, source, width // 2)
    return Decoder(model, (embedded, encoded, _lengths(batch, source) / source), lambda model, *inputs: model(*inputs))


def joeynmt(
    batch: int, source: int, steps: int, cell: str, attention: str, width: int = 512, words: int = 4000, **options: Any
) -> Decoder:
    encoder = types.SimpleNamespace(output_size=width)
    model = load("joeynmt.decoders").RecurrentDecoder(
        cell, width, width, encoder, attention, vocab_size=words, **options
    )
    mask = torch.arange(source) < _lengths(batch, source)[:, None, None]
    inputs = (torch.randn(batch, steps, width), torch.randn(batch, source, width), torch.randn(batch, width), mask)
    return Decoder(model, inputs, lambda model, *inputs: model(*inputs, steps)[::2])


def tacotron_decoder(batch: int, source: int, steps: int, width: int = 1024) -> Decoder:
    """Tacotron 2's decoder alone, with teacher forcing. Its other widths keep their released shares of the cells'."""
    widths = {"attention_rnn_dim": width, "decoder_rnn_dim": width, "encoder_embedding_dim": width // 2}
    widths |= {"symbol_embedding_dim": width // 2, "prenet_dim": width // 4, "attention_hidden_dim": width // 8}
    widths |= {"attention_location_n_filter": min(32, width // 8), "n_mels": min(80, width // 4)}
    model = load("torchaudio.models.tacotron2").Tacotron2(**widths).decoder
    inputs = (torch.randn(batch, model.n_mels, steps), torch.randn(batch, source, width // 2), _lengths(batch, source))
    return Decoder(model, inputs, lambda model, frames, encoded, lengths: model(encoded, frames, lengths))
