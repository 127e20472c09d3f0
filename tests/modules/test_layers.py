"""Layers that are not what they seem: hooks, subclasses, wrappers, quantization and sharding."""

import copy

import pytest
import torch
from torch import distributed, nn
from torch.nn.utils import parametrizations, prune

from attn_seq2seq import AttentionEncoderDecoder
from attn_seq2seq.nn import GRUStep
from machine import DEVICE
from plain_models import HIDDEN, VOCABULARY, assert_same, decoder_inputs, make_decoder, plain_decoder, with_gradients

pytestmark = pytest.mark.filterwarnings("ignore:.*(weight_norm|quantiz).*")


def settled(layer):
    """In training, each call would iterate further, and the plain decoder makes more calls."""
    (hook,) = layer._forward_pre_hooks.values()
    hook.compute_weight(layer, do_power_iteration=True)
    layer.eval()


REWEIGHTINGS = {
    "prune": lambda layer, name: prune.l1_unstructured(layer, name, 0.3),
    "weight_norm": nn.utils.weight_norm,
    "spectral_norm": lambda layer, name: settled(nn.utils.spectral_norm(layer, name)),
    "parametrization": parametrizations.weight_norm,
}
LAYERS = [f"attention.{name}.weight" for name in ("key", "query", "energy", "feature", "convolution")]
LAYERS += ["embedding.weight", "cell.weight_ih", "cell.weight_hh", "combine.weight", "output.weight"]


def assert_as_plain(decoder, plain=None):
    """The loss, the outputs and the gradients are those of calling every layer. Gives the gradients."""
    plain, (tokens, *source, lengths) = plain or decoder, decoder_inputs()
    got = [decoder.loss(tokens, tokens.flip(1), *source, lengths=lengths), *decoder(tokens, *source, lengths=lengths)]
    got = with_gradients(got, decoder)
    log_probs, weights = plain_decoder(plain, tokens, *source, lengths)
    loss = nn.functional.nll_loss(log_probs.mT, tokens.flip(1), reduction="sum")
    assert_same(got, with_gradients([loss, log_probs, weights], plain))
    return got[1]


@pytest.mark.parametrize("how", REWEIGHTINGS)
@pytest.mark.parametrize("weight", LAYERS)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_weight_that_a_hook_makes(how, weight):
    def make():
        decoder = make_decoder("location")
        layer, _, name = weight.rpartition(".")
        REWEIGHTINGS[how](decoder.get_submodule(layer), name)
        return decoder

    decoder, plain = make(), make()
    decoder.load_state_dict(plain.state_dict())
    for _ in range(2):
        grads = assert_as_plain(decoder, plain)
        for model in (decoder, plain):
            for parameter, grad in zip(model.parameters(), grads, strict=True):
                parameter.detach().sub_(0.05 * grad.sign())


def test_a_folded_layer_runs_its_pre_hooks_once_per_loop_and_warns_of_the_others():
    decoder, (*inputs, lengths), calls = make_decoder("additive"), decoder_inputs(), []
    decoder.attention.energy.register_forward_pre_hook(lambda *_: calls.append("plain"))
    decoder.attention.energy.register_forward_pre_hook(lambda *_: calls.append("keywords"), with_kwargs=True)
    decoder(*inputs, lengths=lengths)
    assert calls == ["plain", "keywords"]
    for register, hook, message in [
        ("register_forward_hook", print, "hooks will not run"),
        ("register_full_backward_hook", print, "hooks will not run"),
        ("register_forward_pre_hook", lambda _, given: 2 * given[0], "cannot change its input"),
    ]:
        with (
            getattr(decoder.attention.energy, register)(hook),
            pytest.warns(RuntimeWarning, match=f"energy.*{message}"),
        ):
            decoder(*inputs, lengths=lengths)


class Adapter(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.down, self.up = base, nn.Linear(base.in_features, 2), nn.Linear(2, base.out_features)

    weight = property(lambda self: self.base.weight)
    bias = property(lambda self: self.base.bias)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


class Halved(nn.GRUCell):
    def forward(self, *given):
        return super().forward(*given) / 2


def hooked(layer):
    layer.register_forward_hook(lambda _, __, result: result / 2 if torch.is_tensor(result) else (None, result[1] / 2))
    return layer


def patched(layer):
    layer.forward = lambda *given: type(layer).forward(layer, *given) / 2
    return layer


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("output", Adapter),
        ("output", hooked),
        ("output", patched),
        ("output", lambda layer: nn.Sequential(nn.Tanh(), layer)),
        ("output", lambda _: nn.Linear(HIDDEN, VOCABULARY, bias=False)),
        ("cell", hooked),
        ("cell", patched),
        ("cell", lambda cell: Halved(cell.input_size, HIDDEN)),
        ("cell", lambda cell: nn.GRUCell(cell.input_size, HIDDEN, bias=False)),
        ("attention.feature", lambda layer: nn.Linear(layer.in_features, layer.out_features)),
        ("attention.energy", lambda layer: nn.Linear(layer.in_features, 1)),
    ],
)
@pytest.mark.parametrize("input_feeding", [True, False])
def test_a_layer_that_is_wrapped_or_replaced(name, change, input_feeding):
    decoder = make_decoder("location" if "attention" in name else "general", input_feeding=input_feeding)
    decoder.set_submodule(name, change(decoder.get_submodule(name)).to(DEVICE))
    assert_as_plain(decoder)


