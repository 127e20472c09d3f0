"""`cuda_graph=True` on the package's own decoders, and on search."""

import copy
import functools
import gc
import io
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from attn_seq2seq.nn import AttentionEncoderDecoder
from attn_seq2seq.replay import WholeGraph, capture
from attn_seq2seq.search import beam_search, greedy_search
from machine import DEVICE, slow
from plain_models import KINDS, assert_same, decoder_inputs, make_decoder, plain_decoder, textbook_loop, with_gradients

TOKENS = {"start_token": 3, "end_token": 0}


def twins(kind, backend="eager", **options):
    """(with graphs, without)"""
    graphed = make_decoder(kind, backend, cuda_graph=True, **options)
    plain = make_decoder(kind, backend, **options)
    plain.load_state_dict(graphed.state_dict())
    return graphed, plain


def teacher_forced(decoder, tokens, encoded, hidden, lengths):
    torch.manual_seed(1)
    return with_gradients(decoder(tokens, encoded, hidden.requires_grad_(), lengths=lengths), decoder, hidden)


@pytest.mark.parametrize("input_feeding", [True, False])
@pytest.mark.parametrize("kind", ["none", *KINDS])
def test_a_decoder_trains_as_plain_pytorch_does(graphs, kind, input_feeding):
    decoder = make_decoder(kind, "eager", cuda_graph=True, input_feeding=input_feeding)
    for _ in range(2):
        _, _, hidden, _ = given = decoder_inputs(steps=4)
        assert_same(teacher_forced(decoder, *given), with_gradients(plain_decoder(decoder, *given), decoder, hidden))
    assert graphs.replays == 16


@pytest.mark.parametrize("kind", ["location", slow("general"), slow("coverage")])
def test_a_decoder_with_dropout_on_each_backend(graphs, backend, kind):
    graphed, plain = twins(kind, backend, dropout=0.3)
    for _ in range(2):
        given = decoder_inputs(source=3)
        assert_same(teacher_forced(graphed, *given), teacher_forced(plain, *given))
    assert graphs.replays == 12
    assert any("attention_backward" in kernels for kernels in graphs.kernels) == (backend != "eager")


@pytest.mark.parametrize("kind", ["general", "location"])
def test_a_decoder_under_autocast(graphs, kind):
    graphed, plain = twins(kind)
    for _ in range(2):
        tokens, encoded, hidden, lengths = decoder_inputs()
        with torch.autocast(DEVICE.type, torch.bfloat16):
            found = [decoder(tokens, encoded, hidden, lengths=lengths) for decoder in (graphed, plain)]
        torch.testing.assert_close(*map(with_gradients, found, (graphed, plain)), atol=0.03, rtol=0.03)
    assert graphs.replays == 12


@pytest.mark.parametrize("lengths", [None, [5, 2]])
def test_the_textbook_model(graphs, lengths):
    model = AttentionEncoderDecoder(3, 8, 5, scale=0.5, backend="eager", cuda_graph=True).to(DEVICE)
    plain = copy.deepcopy(model)
    plain.cuda_graph = False
    for _ in range(2):
        src = torch.randn(5, 2, 3, device=DEVICE)
        wanted = textbook_loop(plain, src, 4) if lengths is None else plain(src, 4, lengths)
        assert_same(with_gradients([model(src, 4, lengths)], model), with_gradients([wanted], plain))
    assert graphs.replays == 16


def test_the_option_changes_nothing_on_a_cpu():
    decoder = make_decoder("location", "eager", device="cpu", cuda_graph=True)
    _, _, hidden, _ = given = decoder_inputs(device="cpu")
    assert_same(teacher_forced(decoder, *given), with_gradients(plain_decoder(decoder, *given), decoder, hidden))
    assert (decoder.replayer.captures, decoder.replayer.nbytes) == (0, 0)


