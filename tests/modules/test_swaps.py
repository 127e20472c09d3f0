"""The snippets of docs/swaps.md, against the formula that each library computes."""

import re
from collections import OrderedDict

import pytest
import torch
from plain_models import assert_same, with_gradients
from torch import nn

from machine import DEVICE, ROOT

H, K = 8, 6


@pytest.fixture
def swap(backend, monkeypatch):
    """Gives a section's (start, step)."""
    monkeypatch.setenv("ATTN_SEQ2SEQ_BACKEND", backend)
    page = (ROOT / "docs" / "swaps.md").read_text(encoding="utf-8")

    def load(title):
        names = {}
        for text in (page, page.split(f"## {title}\n")[1]):  # the imports, then the section
            exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], names)
        return names["start"], names["step"]

    return load


@pytest.fixture
def data():
    """(encoder outputs, state, lengths, padding)"""
    lengths = torch.tensor([5, 2, 4], device=DEVICE)
    encoded, state = (torch.randn(size, device=DEVICE, requires_grad=True) for size in ((3, 5, H), (3, H)))
    return encoded, state, lengths, torch.arange(5, device=DEVICE) >= lengths[:, None]


def module(**members):
    made = nn.Module()
    for name, member in members.items():
        setattr(made, name, member)
    return made.to(DEVICE)


def unbiased(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


def weigh(scores, padding, encoded):
    weights = scores.masked_fill(padding, -torch.inf).softmax(-1)
    return torch.einsum("bs,bsh->bh", weights, encoded), weights


def compare(got, wanted, attn, data):
    assert_same(*(with_gradients(outputs, attn, *data[:2]) for outputs in (got, wanted)))


def test_pytorch_tutorial(swap, data):
    (start, step), (encoded, state, _, padding) = swap("PyTorch tutorial"), data
    attn, query = module(Wa=nn.Linear(H, H), Ua=nn.Linear(H, H), Va=nn.Linear(H, 1)), state[:, None]
    wanted = weigh(attn.Va((attn.Wa(query) + attn.Ua(encoded)).tanh())[..., 0], padding & False, encoded)
    compare(step(attn, start(attn, encoded), query), [part[:, None] for part in wanted], attn, data)


def test_joeynmt(swap, data):
    (start, step), (encoded, state, _, padding) = swap("JoeyNMT"), data
    attn = module(key_layer=unbiased(H, K), query_layer=unbiased(H, K), energy_layer=unbiased(K, 1))
    scores = attn.energy_layer((attn.query_layer(state)[:, None] + attn.key_layer(encoded)).tanh())[..., 0]
    got = step(attn, start(attn, encoded, ~padding[:, None]), state[:, None])
    compare(got, [part[:, None] for part in weigh(scores, padding, encoded)], attn, data)


@pytest.mark.parametrize("kind", ["dot", "general", "mlp"])
def test_opennmt(swap, data, kind):
    (start, step), (encoded, state, lengths, padding) = swap("OpenNMT-py"), data
    members = {
        "general": {"linear_in": unbiased(H, H)},
        "mlp": {"linear_context": unbiased(H, H), "linear_query": nn.Linear(H, H), "v": unbiased(H, 1)},
    }
    attn = module(attn_type=kind, linear_out=nn.Linear(2 * H, H, bias=kind == "mlp"), **members.get(kind, {}))
    if kind == "mlp":
        scores = attn.v((attn.linear_query(state)[:, None] + attn.linear_context(encoded)).tanh())[..., 0]
    else:
        scores = torch.einsum("bh,bsh->bs", attn.linear_in(state) if kind == "general" else state, encoded)
    context, weights = weigh(scores, padding, encoded)
    output = attn.linear_out(torch.cat((context, state), 1))
    compare(
        step(attn, start(attn, encoded, lengths), state),
        [output if kind == "mlp" else output.tanh(), weights],
        attn,
        data,
    )


def test_fairseq(swap, data):
    (start, step), (encoded, state, _, padding) = swap("fairseq"), data
    attn = module(input_proj=unbiased(H, H), output_proj=unbiased(2 * H, H))
    context, weights = weigh(torch.einsum("bh,bsh->bs", attn.input_proj(state), encoded), padding, encoded)
    got = step(attn, start(attn, encoded.transpose(0, 1).contiguous(), padding.T.contiguous()), state)
    compare(got, [attn.output_proj(torch.cat((context, state), 1)).tanh(), weights.T], attn, data)


def test_speechbrain(swap, data):
    (start, step), (encoded, state, lengths, padding) = swap("SpeechBrain"), data
    attn = module(
        mlp_enc=nn.Linear(H, K),
        mlp_dec=nn.Linear(H, K),
        conv_loc=nn.Conv1d(1, 10, 5, padding=2, bias=False),
        mlp_loc=nn.Linear(10, K),
        mlp_attn=unbiased(K, 1),
        mlp_out=nn.Linear(H, 4),
        scaling=2.0,
    )
    previous = ~padding / lengths[:, None]
    total = attn.mlp_enc(encoded) + attn.mlp_dec(state)[:, None] + attn.mlp_loc(attn.conv_loc(previous[:, None]).mT)
    context, weights = weigh(attn.mlp_attn(total.tanh())[..., 0] * attn.scaling, padding, encoded)
    compare(step(attn, start(attn, encoded, lengths), state, previous), [attn.mlp_out(context), weights], attn, data)


def test_tacotron(swap, data):
    def wrapped(inputs, outputs):
        return nn.Sequential(OrderedDict(linear_layer=unbiased(inputs, outputs)))

    (start, step), (encoded, state, _, padding) = swap("Tacotron 2"), data
    location = module(location_conv=nn.Conv1d(2, 32, 31, padding=15, bias=False), location_dense=wrapped(32, K))
    attn = module(query_layer=wrapped(H, K), memory_layer=wrapped(H, K), v=wrapped(K, 1), location_layer=location)
    seen = torch.rand(3, 2, 5, device=DEVICE)
    total = attn.query_layer(state)[:, None] + location.location_dense(location.location_conv(seen).mT)
    wanted = weigh(attn.v((total + attn.memory_layer(encoded)).tanh())[..., 0], padding, encoded)
    compare(step(attn, start(attn, encoded, padding), state, seen), wanted, attn, data)
