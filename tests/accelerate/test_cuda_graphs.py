"""An accelerated model in a CUDA graph."""

import copy

import pytest
import torch
from subjects import ATTENTION, random, start, subjects
from twins import NAMED, our_calls, record_memories

from attn_seq2seq.ops import modes


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
@pytest.mark.parametrize("kind", ATTENTION)
def test_nothing_is_kept_across_the_start_or_the_end_of_a_capture(kind, mode, monkeypatch):
    memories = record_memories(monkeypatch)
    _, fast = subjects(kind, NAMED)
    with mode():
        x, hidden, *_ = start(fast)
        for is_capturing in (False, False, True, True, False):
            monkeypatch.setattr(modes, "is_capturing", lambda device, answer=is_capturing: answer)
            fast(x, hidden)
    assert [memories.index(memory) for memory in memories] == [0, 0, 2, 2, 4]


def captured(run):
    """(the graph, its results, our calls), after a warm-up on the same stream and tensors."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()
    with torch.cuda.graph(graph, stream=stream), our_calls() as counts:
        results = run()
    return graph, results, counts


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["bahdanau", "luong"])
def test_joeynmts_mask_is_refilled_before_a_replay(kind):
    plain, fast = subjects(kind, NAMED)
    with torch.no_grad():
        x, hidden, encoded, mask = start(fast)
        graph, result, counts = captured(lambda: fast(x, hidden))
        mask.copy_(mask.flip(0, 1))
        graph.replay()
        plain.start(encoded, mask)
        torch.testing.assert_close(result, plain(x, hidden), atol=1e-5, rtol=1e-4)
    assert counts["attention"] == 1


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["linear", "embedding", "gru_cell", "lstm_cell", "bahdanau", "luong"])
def test_a_training_step_under_autocast_without_its_cache(kind):
    def train(subject):
        with torch.autocast("cuda", torch.float16, cache_enabled=False):
            subject.start(encoded, mask)
            state = x
            for _ in range(3):
                state = subject(state.float(), hidden)
            loss = (state.float() * upstream).sum()
        grads = torch.autograd.grad(loss, list(subject.parameters()))
        return [loss.detach(), *grads]

    plain, fast = subjects(kind, NAMED)
    x, hidden, encoded, mask = (tensor.detach() for tensor in start(copy.deepcopy(plain)))
    upstream = random(*x.shape, requires_grad=False)
    graph, results, counts = captured(lambda: train(fast))
    assert counts[fast.path] == 3
    for _ in range(2):
        x.normal_()
        encoded.normal_()
        for parameter in (*plain.parameters(), *fast.parameters()):  # as an optimiser would, between replays
            parameter.data.mul_(-0.9)
        graph.replay()
        torch.testing.assert_close(results, train(plain), atol=2e-2, rtol=2e-2)
