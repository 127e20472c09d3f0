"""The code of docs/gpu.md."""

import copy
import random
import re
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from machine import DEVICE, ROOT
from plain_models import assert_same, with_gradients


@pytest.fixture
def page():
    names = {}
    _, *programs = re.findall(r"```python\n(.*?)```", (ROOT / "docs/gpu.md").read_text("utf-8"), re.DOTALL)
    for code in programs:
        exec(code, names)
    return SimpleNamespace(**names)


def ragged(sentences, longest, seed=0):
    generator = random.Random(seed)

    def sentence():
        return [generator.randrange(3, 9) for _ in range(generator.randint(1, longest))]

    return [(sentence(), sentence()) for _ in range(sentences)]


def on(device, batch):
    return [tensor.to(device) for tensor in batch]


def test_moving_the_body_into_a_method_changes_nothing(page):
    inline, with_a_method = page.Inline(9, 8), page.WithAMethod(9, 8)
    with_a_method.load_state_dict(inline.state_dict())
    given = torch.randint(9, (2, 4)), torch.randn(2, 5, 8), torch.randn(2, 8)
    for forcing in (0.0, 1.0):
        assert_same(with_a_method(*given, forcing), inline(*given, forcing))


def test_a_bucket_changes_neither_the_loss_nor_the_gradients(page, backend, monkeypatch):
    monkeypatch.setenv("ATTN_SEQ2SEQ_BACKEND", backend)
    model = page.Model(9, 9, 8).to(DEVICE)
    pairs = ragged(3, 3)
    bucket = page.to_bucket(pairs, 4, edges=(5,))
    assert [tensor.shape for tensor in bucket] == [(4, 5), (4,), (4, 5)]
    alone = [model(*on(DEVICE, page.to_bucket([pair], 1, edges=()))) * len(pair[1]) for pair in pairs]
    wanted = sum(alone) / sum(len(target) for _, target in pairs)
    assert_same(with_gradients([model(*on(DEVICE, bucket))], model), with_gradients([wanted], model))


@pytest.mark.kernels
def test_a_training_step_never_syncs_with_the_host(page, monkeypatch):
    """Reading a meta tensor's value raises."""
    import rig

    monkeypatch.setenv("ATTN_SEQ2SEQ_BACKEND", "triton")
    monkeypatch.setattr("attn_seq2seq.ops.gate._holds_its_values", lambda tensor: True)  # a meta tensor has none
    model = page.Model(9, 9, 8).to("meta")
    with rig.offline() as launches:
        page.train_step(model, torch.optim.SGD(model.parameters()), on("meta", page.to_bucket(ragged(3, 6), 4)))
    assert len(launches) == 4 * 8 and all(parameter.grad is not None for parameter in model.parameters())


def test_a_batch_past_the_last_edge_trains_without_a_graph(page, monkeypatch):
    """CUDA is a stand-in here, and a step gives its batch's widths."""
    cuda = mock.MagicMock()
    names = page.train.__globals__
    monkeypatch.setitem(names, "torch", mock.Mock(cuda=cuda, tensor=torch.tensor))
    monkeypatch.setitem(names, "train_step", lambda model, optimizer, batch: (batch[0].shape[1], batch[2].shape[1]))
    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor: tensor)
    widths = [(129, 8), (128, 128), (8, 130), (129, 8)]
    batches = [page.to_bucket([([3] * source, [3] * target)], 1) for source, target in widths]
    assert list(page.train(mock.Mock(), batches)) == widths
    assert cuda.CUDAGraph.call_count == 1


@pytest.mark.gpu
def test_graphs_train_as_ordinary_steps_do(page):
    model = page.Model(9, 9, 32).cuda()
    plain = copy.deepcopy(model)
    edges = (8, 16, 32)
    batches = [page.to_bucket(ragged(8 - step % 2, (6, 20, 12)[step % 3], step), 8, edges) for step in range(24)]
    assert len({(batch[0].shape, batch[2].shape) for batch in batches}) >= 3
    batches.insert(12, page.to_bucket([([3] * 40, [4] * 5)], 8, edges))  # ungraphed, between replays
    got = list(page.train(model, batches, edges))
    optimizer = torch.optim.Adam(plain.parameters(), lr=0.003)
    wanted = [page.train_step(plain, optimizer, on("cuda", batch)) for batch in batches]
    torch.testing.assert_close(got, wanted, atol=1e-4, rtol=0)
    assert got[-1] < got[0]
