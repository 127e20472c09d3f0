"""Users' models, with and without `accelerate`."""

from typing import Any
from unittest import mock

import torch
from torch import Tensor

from attn_seq2seq.ops import backends

from . import libraries, small_models
from .entry import Entry, Run, finish
from .libraries import Decoder
from .plan import OUR_ATTENTION, OUR_EAGER
from .styles import ALL_STYLES, Style


def library(entry: Entry) -> Run:
    work = entry.work
    _, batch, source, width, _, steps, *_ = work.shape
    if work.library == "torchaudio":
        return contest(entry, libraries.tacotron(batch, source, steps, infer=not work.training))
    if work.library == "speechbrain":
        made = libraries.speechbrain(batch, source, steps, width=width)
    elif work.score == "dot":
        made = libraries.joeynmt(batch, source, steps, "lstm", "luong", width)
    else:
        made = libraries.joeynmt(batch, source, steps, "gru", "bahdanau", width)
    return contest(entry, made, encoded_at=1)


def style(entry: Entry) -> Run:
    """The `compile` rival compiles the module that we are given the name of."""
    name, batch, source, width, encoder_width, steps, *_ = entry.work.shape
    made = ALL_STYLES[name](batch, source, steps, width=width, encoder_width=encoder_width)
    if entry.contestant == "compile":
        made.model.get_submodule(made.attention).compile()
    return contest(entry, made, encoded_at=0, attention=made.attention)


def no_loop(entry: Entry) -> Run:
    name, batch, source, width, *_ = entry.work.shape
    if name == "transformer":
        return contest(entry, small_models.transformer(batch, source, width))
    return contest(entry, small_models.mlp(batch, width))


def vocabulary(entry: Entry) -> Run:
    _, batch, _, width, _, steps, *_ = entry.work.shape
    return contest(entry, small_models.language_model(batch, steps, width))


def _placed(entry: Entry, input: Any) -> Any:
    if not isinstance(input, Tensor):
        return input
    return input.to(entry.device, entry.dtype if input.is_floating_point() else input.dtype)


def _repeat_dropout(device: torch.device) -> None:
    """Not `torch.manual_seed`, which visits every kind of device and would be a large share of a small row."""
    torch.default_generator.manual_seed(0)
    if device.type == "cuda":
        torch.cuda.manual_seed(0)


def contest(entry: Entry, made: Decoder | Style, encoded_at: int | None = None, **options: Any) -> Run:
    run = _run(entry, made, encoded_at, options)
    if entry.contestant == OUR_EAGER:  # "auto" weighs each call as it would where Numba is not installed
        return mock.patch.object(backends, "has_numba", lambda: False)(run)
    return run


def _run(entry: Entry, made: Decoder | Style, encoded_at: int | None, options: dict[str, Any]) -> Run:
    """The encoder's outputs, if they are among the inputs, get a gradient too. `options` are for `accelerate`."""
    model = entry.place(made.model)
    inputs = [_placed(entry, input) for input in made.inputs]
    if entry.contestant == OUR_ATTENTION:
        options["layers"] = False
    if entry.is_ours:
        entry.package.accelerate(model, **{"backend": entry.backend, **options})

    def forward() -> list[Any]:
        _repeat_dropout(entry.device)
        outputs = made.run(model, *map(_renewed, inputs))
        return [sum(output.square().mean() for output in outputs)] if entry.work.training else list(outputs)

    if not entry.work.training:
        return finish(entry, forward, [])
    leaves = list(model.parameters())
    if encoded_at is not None:
        leaves.append(inputs[encoded_at].requires_grad_())
    return finish(entry, forward, leaves)


def _renewed(input: Any) -> Any:
    """A new tensor, as each batch has, so that nothing is kept from the last run."""
    return input.clone() if isinstance(input, Tensor) else input
