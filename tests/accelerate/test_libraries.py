"""`accelerate` on the installed torchaudio, SpeechBrain and JoeyNMT."""

import copy
import functools
import gc
import pickle
import types
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint
from twins import NAMED, assert_alike, loss_of, our_calls, record_memories, trained, twins

from attn_seq2seq import accelerate
from attn_seq2seq.ops.attention import eager_additive
from benchmarks import libraries
from machine import DEVICE, Ops

B, S, T = 3, 6, 3
_SMALL_TACOTRON = dict.fromkeys(
    ("n_mels", "symbol_embedding_dim", "encoder_embedding_dim", "decoder_rnn_dim", "attention_rnn_dim"), 8
) | {"attention_hidden_dim": 4, "attention_location_n_filter": 3, "prenet_dim": 4, "postnet_embedding_dim": 4}
# name -> (library, builder, the attention's name, a layer that is folded)
DECODERS = {
    "tacotron": (
        "torchaudio",
        functools.partial(libraries.tacotron, **_SMALL_TACOTRON),
        "decoder.attention_layer",
        "v",
    ),
    "location": ("speechbrain", functools.partial(libraries.speechbrain, width=8, scaling=2.0), "attn", "mlp_loc"),
    "content": (
        "speechbrain",
        functools.partial(libraries.speechbrain, cell="lstm", attention="content", width=8, num_layers=2, dropout=0.2),
        "attn",
        "mlp_attn",
    ),
    "bahdanau": (
        "joeynmt",
        functools.partial(libraries.joeynmt, cell="gru", attention="bahdanau", width=8, words=9, hidden_dropout=0.2),
        "attention",
        "energy_layer",
    ),
    "luong": (
        "joeynmt",
        functools.partial(libraries.joeynmt, cell="lstm", attention="luong", width=8, words=9, num_layers=2),
        "attention",
        None,
    ),
}
every_decoder = pytest.mark.parametrize("name", DECODERS)
additive_decoders = pytest.mark.parametrize("name", [name for name, parts in DECODERS.items() if parts[3]])


def build(name, source=S, steps=T, **options):
    library, builder, *_ = DECODERS[name]
    if not libraries.is_installed(library):
        pytest.skip(f"needs {library}")
    model, inputs, run = builder(B, source, steps, **options)
    inputs = [tensor.to(DEVICE).requires_grad_(tensor.dim() == 3 and tensor.is_floating_point()) for tensor in inputs]
    return model.to(DEVICE), inputs, run


def training(inputs, run):
    def program(model):
        given = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in inputs]
        return trained(model, *given, run=run), [tensor.grad for tensor in given]

    return program


@pytest.fixture
def attended(monkeypatch):
    """The memory of each fused step. No test can pass on the library's own attention unnoticed."""
    return record_memories(monkeypatch)


@every_decoder
def test_training_twice_then_inference(backend, name, attended):
    model, inputs, run = build(name)
    models = twins(model, backend)
    for _ in range(2):
        assert_alike(training(inputs, run), *models, atol=1e-4)
    with torch.inference_mode():
        assert_alike(lambda model: run(model.eval(), *inputs), *models)
    assert len(attended) == 3 * T and len(set(map(id, attended))) == 3


@every_decoder
def test_the_gradient_of_the_encoders_outputs_is_written_once(name, monkeypatch):
    monkeypatch.setattr(eager_additive, "_CPU_BLOCK_ELEMENTS", 3000)  # or a block of hidden units has the same size

    def writes(steps):
        model, inputs, run = build(name, source=1001, steps=steps)
        accelerate(model, backend=NAMED)
        loss = loss_of(run(model, *inputs))
        with Ops() as ops:
            loss.backward()
        return ops.sizes.count(B * 1001 * (4 if DECODERS[name][0] == "speechbrain" else 8))

    assert writes(2) == writes(5) > 0


def test_tacotrons_own_inference(attended):
    model, inputs, run = build("tacotron", infer=True)
    with torch.no_grad(), pytest.warns(UserWarning, match="max decoder steps"):
        assert_alike(lambda model: run(model.eval(), *inputs), *twins(model))
    assert len(attended) == T


