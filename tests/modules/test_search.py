import functools
import itertools
import math
from unittest import mock

import numpy as np
import pytest
import torch

from attn_seq2seq import search
from attn_seq2seq.search import beam_search, greedy_search
from machine import DEVICE
from plain_models import assert_same, decoder_inputs, make_decoder, plain_decoder

END, A, B, START = range(4)
TOKENS = {"start_token": START, "end_token": END}


def from_table(table, default=(-math.inf,) * 3):
    """A step function whose log-probabilities of (END, A, B) are looked up by the text so far."""

    def step(tokens, codes):
        codes = codes * 10 + tokens
        texts = [[str(code)[1:].replace("1", "a").replace("2", "b") for code in row] for row in codes.tolist()]
        return torch.tensor([[table.get(text, default) for text in row] for row in texts]), codes, None

    return step, torch.zeros(1, dtype=torch.int64)


def decode(decoder, encoded, hidden, lengths, search_function=beam_search, **options):
    state, memory = decoder.start(encoded, hidden, lengths=lengths)
    return search_function(functools.partial(decoder.step, memory=memory), state, **TOKENS, **options)


def rescore(decoder, tokens, encoded, hidden, lengths):
    tokens = torch.tensor([[START, *tokens]], device=DEVICE)
    with torch.no_grad():
        log_probs, weights = plain_decoder(decoder, tokens[:, :-1], encoded[None], hidden[None], lengths[None])
    return log_probs[0].gather(1, tokens[0, 1:, None]).sum().item(), weights[0].cpu()


@pytest.mark.parametrize(("penalty", "best"), [(1.0, [B, B, B, END]), (0.0, [A, END])])
def test_a_longer_hypothesis_can_win_after_a_shorter_has_ended(penalty, best):
    table = {
        "": (-9, -0.5, -0.6),
        "a": (-0.5, -9, -9),
        "b": (-9, -9, -0.45),
        "bb": (-9, -9, -0.1),
        "bbb": (-0.05, -9, -9),
    }
    ((first, second),) = beam_search(
        *from_table(table), **TOKENS, max_length=9, beam_size=2, n_best=2, length_penalty=penalty
    )
    assert first.tokens == best
    assert sorted([first.log_probability, second.log_probability]) == pytest.approx([-1.2, -1.0])
    assert first.score == pytest.approx(-0.3 if penalty else -1.0)


def test_an_early_end_and_a_beam_wider_than_the_vocabulary():
    table = {"": (-0.1, -2, -math.inf), "a": (-1, -math.inf, -math.inf)}
    (found,) = beam_search(*from_table(table), **TOKENS, max_length=5, beam_size=8, n_best=8)
    assert [hypothesis.tokens for hypothesis in found] == [[END], [A, END]]


def test_without_an_end_token_the_best_unfinished_hypothesis_is_returned():
    (found,) = beam_search(*from_table({}, (-math.inf, -2, -1)), **TOKENS, max_length=3, beam_size=2)
    assert [(hypothesis.tokens, hypothesis.score) for hypothesis in found] == [([B, B, B], -1)]


@pytest.mark.parametrize("penalty", [0.0, 0.7, 1.0])
def test_a_wide_beam_agrees_with_exhaustive_search(penalty):
    texts = ["".join(letters) for size in range(4) for letters in itertools.product("ab", repeat=size)]
    table = {text: torch.randn(3).log_softmax(0).tolist() for text in texts}
    scores = {}
    for text in texts:
        tokens = (*(" ab".index(letter) for letter in text), END)
        scores[tokens] = sum(table[text[:at]][token] for at, token in enumerate(tokens)) / len(tokens) ** penalty
    (found,) = beam_search(*from_table(table), **TOKENS, max_length=4, beam_size=31, n_best=15, length_penalty=penalty)
    assert [tuple(hypothesis.tokens) for hypothesis in found] == sorted(scores, key=scores.get, reverse=True)
    assert [hypothesis.score for hypothesis in found] == pytest.approx(sorted(scores.values(), reverse=True), abs=1e-5)