def test_a_pickle_from_before_the_option_loads_and_can_be_given_it(graphs):
    decoder, given = make_decoder("dot", "eager"), decoder_inputs()
    del decoder.cuda_graph
    torch.save(decoder, stored := io.BytesIO())
    assert b"cuda_graph" not in stored.getvalue() and b"replay" not in stored.getvalue()
    loaded = torch.load(io.BytesIO(stored.getvalue()), weights_only=False)
    wanted = teacher_forced(loaded, *given)
    assert graphs.captures == 0
    loaded.cuda_graph = True
    assert_same(teacher_forced(loaded, *given), wanted)
    assert graphs.replays == 6


def test_a_dropped_decoder_is_freed_with_its_graphs_at_once(graphs):
    decoder = make_decoder("location", "eager", cuda_graph=True)
    teacher_forced(decoder, *decoder_inputs())
    (workspace,) = decoder.replayer._workspaces.values()
    graph = next(iter(workspace.graphs.values()))
    watched = [weakref.ref(part) for part in (decoder, workspace, graph, graph.run.stash.untyped_storage())]
    watched.append(weakref.ref(decoder.combine.weight.untyped_storage()))
    gc.disable()
    try:
        del decoder, workspace, graph
        assert [reference() for reference in watched] == [None] * 5
    finally:
        gc.enable()


@pytest.mark.parametrize("path", ["cell", "combine", "dropout", "attention", "attention.query"])
def test_a_hooked_layer_is_called_with_one_warning(graphs, path):
    decoder, calls = make_decoder("additive", "eager", cuda_graph=True), []
    decoder.get_submodule(path).register_forward_hook(lambda *_: calls.append(path))
    with pytest.warns(RuntimeWarning, match=f"its {path} has hooks") as caught:
        for _ in range(2):
            teacher_forced(decoder, *decoder_inputs())
    assert len(caught) == 1 and len(calls) >= 6 and graphs.captures == 0


def test_steps_by_hand_with_some_checkpointed_and_some_in_eval(graphs):
    def run(decoder):
        torch.manual_seed(1)
        state, memory = decoder.train().start(encoded, hidden, lengths=lengths)
        outputs = []
        for at, token in enumerate(tokens.T):
            decoder.train(at != 4)
            step = functools.partial(checkpoint, decoder.step, use_reentrant=False) if at == 2 else decoder.step
            log_probs, state, _ = step(token, state, memory)
            outputs.append(log_probs)
        decoder.train()
        return with_gradients(outputs, decoder)

    graphed, plain = twins("coverage", dropout=0.3)
    tokens, encoded, hidden, lengths = decoder_inputs(steps=6)
    assert_same(run(graphed), run(plain))
    assert graphs.replays == 8


@torch.no_grad()
def test_keys_that_are_edited_between_steps_are_an_error_as_without_graphs(graphs):
    decoder = make_decoder("dot", "eager", cuda_graph=True)
    tokens, encoded, hidden, _ = decoder_inputs()
    state, memory = decoder.start(encoded, hidden)
    decoder.step(tokens[:, 0], state, memory)
    encoded.neg_()
    with pytest.raises(RuntimeError, match="edited in place"):
        decoder.step(tokens[:, 0], state, memory)
    assert graphs.replays == 1


@pytest.mark.slow
def test_a_decoder_with_the_option_compiles_whole(graphs):
    graphed, plain = twins("coverage")
    given = decoder_inputs()
    compiled = torch.compile(graphed, backend="aot_eager", fullgraph=True)
    assert_same(teacher_forced(compiled, *given), teacher_forced(plain, *given))
    assert graphs.captures == 0


@torch.no_grad()
def test_inside_the_users_own_capture_there_is_no_graph_of_ours(graphs):
    graphed, plain = twins("location")
    tokens, encoded, hidden, lengths = decoder_inputs()
    graphed(tokens, encoded, hidden, lengths=lengths)
    before = graphed.replayer.captures, graphed.replayer.replays
    with graphs.capture(DEVICE) as graph:
        results = graphed(tokens, encoded, hidden, lengths=lengths)
    encoded.normal_()
    graph.replay()
    assert_same(results, plain(tokens, encoded, hidden, lengths=lengths))
    assert (graphed.replayer.captures, graphed.replayer.replays) == before


