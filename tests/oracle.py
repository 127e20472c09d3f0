"""The plain formula behind `AttentionMemory`'s interface, sharing no code with the package, and the comparison.

A test writes a *program*, `program(make_memory, tensors) -> outputs`. It runs on the oracle in float64, on the
oracle in the dtype under test, and on the package.
"""

import copy
import functools
from types import SimpleNamespace

import torch

from attn_seq2seq import Additive, AttentionMemory, Dot
from machine import DEVICE

# name -> (activation, features)
SCORES = {"dot": (None, 0), "tanh": ("tanh", 0), "coverage": ("relu", 1), "location": ("tanh", 3)}
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


class OracleMemory:
    def __init__(self, keys, values=None, *, score=None, scale=1.0, lengths=None, keep_mask=None, batch_first=True):
        values = keys if values is None else values
        self.keys, self.values = (keys, values) if batch_first else (keys.transpose(0, 1), values.transpose(0, 1))
        self.score, self.scale, self.batch_first = score, scale, batch_first
        self.keep = torch.ones(self.keys.shape[:2], dtype=torch.bool, device=keys.device)
        if lengths is not None:
            self.keep = self.keep.cumsum(1) <= torch.as_tensor(lengths, device=keys.device)[:, None]
        if keep_mask is not None:
            self.keep = self.keep & keep_mask.reshape(self.keep.shape)

    def select(self, index):
        other = copy.copy(self)
        other.keys, other.values, other.keep = self.keys[index], self.values[index], self.keep[index]
        return other

    def attend(self, query, *, keep_mask=None, features=None, need_weights=True):
        single = query.dim() == 2
        query = query[:, None] if single else query if self.batch_first else query.transpose(0, 1)
        keep = self.keep[:, None]
        if keep_mask is not None:
            keep = keep & (keep_mask if keep_mask.dim() == 3 else keep_mask[:, None])
        if isinstance(self.score, Additive):
            total = query[:, :, None] + self.keys[:, None]
            if features is not None:
                total = total + (features if features.dim() == 4 else features[:, None]) @ self.score.feature_weight.T
            scores = getattr(torch, self.score.activation)(total) @ self.score.vector.flatten()
            if self.score.bias is not None:
                scores = scores + 0 * self.score.bias.sum()  # a softmax ignores it
        else:
            scores = torch.einsum("bnk,bsk->bns", query, self.keys)
        scores = (scores * self.scale).masked_fill(~keep & keep.any(-1, keepdim=True), -torch.inf)
        weights = scores.softmax(-1) * keep
        context = torch.einsum("bns,bsv->bnv", weights, self.values)
        if single:
            context, weights = context[:, 0], weights[:, 0]
        elif not self.batch_first:
            context = context.transpose(0, 1)
        return context, weights if need_weights else None


class Tensors(SimpleNamespace):
    """A problem's inputs; the absent ones are None."""

    def score(self):
        if self.vector is None:
            return Dot()
        return Additive(self.vector, bias=self.bias, feature_weight=self.feature_weight, activation=self.activation)

    def memory(self, make, **options):
        return make(self.keys, self.values, score=self.score(), **options)

    def floats(self):
        return {name: value for name, value in vars(self).items() if torch.is_tensor(value)}

    def leaves(self, dtype=torch.float32, through=None, needs=None, device=DEVICE):
        """A copy whose tensors are leaves in `dtype`, rounded to `through` first."""
        fresh = {
            name: value.detach()
            .to(device, through or dtype)
            .to(dtype, copy=True)
            .requires_grad_(name in (needs or [name]))
            for name, value in self.floats().items()
        }
        return Tensors(**vars(self) | fresh)


def tensors(score="dot", batch=2, source=5, width=8, value_width=None, queries=None, features=None):
    activation, feature_width = SCORES[score]
    feature_width = features or feature_width
    leading = (batch,) if queries is None else (batch, queries)
    shrink = max(width, 1) ** -0.5
    return Tensors(
        activation=activation,
        query=torch.randn(*leading, width) * (1 if activation else shrink),
        keys=torch.randn(batch, source, width),
        values=None if value_width is None else torch.randn(batch, source, value_width),
        vector=torch.randn(width) * shrink if activation else None,
        bias=torch.randn(1) if activation else None,
        feature_weight=torch.randn(width, feature_width) * 0.5 if feature_width else None,
        features=torch.randn(*leading, source, feature_width) if feature_width else None,
    )


def one_step(step_mask=None, **options):
    return lambda make, t: t.memory(make, **options).attend(t.query, keep_mask=step_mask, features=t.features)


def ours(backend):
    return functools.partial(AttentionMemory, backend=backend)


def results(program, make, inputs, rounding=torch.float32):
    """The program's outputs and the inputs' gradients, under a fixed random upstream gradient."""
    outputs = [output for output in program(make, inputs) if output is not None]
    found = {f"output {index}": output.detach() for index, output in enumerate(outputs)}
    generator = torch.Generator().manual_seed(1)
    outputs = [output for output in outputs if output.requires_grad]
    upstream = [torch.randn(output.shape, generator=generator).to(rounding).to(output) for output in outputs]
    leaves = {name: leaf for name, leaf in inputs.floats().items() if leaf.requires_grad}
    if outputs:
        grads = torch.autograd.grad(outputs, list(leaves.values()), upstream, materialize_grads=True)
        found |= {f"grad {name}": grad for name, grad in zip(leaves, grads, strict=True)}
    return found


def error(got, exact):
    return (got.double() - exact).abs().max().item() if exact.numel() else 0.0


def assert_as_reference(program, inputs, backend, dtype=torch.float32, needs=None, ours_program=None, device=DEVICE):
    """Each result and gradient may err from float64 by twice what eager does in the same dtype, plus 1e-5."""
    exact = results(program, OracleMemory, inputs.leaves(torch.float64, dtype, needs, device), dtype)
    eager = results(program, OracleMemory, inputs.leaves(dtype, needs=needs, device=device), dtype)
    got = results(ours_program or program, ours(backend), inputs.leaves(dtype, needs=needs, device=device), dtype)
    assert got.keys() == exact.keys()
    for name, value in exact.items():
        assert (got[name].shape, got[name].dtype) == (value.shape, eager[name].dtype), name
        ours_error, eager_error = error(got[name], value), error(eager[name], value)
        assert ours_error <= 2 * eager_error + 1e-5, f"{name}: {ours_error:.2e}, against eager's {eager_error:.2e}"
    return got


def mask(rows):
    return torch.tensor(rows, dtype=torch.bool, device=DEVICE)


def random_mask(*shape):
    return (torch.rand(shape) < 0.7).to(DEVICE)
