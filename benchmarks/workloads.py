"""Each piece of work, for each contestant. A builder gives every contestant the same numbers."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from attn_seq2seq import AttentionEncoderDecoder
from attn_seq2seq.nn import AdditiveAttention, Attention, AttentionDecoder, DotAttention, LocationAttention
from attn_seq2seq.search import beam_search

from . import accelerated, pieces, replayed, rivals
from .entry import Entry, Run, attention_inputs, finish, ragged_lengths
from .plan import Work

VOCABULARY = 5000
BEAM = 5


def least_bytes(work: Work) -> int:
    """What attention must move: the unpadded keys and values at each pass, and their gradient once."""
    _, batch, source, key_width, value_width, *_ = work.shape
    if work.score == "none":
        return 0
    position = (key_width if work.score == "dot" else key_width + value_width) * work.dtype.itemsize
    real = batch * source if work.scope == "model" else int(ragged_lengths(work).sum())
    one_pass = position * real * work.steps
    return 2 * one_pass + position * batch * source if work.training else one_pass


def attention(entry: Entry) -> Run:
    """Attention alone, on given queries: one step, or a loop with or without a memory."""
    keys, values, vector, weight, queries, features, upstream = attention_inputs(entry)
    work = entry.work
    lengths = ragged_lengths(work).to(entry.device)
    inputs = list(zip(queries, features, strict=True))
    offsets = functools.partial(rivals.padding_offsets, keys, lengths, entry.contestant)

    if entry.is_ours:
        package = entry.package
        score = package.Dot() if vector is None else package.Additive(vector, feature_weight=weight)
        options: dict[str, Any] = {"score": score, "lengths": lengths, "backend": entry.backend}
        start: Callable[[], Any] = functools.partial(package.AttentionMemory, keys, values, **options)
        need_weights = work.scope != "step"  # as the plain loop gives them, though sdpa does not

        def step(memory: Any, query: Tensor, features: Tensor | None) -> Any:
            if memory is None:
                return package.attend(query, keys, values, features=features, need_weights=False, **options)[0]
            return memory.attend(query, features=features, need_weights=need_weights)[0]

        if work.scope == "stateless" or (work.scope == "step" and work.training):
            start = lambda: None  # noqa: E731
    elif entry.contestant == "textbook":
        start = lambda: offsets().isinf()  # noqa: E731
        step = lambda padding, query, _: rivals.masked(padding, keys, query)  # noqa: E731
    else:
        start = lambda: rivals.Source(keys, values, offsets(), 1.0, vector, weight)  # noqa: E731
        step = rivals.step_for(entry.contestant, rivals.attention_step)
    if work.scope == "step":
        start = functools.cache(start)  # a lone step does not pay for what a loop does once

    def forward() -> list[Tensor]:
        shared = start()
        return [step(shared, *pair) for pair in inputs]

    leaves = [leaf for leaf in (keys, values, vector, weight, *queries, *features) if leaf is not None]
    return finish(entry, forward, leaves, upstream)


def _decoder(entry: Entry) -> tuple[Any, Tensor, Tensor, Tensor]:
    """(decoder, encoder outputs, first state, lengths)"""
    _, batch, source, width, hidden, _, feature_width, _ = entry.work.shape
    module: Attention = DotAttention(hidden, scale=hidden**-0.5, backend=entry.backend)
    if entry.work.score == "additive":
        module = AdditiveAttention(hidden, hidden, width, backend=entry.backend)
    elif entry.work.score == "location":
        module = LocationAttention(hidden, hidden, width, filters=feature_width, backend=entry.backend)
    decoder = entry.place(AttentionDecoder(VOCABULARY, hidden // 2, hidden, module, backend=entry.backend))
    if not entry.is_ours:
        decoder = rivals.Decoder(decoder, entry.contestant)
    lengths = ragged_lengths(entry.work).to(entry.device)
    return decoder, entry.random(batch, source, hidden), entry.random(batch, hidden), lengths


def _loss(log_probs: Tensor, targets: Tensor) -> Tensor:
    return nn.functional.nll_loss(log_probs.flatten(0, 1), targets.flatten())


def decoder(entry: Entry) -> Run:
    """Teacher forcing: embedding, GRU, attention, output layer and loss."""
    module, encoded, hidden, lengths = _decoder(entry)
    tokens, targets = torch.randint(VOCABULARY, (2, len(hidden), entry.work.steps), device=entry.device)
    leaves = [encoded, hidden, *module.parameters()]
    return finish(entry, lambda: [module.loss(tokens, targets, encoded, hidden, lengths=lengths)], leaves)


def beam(entry: Entry) -> Run:
    """Every contestant's step runs under the same search, which never meets an end token."""
    module, encoded, hidden, lengths = _decoder(entry)

    def search() -> list[Tensor]:
        state, memory = module.start(encoded, hidden, lengths=lengths)
        step = functools.partial(module.step, memory=memory)
        found = beam_search(
            step,
            state,
            start_token=0,
            end_token=-1,
            max_length=entry.work.steps,
            beam_size=BEAM,
            cuda_graph=entry.graphed,
        )
        return [torch.tensor([hypotheses[0].score for hypotheses in found])]

    return finish(entry, search, [])