def test_a_folded_layer_that_is_wrapped_is_refused():
    decoder = make_decoder("additive")
    decoder.attention.energy = Adapter(decoder.attention.energy)
    with pytest.raises(TypeError, match=r"energy layer is folded .* got .*Adapter"):
        decoder(*decoder_inputs()[:3])


@pytest.mark.parametrize(
    "make",
    [
        lambda: hooked(nn.GRUCell(4, 6)),
        lambda: Halved(4, 6),
        lambda: hooked(nn.GRU(4, 6)),
        lambda: hooked(nn.GRU(4, 6, batch_first=True)),
    ],
)
def test_a_gru_that_is_not_plain_is_called(make):
    gru, inputs, hidden = make().to(DEVICE), torch.randn(2, 3, 4, device=DEVICE), torch.randn(2, 3, 6, device=DEVICE)
    weights = [weight for name, weight in gru.named_parameters()]
    wanted = torch.gru_cell(inputs.flatten(0, 1), hidden.flatten(0, 1), *weights).view(2, 3, 6) / 2
    assert_same(with_gradients([GRUStep(gru)(inputs, hidden)], gru), with_gradients([wanted], gru))


def test_one_layer_of_several_is_folded():
    gru, state = nn.GRU(6, 6, num_layers=2), torch.randn(2, 6)
    prune.l1_unstructured(gru, "weight_hh_l1", 0.5)
    gru.weight_hh_l1_orig.detach().mul_(2)
    weights = gru.weight_ih_l1, gru.weight_hh_l1_orig * gru.weight_hh_l1_mask, gru.bias_ih_l1, gru.bias_hh_l1
    assert_same(GRUStep(gru, layer=1)(state, state), torch.gru_cell(state, state, *weights))
    with pytest.warns(RuntimeWarning, match="one layer of gru is folded .* hooks will not run"):
        GRUStep(hooked(gru), layer=1)


def test_dynamic_quantization():
    quantization = pytest.importorskip("torch.ao.quantization")
    *inputs, lengths = decoder_inputs(device="cpu")
    decoder = make_decoder("general", device="cpu").eval()
    quantized = quantization.quantize_dynamic(decoder)
    assert not list(quantized.cell.parameters())
    torch.testing.assert_close(
        quantized(*inputs, lengths=lengths), decoder(*inputs, lengths=lengths), atol=0.05, rtol=0
    )
    torch.testing.assert_close(quantized.loss(inputs[0], *inputs), decoder.loss(inputs[0], *inputs), atol=0.1, rtol=0)
    with pytest.raises(TypeError, match=r"energy layer is folded .* leave this layer out when you quantize"):
        quantization.quantize_dynamic(make_decoder("additive", device="cpu"))(*inputs)


def test_a_half_precision_loss_is_summed_in_fp32():
    decoder = make_decoder("general").half()
    decoder.output.bias.detach()[0] = -20_000
    tokens, encoded, hidden, _ = decoder_inputs()
    loss = decoder.loss(tokens, torch.zeros_like(tokens), encoded.half(), hidden.half())
    assert loss.dtype == torch.float32 and loss.item() == pytest.approx(6 * 20_000, rel=1e-3)


class _Model(nn.Module):
    def __init__(self, decoder):
        super().__init__()
        self.decoder = decoder

    def forward(self, tokens, *source):
        return self.decoder.loss(tokens, tokens, *source)


@pytest.fixture
def shard():
    from torch.distributed.fsdp import fully_shard

    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    mesh = distributed.device_mesh.init_device_mesh("cpu", (1,))
    yield lambda module: fully_shard(module, mesh=mesh)
    distributed.destroy_process_group()


@pytest.mark.parametrize("parts", [[], ["embedding", "cell", "combine", "output", "attention.key", "attention.query"]])
def test_a_sharded_model_trains_as_a_whole_one_does(shard, parts):
    model, inputs = _Model(make_decoder("location", device="cpu")), decoder_inputs(device="cpu")[:3]
    whole = copy.deepcopy(model)
    for name in parts:
        shard(model.decoder.get_submodule(name))
    shard(model)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, whole)]
    for _ in range(2):
        for each, optimizer in zip((model, whole), optimizers, strict=True):
            each(*inputs).backward()
            optimizer.step()
    assert_same([parameter.full_tensor() for parameter in model.parameters()], list(whole.parameters()))


@pytest.mark.parametrize("part", ["attention", "attention.energy", "attention.feature", ""])
def test_sharding_a_layer_whose_forward_is_not_called_is_refused(shard, part):
    model = _Model(make_decoder("location", device="cpu"))
    shard(model.decoder.get_submodule(part))
    with pytest.raises(RuntimeError, match=r"is sharded.*Apply fully_shard to a module whose forward runs"):
        model(*decoder_inputs(device="cpu")[:3])


def test_the_textbook_model_calls_a_decoder_with_hooks():
    model, calls = AttentionEncoderDecoder(4, 8, 5), []
    src = torch.randn(3, 2, 4)
    wanted = model(src, 3)
    model.decoder.register_forward_hook(lambda *_: calls.append(1))
    assert_same(model(src, 3), wanted)
    assert len(calls) == 3
