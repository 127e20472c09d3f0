"""Run as a script: imports the package once for each of torch's private names, with that name gone.

Each import is in a fork of this process, so torch is imported only once. It prints what each one found, as JSON.
"""

import contextlib
import copy
import json
import multiprocessing
import pkgutil
import sys
import warnings
from unittest import mock

import torch
from torch import nn

MODULE_ATTRIBUTES = [
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_backward_hooks",
    "_backward_pre_hooks",
]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(5, 4)
        self.cell = nn.LSTMCell(4, 4)
        self.attention = Attention()

    def forward(self, tokens, encoded):
        state = None
        for token in tokens:
            state = self.cell(self.embedding(token), state)
            state = self.attention(state[0], encoded), state[1]
        return state[0]


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.key = nn.Linear(4, 4)
        self.energy = nn.Linear(4, 1)

    def forward(self, query, encoded):
        weights = self.energy((self.key(encoded) + query[:, None]).tanh()).softmax(1)
        return (weights * encoded).sum(1)


def use_everything():
    """The results and gradients, as one list of numbers."""
    import attn_seq2seq as package
    from attn_seq2seq import nn as modules

    torch.manual_seed(0)
    encoded = torch.randn(2, 3, 4, requires_grad=True)
    query = torch.randn(2, 4, requires_grad=True)
    model = Model()
    package.accelerate(model, backend="eager", attention="attention")
    sys.settrace(lambda *_: None)  # the named module then runs its own code, which spares each fork Dynamo's import
    attention = modules.LocationAttention(4, 4, 4, filters=2, kernel_size=3, backend="eager")
    torch.nn.utils.spectral_norm(attention.energy)  # a pre-hook on a folded layer
    cell = nn.GRUCell(4, 4)
    results = [
        model(torch.randint(5, (3, 2)), encoded),
        package.attend(query, encoded, lengths=[3, 1], backend="eager")[0],
        package.FusedAttention.apply(query, encoded, None, None, None, 1.0, "eager")[0],
        attention(query, attention.memory(encoded, lengths=[3, 2]).select([1, 0]))[0],
        copy.deepcopy(package.AttentionMemory(encoded, backend="eager")).scores(query),
        modules.GRUStep(cell, backend="eager")(modules.LinearStep(attention.query)(query), query),
    ]
    sum(result.square().sum() for result in results).backward()
    leaves = [encoded, query, *model.parameters(), *attention.parameters(), *cell.parameters()]
    return torch.cat([tensor.flatten() for tensor in results + [leaf.grad for leaf in leaves]]).tolist()


@contextlib.contextmanager
def hidden(missing, probed):
    """Only while we are imported, since torch itself needs its names."""
    resolve_name = pkgutil.resolve_name
    make_module = nn.Module.__init__

    def resolve(name):
        probed.append(name)
        if name == missing:
            raise AttributeError(name)
        return resolve_name(name)

    def make(module):
        make_module(module)
        vars(module).pop(missing, None)

    with mock.patch.object(pkgutil, "resolve_name", resolve), mock.patch.object(nn.Module, "__init__", make):
        yield


def without(missing):
    probed = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with hidden(missing, probed):
            import attn_seq2seq
        numbers = use_everything()
        context, _ = attn_seq2seq.attend(torch.ones(1, 2, requires_grad=True), torch.ones(1, 3, 2), backend="eager")
    return {
        "probed": probed,
        "numbers": numbers,
        "is_on_our_path": "AttentionStep" in context.grad_fn.name(),
        "warnings": [str(each.message) for each in caught],
    }


if __name__ == "__main__":
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        found = {"": pool.apply(without, [""])}
        for name in found[""]["probed"] + MODULE_ATTRIBUTES:
            found[name] = pool.apply(without, [name])
    print(json.dumps(found))