@pytest.mark.parametrize("can_end", [True, False])
@pytest.mark.parametrize("ngram_size", [0, 1, 2, 3, 10**9])
@pytest.mark.parametrize("min_length", [0, 1, 3, 9])
def test_the_options_agree_with_exhaustive_search(min_length, ngram_size, can_end):
    texts = ["".join(letters) for size in range(6) for letters in itertools.product("ab", repeat=size)]
    table = {text: torch.randn(3).log_softmax(0).tolist() for text in texts}
    for row in () if can_end else table.values():
        row[END] = -math.inf

    def is_allowed(tokens):
        ngrams = [tokens[at : at + ngram_size] for at in range(len(tokens) - ngram_size + 1)] if ngram_size else []
        return len(set(ngrams)) == len(ngrams) and (tokens[-1] != END or (can_end and len(tokens) > min_length))

    def extend(tokens, total):
        """[(tokens, log-probability)] of all that follow, and the one that greedy search finds."""
        row = table.get("".join(" ab"[token] for token in tokens))  # None after the end, or at the limit
        options = [token for token in (END, A, B) if row and is_allowed((*tokens, token))]
        if not options:
            return [(tokens, total)], tokens
        found = {token: extend((*tokens, token), total + row[token]) for token in options}
        return [leaf for leaves, _ in found.values() for leaf in leaves], found[max(options, key=row.__getitem__)][1]

    wanted, greedy = extend((), 0.0)
    wanted.sort(key=lambda leaf: (leaf[0][-1] != END, -leaf[1] / len(leaf[0])))
    options = TOKENS | {"max_length": 6, "min_length": min_length, "no_repeat_ngram_size": ngram_size}
    (found,) = beam_search(*from_table(table), **options, beam_size=127, n_best=127)
    assert [tuple(hypothesis.tokens) for hypothesis in found] == [tokens for tokens, _ in wanted]
    assert [each.log_probability for each in found] == pytest.approx([total for _, total in wanted], abs=1e-5)
    assert tuple(greedy_search(*from_table(table), **options)[0].tokens) == greedy


def test_a_hypothesis_whose_only_first_token_is_forbidden_is_empty():
    (found,) = greedy_search(*from_table({"": (0, -math.inf, -math.inf)}), **TOKENS, max_length=3, min_length=1)
    assert found[:3] == ([], 0, 0)


def from_matrix(log_probs):
    return lambda tokens, state: (log_probs[tokens], state, None), torch.zeros(2)


def test_sums_stay_in_fp32_whatever_the_default_dtype():
    def run():
        return beam_search(*from_matrix(log_probs), start_token=0, end_token=-1, max_length=300, n_best=5)

    log_probs = (torch.randn(50, 50) / 10).log_softmax(1).half()
    wanted = run()
    torch.set_default_dtype(torch.float16)
    try:
        assert run() == wanted
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_numbers_of_any_kind_and_a_start_token_for_each_source(kind):
    step = from_matrix(torch.eye(4).roll(1, 1).log())
    found = greedy_search(*step, start_token=kind([0, 2]), end_token=-1, max_length=kind([1, 3]))
    assert [hypothesis.tokens for hypothesis in found] == [[1], [3, 0, 1]]
    found = greedy_search(*step, start_token=kind([1])[0], end_token=kind([3])[0], max_length=kind([5])[0])
    assert [hypothesis.tokens for hypothesis in found] == [[2, 3]] * 2


def test_an_end_token_outside_the_vocabulary(recwarn):
    step, options = from_matrix(torch.zeros(4, 4)), {"start_token": 0, "max_length": 3, "min_length": 1}
    assert len(beam_search(*step, end_token=-1, **options)[0][0].tokens) == 3 and not recwarn.list
    beam_search(*step, end_token=4, **options)
    (warning,) = recwarn.list
    assert "end_token is 4, but the vocabulary has 4" in str(warning.message) and warning.filename == __file__