def test_a_whole_function_is_replayed_on_its_own_inputs(graphs):
    x = torch.ones(3, device=DEVICE)
    replay = WholeGraph(lambda: x * 2, x.device)
    x.fill_(4)
    assert replay().tolist() == [8, 8, 8] and graphs.replays == 1


# Search.


def decode(decoder, encoded, hidden, lengths, search=beam_search, **options):
    state, memory = decoder.start(encoded, hidden, lengths=lengths)
    return search(functools.partial(decoder.step, memory=memory), state, **TOKENS, **options)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("general", {"n_best": 3, "min_length": 5, "no_repeat_ngram_size": 2}),
        ("location", {"n_best": 3, "min_length": 5}),
        ("none", {"search": greedy_search, "min_length": 5}),
    ],
)
@pytest.mark.parametrize("decoder_has_graphs", [False, True])
def test_a_graphed_search_finds_the_same(graphs, kind, options, decoder_has_graphs):
    graphed, plain = twins(kind)
    _, *source = decoder_inputs()
    found = decode(graphed if decoder_has_graphs else plain, *source, max_length=6, cuda_graph=True, **options)
    assert_same(found, decode(plain, *source, max_length=6, **options))
    assert graphs.replays == 5 + decoder_has_graphs


def test_a_graphed_search_on_each_backend_twice_over_one_memory(graphs, backend):
    decoder, (_, encoded, hidden, lengths) = make_decoder("additive", backend), decoder_inputs(source=3)
    state, memory = decoder.start(encoded, hidden, lengths=lengths)
    step = functools.partial(decoder.step, memory=memory)
    search = functools.partial(beam_search, step, state, **TOKENS, max_length=3, min_length=3, beam_size=2)
    wanted = search()
    for _ in range(2):
        assert_same(search(cuda_graph=True), wanted)
    assert graphs.replays == 4


def test_a_search_replays_its_decoders_own_graphs_from_call_to_call(graphs):
    graphed, plain = twins("location")
    for _ in range(3):
        _, *source = decoder_inputs()
        assert_same(*[decode(decoder, *source, max_length=5, min_length=5) for decoder in (graphed, plain)])
    assert graphed.replayer.replays == 15 and graphed.replayer.captures <= 3


def test_searches_capture_at_each_call_in_one_pool(graphs):
    decoder, (_, *source) = make_decoder("dot", "eager"), decoder_inputs()
    for _ in range(4):
        decode(decoder, *source, max_length=3, min_length=3, cuda_graph=True)
    assert graphs.captures == 1 + 4
    assert [len(pools) for pools in capture._idle_pools.values()] == [1]


def test_a_state_whose_nesting_settles_late(graphs):
    def step(tokens, state):
        total = sum(part for part in state if part is not None) + table[tokens]
        return total.log_softmax(-1), (total.tanh(), state[0], state[1]), None

    table, start = torch.randn(4, 4, device=DEVICE), torch.randn(2, 4, device=DEVICE)
    search = functools.partial(beam_search, step, (start, None, None), **TOKENS, max_length=6, min_length=6)
    assert_same(search(cuda_graph=True), search())
    assert graphs.replays == 5


def test_a_search_whose_step_syncs_runs_without_a_graph(graphs):
    def step(tokens, state):
        return (table[tokens] + float(state.sum())).log_softmax(-1), state + 1, None

    table = torch.randn(4, 4, device=DEVICE)
    search = functools.partial(beam_search, step, torch.zeros(2, device=DEVICE), **TOKENS, max_length=5, min_length=5)
    with pytest.warns(RuntimeWarning, match="search's step runs without a CUDA graph, since it waits") as caught:
        assert_same(search(cuda_graph=True), search())
    assert len(caught) == 1 and graphs.captures == 0
