"""The recipes of docs/swaps.md, against the formula that each library computes."""

import re
from collections import OrderedDict
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from machine import DEVICE, ROOT
from plain_models import assert_same, with_gradients

B, S, H, K, STEPS = 3, 5, 8, 6, 2
PAGE = (ROOT / "docs" / "swaps.md").read_text(encoding="utf-8")


class Recipe:
    """Its two parts, run among the variables that the library has at those places."""

    def __init__(self, title):
        imports, code = (
            re.search(rf"## {re.escape(heading)}\n.*?```python\n(.*?)```", PAGE, re.DOTALL)[1]
            for heading in ("Recipes", title)
        )
        self._start, self._step = code.split("\n\n")
        self.names = {}
        exec(imports, self.names)

    def start(self, /, **names):
        self.names.update(names)
        exec(self._start, self.names)

    def step(self, results, /, **names):
        self.names.update(names)
        exec(self._step, self.names)
        return eval(f"[{results}]", self.names)


@pytest.fixture
def data(backend, monkeypatch):
    monkeypatch.setenv("ATTN_SEQ2SEQ_BACKEND", backend)
    lengths = torch.tensor([S, 2, 4], device=DEVICE)
    encoded, states = (torch.randn(size, device=DEVICE, requires_grad=True) for size in ((B, S, H), (STEPS, B, H)))
    padding = torch.arange(S, device=DEVICE) >= lengths[:, None]
    return SimpleNamespace(encoded=encoded, states=states, lengths=lengths, padding=padding)


def module(**members):
    made = nn.Module()
    for name, member in members.items():
        setattr(made, name, member)
    return made.to(DEVICE)


