"""Batched greedy and beam search over a step function."""

import functools
import math
import operator
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .ops.compat import map_tensors, tensors_in
from .replay import has_graphs, replaying

__all__ = ["Hypothesis", "beam_search", "greedy_search"]

# (tokens (B,N), state) -> (log_probs (B,N,vocabulary), state, weights (B,N,S) or None)
StepFunction = Callable[[Tensor, Any], tuple[Tensor, Any, Tensor | None]]
PerSource = int | Sequence[int] | Tensor  # one number, or one for each source
_GPU_CHECK_EVERY = 4  # steps between checks for the end, each of which stalls a GPU. Not measured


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
    history: Tensor | None  # (B,N,.), the tokens so far after some -1s; only if n-grams are watched


class _Rules(NamedTuple):
    end_token: int
    limit: Tensor  # (B,1)
    min_length: int = 0
    ngram_size: int = 0
    history_grows: bool = True  # in a graph it must have its full size from the start


class _Record(NamedTuple):
    tokens: Tensor
    parents: Tensor
    weights: Tensor | None  # by parent


@torch.no_grad()
def beam_search(
    step: StepFunction,
    state: Any,
    *,
    start_token: PerSource,
    end_token: int,
    max_length: PerSource,
    min_length: int = 0,
    no_repeat_ngram_size: int = 0,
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
        start_token: One number, or one per source.
        end_token: A negative one means that nothing ends.
        max_length: The most tokens in a hypothesis: one number, or one per source.
        min_length: No end token comes before this many others. `max_length` wins.
        no_repeat_ngram_size: No run of this many tokens occurs twice; 0 is off. Neither option renormalises, and a
            hypothesis that they leave no token is cut off.
        length_penalty: Hypotheses are ranked by `log_probability / length ** length_penalty`.
        check_every: Steps between looks for the end, each of which stalls a GPU. It does not change the result.
            The default is 4, or 1 on a CPU.
        cuda_graph: Capture one step in a CUDA graph, and replay it. `step` must then have no side effects.
    """
    leaves = tensors_in(state)
    if not leaves or any(leaf.dim() == 0 or len(leaf) != len(leaves[0]) for leaf in leaves):
        shapes = [tuple(leaf.shape) for leaf in leaves]
        raise ValueError(f"state must hold tensors that all start with the batch size, got shapes {shapes}")
    batch = len(leaves[0])
    device = leaves[0].device
    limits = _per_source("max_length", max_length, batch)
    starts = _per_source("start_token", start_token, batch)
    end_token, min_length, ngram_size = map(operator.index, (end_token, min_length, no_repeat_ngram_size))
    if check_every is None:
        check_every = 1 if device.type == "cpu" else _GPU_CHECK_EVERY
    if min(limits, default=1) < 1:
        raise ValueError(f"max_length must be positive, got {max_length}")
    if min(min_length, ngram_size) < 0:
        raise ValueError(f"min_length and no_repeat_ngram_size must be 0 or more, got {min_length} and {ngram_size}")
    if not 1 <= n_best <= beam_size or check_every < 1:
        raise ValueError(
            f"need 1 <= n_best <= beam_size and check_every >= 1, got {n_best}, {beam_size}, {check_every}"
        )
    if cuda_graph and not has_graphs(device):
        raise ValueError(f"cuda_graph needs the state on a CUDA device, got {device}")
    if batch == 0:
        return []

    if ngram_size >= max(limits):  # so long a run cannot occur twice
        ngram_size = 0
    limit = torch.tensor(limits, device=device)[:, None]
    rules = _Rules(end_token, limit, min_length, ngram_size, history_grows=not cuda_graph)
    history_size = max(limits) if cuda_graph and ngram_size else ngram_size
    beams = _first_beams(state, torch.tensor(starts, device=device), beam_size, history_size)
    records = []
    advance = functools.partial(_advance, step, rules)
    first_step = functools.partial(_check_end_token, step, end_token)
    run: Callable[[_Beams], tuple[_Beams, _Record]] = functools.partial(_advance, first_step, rules)
    for length in range(1, max(limits) + 1):
        if length == 2:  # the first step may change the state's structure and dtypes, so a graph starts here
            run = replaying("the search's step", advance) if cuda_graph else advance
        beams, record = run(beams)
        records.append(record)
        if length % check_every == 0 and (beams.ended | beams.log_probability.isneginf()).all():
            break
    return _best(beams, records, end_token, n_best, length_penalty)


def greedy_search(
    step: StepFunction,
    state: Any,
    *,
    start_token: PerSource,
    end_token: int,
    max_length: PerSource,
    min_length: int = 0,
    no_repeat_ngram_size: int = 0,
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
        min_length=min_length,
        no_repeat_ngram_size=no_repeat_ngram_size,
        beam_size=1,
        check_every=check_every,
        cuda_graph=cuda_graph,
    )
    if not all(found):
        raise ValueError("step gave every token a log-probability of -inf")
    return [hypotheses[0] for hypotheses in found]


def _per_source(name: str, given: Any, batch: int) -> list[int]:
    plain = given.tolist() if hasattr(given, "tolist") else given
    numbers = list(plain) if isinstance(plain, Iterable) else [plain] * batch
    if len(numbers) != batch or not all(hasattr(number, "__index__") for number in numbers):
        raise ValueError(f"{name} must be one whole number, or {batch} of them; got {given}")
    return list(map(operator.index, numbers))


def _check_end_token(
    step: StepFunction, end_token: int, tokens: Tensor, state: Any
) -> tuple[Tensor, Any, Tensor | None]:
    results = step(tokens, state)
    size = results[0].shape[-1]
    if end_token >= size:
        warnings.warn(
            f"end_token is {end_token}, but the vocabulary has {size} tokens, so nothing can end", stacklevel=5
        )
    return results


def _first_beams(state: Any, starts: Tensor, beam_size: int, history_size: int) -> _Beams:
    tokens = starts[:, None].repeat(1, beam_size)
    dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
    log_probability = torch.full_like(tokens, -math.inf, dtype=dtype)
    log_probability[:, 0] = 0  # one hypothesis to start with, or the beam would fill with copies
    state = map_tensors(lambda leaf: leaf.unsqueeze(1).repeat_interleave(beam_size, 1), state)
    history = tokens.new_full((*tokens.shape, history_size), -1) if history_size else None
    ended = torch.zeros_like(tokens, dtype=torch.bool)
    return _Beams(tokens, log_probability, torch.zeros_like(tokens), ended, state, history)


def _allowed(log_probs: Tensor, beams: _Beams, rules: _Rules) -> Tensor:
    """`log_probs`, with -inf for the tokens that the rules forbid."""
    if rules.min_length and 0 <= rules.end_token < log_probs.shape[2]:
        log_probs = log_probs.clone()
        log_probs[..., rules.end_token].masked_fill_(beams.lengths < rules.min_length, -math.inf)
    if beams.history is not None:
        ngrams = beams.history.unfold(2, rules.ngram_size, 1)
        repeats = (ngrams[..., :-1] == ngrams[:, :, -1:, 1:]).all(3) & (ngrams[..., 0] >= 0)
        penalties = torch.zeros_like(repeats, dtype=log_probs.dtype).masked_fill(repeats, -math.inf)
        log_probs = log_probs.scatter_add(2, ngrams[..., -1].clamp(min=0), penalties)
    return log_probs


def _advance(step: StepFunction, rules: _Rules, beams: _Beams) -> tuple[_Beams, _Record]:
    """One step, with no host sync and no shape that depends on the data."""
    log_probs, state, weights = step(beams.tokens, beams.state)
    batch, beam_size = beams.tokens.shape
    if log_probs.dim() != 3 or log_probs.shape[:2] != beams.tokens.shape:
        raise ValueError(f"step must give log_probs of shape ({batch}, {beam_size}, vocabulary), got {log_probs.shape}")
    allowed = _allowed(log_probs, beams, rules)
    choices = min(beam_size, log_probs.shape[2])
    gains, candidates = allowed.topk(choices) if choices > 1 else allowed.max(-1, keepdim=True)
    ended = beams.ended
    empty = beams.log_probability.isneginf()
    if allowed is not log_probs:  # a hypothesis that the rules leave no token stops where it is
        ended = ended | (gains[..., 0].isneginf() & ~log_probs.amax(2).isneginf() & ~empty)
    totals = (beams.log_probability[..., None] + gains).masked_fill((ended | empty)[..., None], -math.inf)
    totals[..., 0].masked_fill_(ended, math.inf)  # an ended hypothesis keeps one place
    totals, picks = totals.flatten(1).topk(beam_size)
    parents = picks // choices
    tokens = candidates.flatten(1).gather(1, picks)

    ended = ended.gather(1, parents) & (totals == math.inf)
    log_probability = torch.where(ended, beams.log_probability.gather(1, parents), totals)
    lengths = beams.lengths.gather(1, parents) + ~ended  # one longer, unless it had ended
    ended = (ended | (tokens == rules.end_token) | (lengths >= rules.limit)) & ~log_probability.isneginf()
    history = beams.history
    if beam_size > 1:
        sources = torch.arange(batch, device=parents.device)[:, None]
        state, history = map_tensors(lambda leaf: leaf[sources, parents], (state, history))
    if history is not None:
        kept = history if rules.history_grows else history[..., 1:]
        history = torch.cat((kept, tokens[..., None]), 2)
    new_beams = _Beams(tokens, log_probability, lengths, ended, state, history)
    return new_beams, _Record(tokens, parents, weights)


def _best(
    beams: _Beams, records: list[_Record], end_token: int, n_best: int, length_penalty: float
) -> list[list[Hypothesis]]:
    if beams.log_probability.isnan().any():
        raise ValueError("step gave log_probs that hold NaN")
    batch, beam_size = beams.tokens.shape
    places = torch.arange(beam_size, device=beams.tokens.device).expand(batch, -1)
    tokens = []
    weights = []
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
                log_probability / max(length, 1) ** length_penalty,
                log_probability,
                None if alignments is None else alignments[source, place, :length],
            )
            for place, (log_probability, length) in enumerate(zip(*row, strict=True))
            if log_probability > -math.inf
        ]
        hypotheses.sort(key=lambda found: (found.tokens[-1:] != [end_token], -found.score))
        results.append(hypotheses[:n_best])
    return results
