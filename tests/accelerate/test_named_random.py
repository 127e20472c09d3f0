"""Attention spelt at random, near misses and nonsense included, gives what torch gives."""

import functools
import os
import random

import pytest
import torch
from torch import nn
from torch.nn import functional
from twins import assert_alike, loss_of

from attn_seq2seq import accelerate
from attn_seq2seq.swaps.rewrite import found_in, tracer
from machine import DEVICE

PROGRAMS = int(os.environ.get("RANDOM_PROGRAMS", 120))
QUICK_PROGRAMS = 20


class Chooser:
    """Makes the choices, and writes them down as strings, which a trace takes as constants."""

    def __init__(self, seed):
        self.generator, self.script = random.Random(seed), []

    def index(self, count):
        self.script.append(str(self.generator.randrange(count)))
        return int(self.script[-1])


class Script:
    """Repeats them."""

    def __init__(self, script):
        self.rest = script.split()

    def index(self, count):
        return int(self.rest.pop(0))


class Spelt(nn.Module):
    """Each tensor goes with a label for each axis. Every call follows the choices that the first made."""

    def __init__(self, seed, sizes):
        super().__init__()
        self.seed, self.sizes, self.script, self.kept = seed, sizes, None, None
        self.habits = {3: "escaping edited", 7: "escaping edited hooked caught"}.get(seed % 8, "")
        width, encoder, features = sizes["k"], sizes["e"], sizes["f"]
        self.key, self.query = nn.Linear(encoder, width), nn.Linear(encoder, width)
        self.joint, self.location = nn.Linear(2 * encoder, width), nn.Linear(features, width)
        self.energy = nn.Linear(width, 1)
        self.bias = nn.Parameter(torch.randn(width))

    def arrange(self, tensor, labels, wanted):
        """With an axis for each wanted label: of size 1 where it has none, or perhaps repeated."""
        tensor = tensor.permute([labels.index(label) for label in wanted if label in labels])
        for axis, label in enumerate(wanted):
            if label not in labels:
                tensor = tensor.unsqueeze(axis) if self.pick(True, False) else tensor[(slice(None),) * axis + (None,)]
        whole = [self.sizes[label] for label in wanted]
        counts = [size // own for size, own in zip(whole, tensor.shape, strict=True)]
        return self.pick(lambda: tensor, lambda: tensor, lambda: tensor.expand(whole), lambda: tensor.repeat(counts))()

    def disturb(self, tensor):
        """Mostly nothing; or a change of layout, a scramble that keeps the shape, or a second use."""
        shape = tensor.shape
        harmless = (lambda: tensor,) * 9 + (tensor.contiguous, lambda: tensor.reshape(-1, shape[-1]).view(shape))
        scrambles = (
            lambda: tensor.reshape(shape[::-1]).permute(*range(len(shape))[::-1]),
            lambda: tensor.mT.reshape(shape),
        )
        habits = [functools.partial(getattr(self, habit), tensor) for habit in self.habits.split()]
        return self.pick(
            *harmless, *harmless, *scrambles, *habits, *habits, lambda: self.extra.append(tensor.sum()) or tensor
        )()

    def escaping(self, tensor):
        self.kept = tensor
        return tensor

    def edited(self, tensor):
        tensor = tensor * 1
        tensor.data.mul_(0.5)
        return tensor

    def hooked(self, tensor):
        tensor = tensor.view_as(tensor)
        if tensor.requires_grad:
            tensor.register_hook(torch.sin)
        return tensor

    def caught(self, tensor):
        try:
            return tensor.view(1009)
        except RuntimeError:
            return tensor

    def in_any_order(self, parts):
        rest = list(parts)
        return [rest.pop(self.choices.index(len(rest))) for _ in parts]

    def shuffled(self, labels):
        return "".join(self.in_any_order(labels))

    def layer(self, layer, tensor, labels, axis, new):
        rest = self.shuffled(labels.replace(axis, ""))
        tensor = self.disturb(tensor.permute([labels.index(label) for label in rest + axis]))
        spelling = self.pick("call", "flat", "convolution" if len(rest) in (2, 3) else "call")
        if spelling == "flat":
            return layer(tensor.reshape(-1, tensor.shape[-1])).view(*tensor.shape[:-1], -1), rest + new
        if spelling == "convolution":
            convolve = functional.conv1d if len(rest) == 2 else functional.conv2d
            weight = layer.weight.view(*layer.weight.shape, *[1] * (len(rest) - 1))
            return convolve(tensor.movedim(-1, 1), weight, layer.bias), rest[0] + new + rest[1:]
        return layer(tensor), rest + new

    def contract(self, left, left_labels, right, right_labels, summed):
        kept = self.shuffled("".join(sorted(set(left_labels + right_labels) - {summed})))
        spelling = self.pick("einsum", "sum", "matmul")
        if spelling == "einsum":
            return torch.einsum(f"{left_labels},{right_labels}->{kept}", left, right), kept
        if spelling == "sum":
            whole = self.shuffled(kept + summed)
            product = self.arrange(left, left_labels, whole) * self.arrange(right, right_labels, whole)
            return self.disturb(product).sum(whole.index(summed)), whole.replace(summed, "")
        rows = self.arrange(left, left_labels, kept + summed).unsqueeze(-2)
        return (rows @ self.arrange(right, right_labels, kept + summed).unsqueeze(-1))[..., 0, 0], kept

    def scores(self, state, encoded, labels, features):
        kind = self.pick("dot", "sum", "location", "concatenation")
        if kind == "dot":
            return self.contract(state, "bne", encoded, labels, "e")
        whole = self.shuffled("bnsk")
        if kind == "concatenation":
            order = whole.replace("k", "") + "e"
            sizes = [self.sizes[label] for label in order]
            parts = [self.arrange(*part, order).expand(sizes) for part in ((state, "bne"), (encoded, labels))]
            terms = [self.layer(self.joint, torch.cat(self.in_any_order(parts), -1), order, "e", "k")]
        else:
            terms = [self.layer(self.key, encoded, labels, "e", "k"), self.layer(self.query, state, "bne", "e", "k")]
        if kind == "location":
            terms += [self.layer(self.location, features, "bnsf", "f", "k"), (self.bias, "k")]
        first, *others = [self.arrange(*term, whole) for term in self.in_any_order(terms)]
        hidden = self.disturb(self.pick(torch.tanh, torch.relu)(self.disturb(sum(others, first))))
        if self.pick(True, False):
            return self.contract(hidden, whole, self.energy.weight[0], "k", "k")
        scores, labels = self.layer(self.energy, hidden, whole, "k", "1")
        return scores.squeeze(labels.index("1")), labels.replace("1", "")

    def pick(self, *options):
        return options[self.choices.index(len(options))]

    def forward(self, state, encoded, labels, features):
        self.choices, self.extra = Chooser(self.seed) if self.script is None else Script(self.script), []
        scores, score_labels = self.scores(state, encoded, labels, features)
        weights = scores.softmax(score_labels.index("s"))
        context, context_labels = self.contract(weights, score_labels, encoded, labels, "s")
        if self.script is None:
            self.script = " ".join(self.choices.script)
        self.choices = None
        return torch.einsum(f"{context_labels}->bne", context) + sum(self.extra) / 100


class Decoder(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.attention = attention

    def forward(self, state, encoded, labels, features):
        states = [state]
        for own in features:
            states.append(self.attention(states[-1], encoded, labels, own).tanh())
        return torch.stack(states[1:])


def run_program(seed, **options):
    """In float64, so that a wrong element cannot hide. Gives what was found."""
    choices = random.Random(seed)
    sizes = {label: choices.choice([1, 2, 2, 3, 4, 4, 6]) for label in "bsekf"} | {"n": choices.choice([1, 1, 1, 2])}
    labels = "".join(choices.sample("bse", 3))
    torch.manual_seed(seed)
    plain = Decoder(Spelt(seed, sizes)).to(DEVICE, torch.float64)
    torch.manual_seed(seed)
    fast = Decoder(Spelt(seed, sizes)).to(DEVICE, torch.float64)
    accelerate(fast, attention="attention", backend="eager", **options)

    def program(model):
        shapes = [[sizes[label] for label in own] for own in ("bne", labels, "bnsf")]
        shapes[2].insert(0, 5)
        state, encoded, features = (torch.randn(shape).to(DEVICE, torch.float64).requires_grad_() for shape in shapes)
        outputs = model(state, encoded, labels, features)
        has_a_whole_gradient = model.attention.kept is not None and not options  # a replayed step is one node
        kept = [model.attention.kept] if has_a_whole_gradient else []
        wanted = [state, encoded, features, *model.parameters(), *kept]
        grads = torch.autograd.grad(loss_of(outputs), wanted, allow_unused=True)
        with torch.inference_mode():
            inferred = model(state, encoded * 2, labels, features) if seed >= QUICK_PROGRAMS else None
        return outputs, grads, inferred

    assert_alike(program, plain, fast, atol=1e-9, rtol=1e-9, ours=())
    return found_in(fast.attention)


@pytest.mark.filterwarnings("ignore:accelerate ")
@pytest.mark.parametrize(
    "first", [0, *[pytest.param(seed, marks=pytest.mark.slow) for seed in range(20, PROGRAMS, QUICK_PROGRAMS)]]
)
def test_random_spellings(first):
    found = []
    for seed in range(first, first + QUICK_PROGRAMS):
        tracer.traces_of.cache_clear()
        try:
            found.append(run_program(seed))
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    for part in ("scores", "weighted sum", "key projection"):
        assert sum(part in own for own in found) > QUICK_PROGRAMS / 10, part