@pytest.mark.parametrize("kind", ["general", "coverage", "location"])
def test_state_follows_the_parents(backend, kind):
    decoder, (_, *source) = make_decoder(kind, backend), decoder_inputs()
    for parameter in decoder.parameters():
        parameter.detach().mul_(3)
    decoder.output.bias.detach()[END] -= 3
    with mock.patch.object(search, "_best", wraps=search._best) as best:
        results = decode(decoder, *source, max_length=5, beam_size=3, n_best=3)
    assert any((record.parents.cpu() != torch.arange(3)).any() for record in best.call_args.args[1][1:]), (
        "no hypothesis changed places"
    )
    for index, hypotheses in enumerate(results):
        assert len({tuple(hypothesis.tokens) for hypothesis in hypotheses}) == 3
        for hypothesis in hypotheses:
            log_probability, weights = rescore(decoder, hypothesis.tokens, *(tensor[index] for tensor in source))
            assert hypothesis.log_probability == pytest.approx(log_probability, abs=1e-4)
            assert END not in hypothesis.tokens[:-1]
            assert_same(hypothesis.alignment, weights)


@pytest.mark.parametrize("check_every", [1, 4])
def test_a_source_gets_the_same_list_alone_and_beside_a_long_one(check_every):
    decoder, (_, encoded, hidden, lengths) = make_decoder("location"), decoder_inputs(source=9)
    options = {"beam_size": 3, "n_best": 3}
    beside = decode(decoder, encoded, hidden, lengths, max_length=[12, 5], check_every=check_every, **options)[1]
    alone = decode(decoder, encoded[1:, :2], hidden[1:], lengths[1:], max_length=5, **options)[0]
    assert [found.tokens for found in beside] == [found.tokens for found in alone]
    assert [found.score for found in beside] == pytest.approx([found.score for found in alone], abs=1e-5)


def test_greedy_takes_the_likeliest_token_at_each_step():
    table = {"": (-3, -0.5, -0.6), "a": (-2, -3, -1.9), "ab": (-1, -3, -3), "b": (-0.1, -3, -3)}
    (found,) = greedy_search(*from_table(table), **TOKENS, max_length=9)
    assert (found.tokens, found.log_probability) == ([A, B, END], pytest.approx(-3.4))


def test_the_search_stops_at_the_first_look_after_all_have_ended():
    step, state = from_table({"": (-0.1, -9, -9)})
    step = mock.Mock(wraps=step)
    assert greedy_search(step, state, **TOKENS, max_length=50, check_every=4)[0].tokens == [END]
    assert step.call_count == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_length": 0}, "max_length must be"),
        ({"max_length": [2, 2]}, "max_length must be"),
        ({"max_length": 2.5}, "max_length must be one whole number"),
        ({"max_length": 2, "min_length": -1}, "must be 0 or more"),
        ({"max_length": 2, "no_repeat_ngram_size": -1}, "must be 0 or more"),
        ({"max_length": 2, "n_best": 6}, "n_best <= beam_size"),
        ({"max_length": 2, "cuda_graph": True}, "needs the state on a CUDA device"),
        ({"max_length": 2}, "NaN"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        beam_search(*from_table({}, (math.nan,) * 3), **TOKENS, **options)


@pytest.mark.gpu
def test_a_thousand_graphed_searches_neither_grow_nor_stall(monkeypatch):
    decoder, (_, *source) = make_decoder("general", "triton"), decoder_inputs()
    wanted = decode(decoder, *source, max_length=3)
    for _ in range(3):
        decode(decoder, *source, max_length=3, cuda_graph=True)
    before = torch.cuda.memory_stats()
    monkeypatch.setattr(torch.cuda, "synchronize", None)
    for _ in range(1000):
        found = decode(decoder, *source, max_length=3, cuda_graph=True)
    after = torch.cuda.memory_stats()
    assert_same(found, wanted)
    for count in ("reserved_bytes.all.current", "num_device_alloc", "num_device_free"):
        assert after[count] == before[count], count