def unbiased(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


def wrapped(layer):
    return nn.Sequential(OrderedDict(linear_layer=layer))


def weigh(scores, padding, encoded):
    weights = scores.masked_fill(padding, -torch.inf).softmax(-1)
    return [torch.einsum("bs,bsh->bh", weights, encoded), weights]


def energies(energy, query, *terms, activation=torch.tanh):
    return energy(activation(query[:, None] + sum(terms)))[..., 0]


def compare(got, wanted, attn, data):
    assert_same(*(with_gradients(outputs, attn, data.encoded, data.states) for outputs in (got, wanted)))


def test_pytorch_tutorial(data):
    recipe, got, wanted = Recipe("PyTorch tutorial"), [], []
    attn = module(Wa=nn.Linear(H, H), Ua=nn.Linear(H, H), Va=nn.Linear(H, 1))
    recipe.start(self=module(attention=attn), encoder_outputs=data.encoded)
    for state in data.states:
        got += recipe.step("context, attn_weights", query=state[:, None])
        scores = energies(attn.Va, attn.Wa(state), attn.Ua(data.encoded))
        wanted += [part[:, None] for part in weigh(scores, data.padding & False, data.encoded)]
    compare(got, wanted, attn, data)


@pytest.mark.parametrize("kind", ["dot", "general", "mlp"])
def test_opennmt(data, kind):
    recipe, got, wanted = Recipe("OpenNMT-py"), [], []
    members = {
        "general": {"linear_in": unbiased(H, H)},
        "mlp": {"linear_context": unbiased(H, H), "linear_query": nn.Linear(H, H), "v": unbiased(H, 1)},
    }
    attn = module(attn_type=kind, linear_out=nn.Linear(2 * H, H, bias=kind == "mlp"), **members.get(kind, {}))
    recipe.start(self=module(attn=attn), enc_out=data.encoded, src_len=data.lengths)
    for state in data.states:
        got += recipe.step("dec_out, p_attn", rnn_out=state)
        if kind == "mlp":
            scores = energies(attn.v, attn.linear_query(state), attn.linear_context(data.encoded))
        else:
            scores = torch.einsum("bh,bsh->bs", attn.linear_in(state) if kind == "general" else state, data.encoded)
        context, weights = weigh(scores, data.padding, data.encoded)
        output = attn.linear_out(torch.cat((context, state), 1))
        wanted += [output if kind == "mlp" else output.tanh(), weights]
    compare(got, wanted, attn, data)


def test_fairseq(data):
    recipe, got, wanted = Recipe("fairseq"), [], []
    attn = module(input_proj=unbiased(H, H), output_proj=unbiased(2 * H, H))
    time_first, padding = data.encoded.transpose(0, 1).contiguous(), data.padding.T.contiguous()
    recipe.start(self=module(attention=attn), encoder_outs=time_first, encoder_padding_mask=padding)
    scores = time_first.new_zeros(S, STEPS, B)
    for j, state in enumerate(data.states):
        got += recipe.step("out, attn_scores[:, j].clone()", hidden=state, j=j, attn_scores=scores)
        dots = torch.einsum("bh,bsh->bs", attn.input_proj(state), data.encoded)
        context, weights = weigh(dots, data.padding, data.encoded)
        wanted += [attn.output_proj(torch.cat((context, state), 1)).tanh(), weights.T]
    compare(got, wanted, attn, data)


def test_nvidias_tacotron(data):
    recipe, got, wanted = Recipe("NVIDIA's Tacotron 2"), [], []
    location = module(
        location_conv=nn.Conv1d(2, 32, 31, padding=15, bias=False), location_dense=wrapped(unbiased(32, K))
    )
    attn = module(query_layer=wrapped(unbiased(H, K)), memory_layer=wrapped(unbiased(H, K)), v=wrapped(unbiased(K, 1)))
    attn.location_layer = location
    decoder = module(attention_layer=attn, processed_memory=attn.memory_layer(data.encoded))
    recipe.start(self=decoder, memory=data.encoded, mask=data.padding)
    for decoder.attention_hidden in data.states:
        seen = torch.rand(B, 2, S, device=DEVICE)
        got += recipe.step("self.attention_context, self.attention_weights", attention_weights_cat=seen)
        terms = location.location_dense(location.location_conv(seen).mT), attn.memory_layer(data.encoded)
        wanted += weigh(
            energies(attn.v, attn.query_layer(decoder.attention_hidden), *terms), data.padding, data.encoded
        )
    compare(got, wanted, attn, data)


def espnet_layers():
    convolution = nn.Conv2d(1, 3, (1, 5), padding=(0, 2), bias=False)
    return {"mlp_att": unbiased(3, K), "loc_conv": convolution, "gvec": nn.Linear(K, 1)}


def espnet_scores(layers, query, keys, before):
    features = layers["loc_conv"](before.view(B, 1, 1, S))[:, :, 0].mT
    return energies(layers["gvec"], query, keys, layers["mlp_att"](features))


def start_espnet(title, attn, data):
    recipe, decoder = Recipe(title), SimpleNamespace(att_list=[attn], dropout_dec=[nn.Identity()])
    inputs = {"hs_pad": [data.encoded], "hlens": [data.lengths.tolist()]}
    recipe.start(self=decoder, att_idx=0, make_pad_mask=lambda _: data.padding, **inputs)
    return recipe, ~data.padding / data.lengths[:, None]


def test_espnets_location_attention(data):
    layers, got, wanted = espnet_layers(), [], []
    attn = module(mlp_enc=nn.Linear(H, K), mlp_dec=unbiased(H, K), **layers)
    recipe, before = start_espnet("ESPnet, `AttLoc`", attn, data)
    for state in data.states:
        got += recipe.step("att_c, att_w", z_list=[state])
        scores = espnet_scores(layers, attn.mlp_dec(state), attn.mlp_enc(data.encoded), before)
        wanted += weigh(2 * scores, data.padding, data.encoded)
        before = wanted[-1]
    compare(got, wanted, attn, data)


def test_espnets_heads(data):
    heads = [
        espnet_layers() | {"mlp_q": nn.Linear(H, K), "mlp_k": unbiased(H, K), "mlp_v": unbiased(H, 4)} for _ in "ab"
    ]
    lists = {name: nn.ModuleList(head[name] for head in heads) for name in heads[0]}
    attn, got, wanted = module(aheads=2, mlp_o=unbiased(8, H), **lists), [], []
    recipe, uniform = start_espnet("ESPnet, multi-head", attn, data)
    weights = [uniform] * 2
    for state in data.states:
        got += recipe.step("att_c, *att_w", z_list=[state])
        found = []
        for head, before in zip(heads, weights, strict=True):
            scores = espnet_scores(head, head["mlp_q"](state), head["mlp_k"](data.encoded), before)
            found.append(weigh(2 * scores, data.padding, head["mlp_v"](data.encoded)))
        contexts, weights = zip(*found, strict=True)
        wanted += [attn.mlp_o(torch.cat(contexts, 1)), *weights]
    compare(got, wanted, attn, data)


def test_espnets_forward_attention(data):
    recipe, layers, got, wanted = Recipe("ESPnet, forward attention"), espnet_layers(), [], []
    attn = module(mlp_enc=nn.Linear(H, K), mlp_dec=unbiased(H, K), **layers)
    recipe.start(self=module(att=attn), hs=data.encoded, hlens=data.lengths.tolist())
    before = (torch.arange(S, device=DEVICE) == 0).float().repeat(B, 1)
    for state in data.states:
        got += recipe.step("att_c, att_w", z_list=[state], prev_att_w=got[-1] if got else None)
        scores = espnet_scores(layers, attn.mlp_dec(state), attn.mlp_enc(data.encoded), before)
        reachable = before + torch.cat((0 * before[:, :1], before[:, :-1]), 1)
        before = nn.functional.normalize((reachable * weigh(scores, data.padding, data.encoded)[1]).clamp(1e-6), p=1)
        wanted += [torch.einsum("bs,bsh->bh", before, data.encoded), before]
    compare(got, wanted, attn, data)


def test_coquis_sigmoid_attention(data):
    recipe, got, wanted = Recipe("Coqui, sigmoid attention"), [], []
    location = module(location_conv1d=nn.Conv1d(2, 4, 3, padding=1, bias=False), location_dense=wrapped(unbiased(4, K)))
    attn = module(query_layer=wrapped(unbiased(H, K)), inputs_layer=wrapped(unbiased(H, K)), v=wrapped(nn.Linear(K, 1)))
    attn.location_layer = location
    weights = total = attn.attention_weights = attn.attention_weights_cum = torch.zeros(B, S, device=DEVICE)
    decoder = module(attention=attn, processed_inputs=attn.inputs_layer(data.encoded))
    recipe.start(self=decoder, inputs=data.encoded, mask=~data.padding)
    for state in data.states:
        given = {"self": attn, "query": state, "processed_inputs": decoder.processed_inputs}
        got += recipe.step("context, self.attention_weights", **given)
        seen = location.location_dense(location.location_conv1d(torch.stack((weights, total), 1)).mT)
        scores = energies(attn.v, attn.query_layer(state), seen, attn.inputs_layer(data.encoded))
        weights = nn.functional.normalize(scores.sigmoid() * ~data.padding, p=1)
        total = total + weights
        wanted += [torch.einsum("bs,bsh->bh", weights, data.encoded), weights]
    compare(got, wanted, attn, data)


def test_a_captioner_whose_batch_shrinks(data):
    recipe, got, wanted = Recipe("A captioner whose batch shrinks"), [], []
    attn = module(encoder_att=nn.Linear(H, K), decoder_att=nn.Linear(H, K), full_att=nn.Linear(K, 1))
    recipe.start(self=module(attention=attn), encoder_out=data.encoded)
    for rows, state in zip((3, 1), data.states, strict=True):
        got += recipe.step("attention_weighted_encoding, alpha", h=state, batch_size_t=rows)
        scores = energies(attn.full_att, attn.decoder_att(state), attn.encoder_att(data.encoded), activation=torch.relu)
        wanted += [part[:rows] for part in weigh(scores, data.padding & False, data.encoded)]
    compare(got, wanted, attn, data)


def test_a_pointer_generator(data):
    recipe, got, wanted = Recipe("A pointer-generator"), [], []
    attn = module(W_h=unbiased(H, H), W_c=unbiased(1, H), decode_proj=nn.Linear(H, H), v=unbiased(H, 1))
    coverage, keep = torch.zeros(B, S, device=DEVICE), (~data.padding).float()
    trainer = module(model=module(decoder=module(attention_network=attn)))
    keys = attn.W_h(data.encoded.view(-1, H))
    recipe.start(
        self=trainer, encoder_outputs=data.encoded, encoder_feature=keys, enc_padding_mask=keep, coverage=coverage
    )
    for state in data.states:
        got += recipe.step("c_t, attn_dist, coverage", self=attn, s_t_hat=state)
        scores = energies(attn.v, attn.decode_proj(state), attn.W_h(data.encoded), attn.W_c(coverage[..., None]))
        weights = nn.functional.normalize(scores.softmax(1) * keep, p=1)
        coverage = coverage + weights
        wanted += [torch.einsum("bs,bsh->bh", weights, data.encoded), weights, coverage]
    compare(got, wanted, attn, data)
