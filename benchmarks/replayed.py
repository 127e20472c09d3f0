"""Real decoders whose step is replayed from CUDA graphs: on a GPU, or for the host's time alone on any machine."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from attn_seq2seq.ops import backends

from . import libraries
from .accelerated import contest
from .entry import Entry, Run
from .libraries import Decoder
from .plan import REDUCE_OVERHEAD

_STEPS = {"torchaudio": "decode", "speechbrain": "forward_step", "joeynmt": "_forward_step"}


def decoder_of(library: str, batch: int, source: int, steps: int, width: int) -> Decoder:
    """The decoder alone, with the encoder's outputs as its second input."""
    if library == "speechbrain":
        return libraries.speechbrain(batch, source, steps, width=width)
    if library == "joeynmt":
        return libraries.joeynmt(batch, source, steps, "gru", "bahdanau", width, words=8 * width)
    return libraries.tacotron_decoder(batch, source, steps, width)


def replayed(entry: Entry) -> Run:
    """The rival `reduce_overhead` compiles the step that we replay."""
    library, batch, source, width, _, steps, *_ = entry.work.shape
    made = decoder_of(library, batch, source, steps, width)
    if entry.contestant == REDUCE_OVERHEAD:
        step = _STEPS[library]
        setattr(made.model, step, torch.compile(getattr(made.model, step), mode="reduce-overhead"))
        made = made._replace(run=_as_one_iteration(made.run))
    if entry.work.scope == "replay_host":  # "auto" would take a CPU's route through the step, and not a GPU's
        return contest(entry, made, encoded_at=1, cuda_graph=True, backend="numba" if backends.has_numba() else "eager")
    return contest(entry, made, encoded_at=1, cuda_graph=True)


def _as_one_iteration(run: Any) -> Any:
    """Without the mark, each step's graph could overwrite the last one's results."""

    def marked(model: nn.Module, *inputs: Any) -> tuple[Tensor, ...]:
        torch.compiler.cudagraph_mark_step_begin()
        return run(model, *inputs)

    return marked


@contextlib.contextmanager
def without_device_work(graphs: Any, *runs: Run) -> Iterator[None]:
    """Graphs and copies take their host time and compute nothing. `graphs` is what `rig.graphs()` yields."""
    with graphs.doing_nothing():
        for run in runs:
            run()  # it compiles the kernel of the copies
        yield