@pytest.mark.parametrize("name", ["location", "content"])
def test_speechbrains_own_beam_search(name, attended):
    decoder, (_, encoded, lengths), _ = build(name)
    output = libraries.load("speechbrain.nnet.linear").Linear(9, input_size=8)
    searcher = libraries.load("speechbrain.decoders.seq2seq").S2SRNNBeamSearcher(
        nn.Embedding(9, 1), decoder, output, bos_index=0, eos_index=1, min_decode_ratio=0.5,
        max_decode_ratio=1, beam_size=3, return_topk=True, topk=2, using_max_attn_shift=True,
    )  # fmt: skip
    assert_alike(lambda searcher: [searcher.eval()(encoded, lengths) for _ in range(2)], *twins(searcher))
    assert len(attended) > 6 and len(set(map(id, attended))) == 2


@pytest.mark.parametrize("name", ["bahdanau", "luong"])
def test_joeynmts_own_beam_search(name, attended):
    decoder, (_, encoded, hidden, mask), _ = build(name)
    indices = {f"{special}_index": index for index, special in enumerate(("unk", "pad", "bos", "eos"))}
    words = types.SimpleNamespace(**indices, sep_index=None, specials=[], lang_tags=[])
    embedding = libraries.load("joeynmt.embeddings").Embeddings(8, vocab_size=9)
    model = libraries.load("joeynmt.model").Model(nn.Identity(), decoder, embedding, embedding, words, words)
    search = libraries.load("joeynmt.search").beam_search
    with torch.no_grad():
        assert_alike(lambda model: search(model.eval(), 3, encoded, hidden, mask, 6, 1.0, 2)[:2], *twins(model))
    assert attended


@additive_decoders
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.register_forward_hook(lambda _, inputs, output: 3 * output),
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    ],
    ids=["hook", "prune"],
)
def test_a_folded_layer_that_is_not_plain_is_called(name, when, change, attended):
    plain, inputs, run = build(name)
    fast, folded = copy.deepcopy(plain), ".".join(DECODERS[name][2:])
    actions = [functools.partial(accelerate, backend=NAMED), lambda model: change(model.get_submodule(folded))]
    actions[1](plain)
    for action in actions if when == "after" else reversed(actions):
        action(fast)
    assert_alike(training(inputs, run), plain, fast, atol=1e-4)
    assert not attended


@every_decoder
def test_a_subclass_of_the_attention_is_left_alone(name):
    model, where = build(name)[0], DECODERS[name][2]
    assert where in accelerate(copy.deepcopy(model))
    attention = model.get_submodule(where)
    attention.__class__ = type(type(attention).__name__, (type(attention),), {})
    assert where not in accelerate(model)


@every_decoder
def test_autocast(name, attended):
    model, inputs, run = build(name)
    if name in ("tacotron", "luong") and DEVICE.type == "cpu" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("this processor has no bf16 nn.LSTM")
    assert_alike(
        torch.autocast(DEVICE.type, torch.bfloat16)(lambda model: run(model, *inputs)), *twins(model), 0.1, 0.1
    )
    assert attended


@every_decoder
def test_updates_checkpointing_and_pickling(name):
    model, inputs, run = build(name)

    def program(model):
        model = pickle.loads(pickle.dumps(model))
        optimiser = torch.optim.SGD(model.parameters(), lr=0.001, fused=True)
        trained(model, *inputs, run=run)
        optimiser.step()
        return trained(model, *inputs, run=functools.partial(checkpoint, run, use_reentrant=False))

    assert_alike(program, *twins(model), atol=1e-3, rtol=1e-3, ours=["attention", "linear"])


@pytest.mark.parametrize("name", ["location", "content", "bahdanau", "luong"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_a_batch_lives_no_longer_than_in_the_untouched_model(name, mode):
    def survives(model):
        given = [tensor.detach().clone() for tensor in inputs]
        encoded = weakref.ref(given[1].untyped_storage())
        with mode():
            outputs = run(model, *given)
            if torch.is_grad_enabled():
                loss_of(outputs).backward()
        del given
        return encoded() is not None

    model, inputs, run = build(name)
    gc.disable()
    try:
        with our_calls() as counts:
            assert [survives(each) for each in twins(model)] == [False, False]
        assert counts["attention"] == T
    finally:
        gc.enable()


def test_an_empty_source_gives_zeros_for_nan(attended):
    model, (*inputs, mask), run = build("bahdanau")
    mask[1] = False
    plain, fast = (run(each.eval(), *inputs, mask)[1] for each in twins(model))
    assert plain[1].isnan().all() and not fast[1].any() and len(attended) == T
    torch.testing.assert_close(fast[::2], plain[::2])


def test_torch_compile_runs_the_librarys_code():
    model, inputs, run = build("location", steps=1)
    plain, fast = twins(model)
    fast.compile(backend="eager")
    assert_alike(training(inputs, run), plain, fast, ours=())
