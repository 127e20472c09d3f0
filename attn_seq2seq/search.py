"""Batched greedy and beam search over a step function."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .graphs import capture_step

__all__ = ["Hypothesis", "beam_search", "greedy_search"]

# (tokens (B,N), state) -> (log_probs (B,N,vocabulary), state, weights (B,N,S) or None)
StepFunction = Callable[[Tensor, Any], tuple[Tensor, Any, Tensor | None]]
_GPU_CHECK_EVERY = 4


class Hypothesis(NamedTuple):
    tokens: list[int]  # without the start token; the last is the end token, unless the length limit came first
    score: float  # log_probability / len(tokens) ** length_penalty
    log_probability: float
    alignment: Tensor | None  # (len(tokens), S), on the CPU


class _Beams(NamedTuple):
    tokens: Tensor  # (B,N), the latest
    log_probability: Tensor  # -inf marks an empty place
    lengths: Tensor
    ended: Tensor
    state: Any


class _Record(NamedTuple):
    tokens: Tensor
    parents: Tensor
    weights: Tensor | None  # by parent


@torch.no_grad()
def beam_search(
    step: StepFunction,
    state: Any,
    *,
    start_token: int,
    end_token: int,
    max_length: int | Sequence[int],
    beam_size: int = 5,
    n_best: int = 1,
    length_penalty: float = 1.0,
    check_every: int | None = None,
    cuda_graph: bool = False,
) -> list[list[Hypothesis]]:
    """Up to `n_best` hypotheses for each source, best first; those that ended come before those that were cut off.

    A hypothesis that ends keeps its place in the beam, and the search goes on until all have ended.

    Args:
        step: `(tokens, state) -> (log_probs, state, weights)`, with every tensor starting with (B,N) for N beams.
            `weights` may be None. The beams of a source can share one `AttentionMemory`.
        state: A tensor, or tuples, lists and dicts of tensors and None. Each tensor starts with (B,).
        max_length: The most tokens in a hypothesis: one number, or one per source.
        length_penalty: Hypotheses are ranked by `log_probability / length ** length_penalty`.
        check_every: Steps between looks for the end, each of which stalls a GPU. It does not change the result.
            The default is 4, or 1 on a CPU.
        cuda_graph: Capture one step in a CUDA graph, and replay it.
    """
    leaves = [leaf for leaf in tree_leaves(state) if isinstance(leaf, Tensor)]
    if not leaves or any(leaf.dim() == 0 or len(leaf) != len(leaves[0]) for leaf in leaves):
        shapes = [tuple(leaf.shape) for leaf in leaves]
        raise ValueError(f"state must hold tensors that all start with the batch size, got shapes {shapes}")
    batch, device = len(leaves[0]), leaves[0].device
    limits = [max_length] * batch if isinstance(max_length, int) else list(max_length)
    if check_every is None:
        check_every = 1 if device.type == "cpu" else _GPU_CHECK_EVERY
    if len(limits) != batch or min(limits, default=1) < 1:
        raise ValueError(f"max_length must be one positive number, or {batch} of them; got {max_length}")
    if not 1 <= n_best <= beam_size or check_every < 1:
        raise ValueError(
            f"need 1 <= n_best <= beam_size and check_every >= 1, got {n_best}, {beam_size}, {check_every}"
        )
    if cuda_graph and device.type != "cuda":
        raise ValueError(f"cuda_graph needs the state on a CUDA device, got {device}")
    if batch == 0:
        return []

    limit = torch.tensor(limits, device=device)[:, None]

    def advance(beams: _Beams) -> tuple[_Beams, _Record]:
        return _advance(step, beams, end_token, limit)

    beams, records = _first_beams(state, batch, beam_size, start_token, device), []
    run: Callable[[_Beams], tuple[_Beams, _Record]] = advance
    for length in range(1, max(limits) + 1):
        if cuda_graph and length == 2:  # the first step may change the state's structure and dtypes
            run = capture_step(advance, beams)
        beams, record = run(beams)
        records.append(record)
        if length % check_every == 0 and (beams.ended | beams.log_probability.isneginf()).all():
            break
    return _best(beams, records, end_token, n_best, length_penalty)


def greedy_search(
    step: StepFunction,
    state: Any,
    *,
    start_token: int,
    end_token: int,
    max_length: int | Sequence[int],
    check_every: int | None = None,
    cuda_graph: bool = False,
) -> list[Hypothesis]:
    """For each source, the likeliest token at every step. The arguments are those of `beam_search`."""
    found = beam_search(
        step,
        state,
        start_token=start_token,
        end_token=end_token,
        max_length=max_length,
        beam_size=1,
        check_every=check_every,
        cuda_graph=cuda_graph,
    )
    if not all(found):
        raise ValueError("step gave every token a log-probability of -inf")
    return [hypotheses[0] for hypotheses in found]


def _first_beams(state: Any, batch: int, beam_size: int, start_token: int, device: torch.device) -> _Beams:
    tokens = torch.full((batch, beam_size), start_token, device=device)
    log_probability = torch.full((batch, beam_size), -math.inf, device=device)
    log_probability[:, 0] = 0  # one hypothesis to start with, or the beam would fill with copies
    state = tree_map_only(Tensor, lambda leaf: leaf.unsqueeze(1).repeat_interleave(beam_size, 1), state)
    return _Beams(tokens, log_probability, torch.zeros_like(tokens), torch.zeros_like(tokens, dtype=torch.bool), state)


def _advance(step: StepFunction, beams: _Beams, end_token: int, limit: Tensor) -> tuple[_Beams, _Record]:
    """One step, with no host sync and no shape that depends on the data."""
    log_probs, state, weights = step(beams.tokens, beams.state)
    batch, beam_size = beams.tokens.shape
    if log_probs.dim() != 3 or log_probs.shape[:2] != beams.tokens.shape:
        raise ValueError(f"step must give log_probs of shape ({batch}, {beam_size}, vocabulary), got {log_probs.shape}")
    choices = min(beam_size, log_probs.shape[2])
    gains, candidates = log_probs.topk(choices) if choices > 1 else log_probs.max(-1, keepdim=True)
    closed = beams.ended | beams.log_probability.isneginf()
    totals = (beams.log_probability[..., None] + gains).masked_fill(closed[..., None], -math.inf)
    totals[..., 0].masked_fill_(beams.ended, math.inf)  # an ended hypothesis keeps one place
    totals, picks = totals.flatten(1).topk(beam_size)
    parents, tokens = picks // choices, candidates.flatten(1).gather(1, picks)

    ended = beams.ended.gather(1, parents) & (totals == math.inf)
    log_probability = torch.where(ended, beams.log_probability.gather(1, parents), totals)
    lengths = beams.lengths.gather(1, parents) + ~ended
    ended = (ended | (tokens == end_token) | (lengths >= limit)) & ~log_probability.isneginf()
    if beam_size > 1:
        sources = torch.arange(batch, device=parents.device)[:, None]
        state = tree_map_only(Tensor, lambda leaf: leaf[sources, parents], state)
    return _Beams(tokens, log_probability, lengths, ended, state), _Record(tokens, parents, weights)


def _best(
    beams: _Beams, records: list[_Record], end_token: int, n_best: int, length_penalty: float
) -> list[list[Hypothesis]]:
    if beams.log_probability.isnan().any():
        raise ValueError("step gave log_probs that hold NaN")
    batch, beam_size = beams.tokens.shape
    places = torch.arange(beam_size, device=beams.tokens.device).expand(batch, -1)
    tokens, weights = [], []
    for record in reversed(records):
        tokens.append(record.tokens.gather(1, places))
        places = record.parents.gather(1, places)
        if record.weights is not None:
            weights.append(record.weights.take_along_dim(places[..., None], 1))
    sequences = torch.stack(tokens[::-1], 2).tolist()
    alignments = torch.stack(weights[::-1], 2).cpu() if weights else None

    results = []
    for source, row in enumerate(zip(beams.log_probability.tolist(), beams.lengths.tolist(), strict=True)):
        hypotheses = [
            Hypothesis(
                sequences[source][place][:length],
                log_probability / length**length_penalty,
                log_probability,
                None if alignments is None else alignments[source, place, :length],
            )
            for place, (log_probability, length) in enumerate(zip(*row, strict=True))
            if log_probability > -math.inf
        ]
        hypotheses.sort(key=lambda found: (found.tokens[-1] != end_token, -found.score))
        results.append(hypotheses[:n_best])
    return results