def model(entry: Entry) -> Run:
    """The whole textbook model, encoder included."""
    _, batch, source, hidden, _, steps, *_ = entry.work.shape
    ours = entry.place(AttentionEncoderDecoder(100, hidden, VOCABULARY, backend=entry.backend))
    src = entry.random(source, batch, 100, leaf=False)
    targets = torch.randint(VOCABULARY, (steps, batch), device=entry.device)
    run = ours if entry.is_ours else rivals.model(ours, entry.contestant)
    return finish(entry, lambda: [_loss(run(src, steps), targets)], list(ours.parameters()))


def translator(entry: Entry) -> Run:
    """One step of `attn-seq2seq train` with its defaults, optimiser included, on a batch of Tatoeba's sizes."""
    from attn_seq2seq.translator import Settings
    from attn_seq2seq.translator.model import Network
    from attn_seq2seq.translator.trainer import Trainer

    settings = Settings(dropout=0.0)  # so that the contestants' losses can be compared
    network = entry.place(Network(settings, 4000, 3400, entry.backend))
    if not entry.is_ours:
        network.decoder = rivals.Decoder(network.decoder, entry.contestant)
    sentences = torch.randint(4, 3400, (entry.work.shape.batch, 2, entry.work.steps)).tolist()
    lengths = ragged_lengths(entry.work).tolist()
    batch = [(source[:length], target) for (source, target), length in zip(sentences, lengths, strict=True)]
    trainer = Trainer(network, settings)
    return lambda: [trainer.step(0, batch), *(parameter.grad for parameter in network.parameters())]


BUILDERS: dict[str, Callable[[Entry], Run]] = {
    **dict.fromkeys(("step", "loop", "stateless", "host"), attention),
    **{builder.__name__: builder for builder in (decoder, beam, model, translator)},
    **{builder.__name__: builder for builder in (pieces.lstm, pieces.linear, pieces.halves, pieces.heads)},
    "library": accelerated.library,
    "style": accelerated.style,
    "named_step": accelerated.style,
    **dict.fromkeys(("replayed", "replay_host"), replayed.replayed),
    "no_loop": accelerated.no_loop,
    "vocabulary": accelerated.vocabulary,
}


def build(entry: Entry) -> Run:
    torch.manual_seed(0)
    return BUILDERS[entry.work.scope](entry)


@functools.lru_cache(maxsize=1)
def _reference(work: Work, device: torch.device) -> list[Tensor]:
    # Dropout draws other numbers in another dtype, so a user's model is compared with itself, untouched.
    wider = work.dtype == torch.float32 and not work.uses_accelerate
    return build(Entry(work, "eager", device, torch.float64 if wider else torch.float32))()


def check(entry: Entry, results: list[Tensor]) -> float:
    """The largest relative error against the plain formula in higher precision. Raises if it is too large."""
    return compare(entry, results, _reference(entry.work, entry.device))


def compare(entry: Entry, results: list[Tensor], expected: list[Tensor]) -> float:
    sizes = [exact.norm() for exact in expected]
    if entry.work.uses_accelerate and entry.work.training:
        # A bias before a batch norm or a softmax has a gradient of zero, so each is set against the largest gradient.
        largest = max(sizes[1:])
        sizes = [largest if exact.dim() == 1 else size for exact, size in zip(expected, sizes, strict=True)]
    errors = [(got - exact).norm() / size for got, exact, size in zip(results, expected, sizes, strict=True)]
    worst = float(torch.stack([error.cpu().double() for error in errors]).max())
    limit = 1e-3 if entry.dtype == torch.float32 else 0.1
    if not worst <= limit:
        raise AssertionError(f"{entry.contestant} is wrong at {entry.work.name}: relative error {worst:.2g}")
    return worst
