"""The stand-in for a CUDA graph notices each misuse."""

import contextlib

import pytest
import torch

import rig
from attn_seq2seq import attend
from machine import interpreted
from rig.graphs import GraphFault
from rig.graphs.stand_in import DRIVER

CPU = torch.device("cpu")


@contextlib.contextmanager
def capturing(pool):
    graph = DRIVER.CUDAGraph()
    with DRIVER.stream(DRIVER.Stream()):
        graph.capture_begin(pool)
        try:
            yield graph
        finally:
            graph.capture_end()


def test_a_capture_computes_nothing_and_a_replay_runs_no_python(graphs):
    x, total, calls = torch.ones(3), torch.zeros(3), []
    random_state = torch.get_rng_state()
    with graphs.capture(CPU) as graph:
        calls.append("step")
        result = x * len(calls) + 0 * torch.rand(3)
        total += result
    assert result.isnan().all() and total.tolist() == [0, 0, 0] and torch.equal(torch.get_rng_state(), random_state)
    calls.append("later")
    for value in (2, 3):
        x.fill_(value)
        graph.replay()
    assert result.tolist() == [3, 3, 3] and total.tolist() == [5, 5, 5]
    assert (graphs.captures, graphs.replays, graphs.launches) == (1, 2, 2)
    assert graphs.kernels == [["mul", "rand", "mul", "add", "add_"]]


def test_a_replay_draws_what_the_ops_would(graphs):
    x = torch.ones(50)
    with graphs.capture(CPU) as graph:
        result = torch.dropout(x, 0.5, True)
    torch.manual_seed(3)
    graph.replay()
    torch.manual_seed(3)
    assert torch.equal(result, torch.dropout(x, 0.5, True))


def test_the_pool_is_poisoned_between_replays(graphs):
    x, pool = torch.ones(3), DRIVER.graph_pool_handle()
    with capturing(pool) as first:
        kept = x + 1
        never_written = torch.empty(3) + 1
    with capturing(pool) as second:
        read_from_the_pool = kept * 2
    first.replay()
    assert kept.tolist() == [2, 2, 2] and never_written.isnan().all()
    second.replay()
    assert kept.isnan().all() and read_from_the_pool.isnan().all()


SYNCS = {
    "item": lambda x: x.sum().item(),
    "a branch": lambda x: bool(x[0]),
    "tolist": lambda x: x.tolist(),
    "numpy": lambda x: x.numpy(),
    "nonzero": lambda x: x.nonzero(),
    "a mask": lambda x: x[x > 0],
    "equal": lambda x: torch.equal(x, x),
}


@pytest.mark.parametrize("sync", SYNCS.values(), ids=SYNCS)
def test_a_sync_raises_and_spoils_the_capture_even_if_it_is_caught(graphs, sync):
    x = torch.ones(3)
    with (
        pytest.raises(GraphFault, match="invalidated"),
        graphs.capture(CPU) as graph,
        pytest.raises(GraphFault, match="a sync inside"),
    ):
        sync(x)
    assert DRIVER.is_stuck_in_capture
    with pytest.raises(GraphFault, match="failed"):
        graph.replay()


@pytest.mark.parametrize("how", ["dropped", "data", "resized"])
def test_a_freed_address_raises(graphs, how):
    x = torch.ones(3)
    with graphs.capture(CPU) as graph:
        x + 1
    graph.replay()
    if how == "data":
        x.data = torch.ones(3)
    elif how == "resized":
        x.untyped_storage().resize_(0)
    else:
        del x
    with pytest.raises(GraphFault, match="freed"):
        graph.replay()


def test_a_capture_or_a_replay_inside_a_capture_raises(graphs):
    with graphs.capture(CPU) as earlier:
        torch.ones(1)
    with graphs.capture(CPU):
        with pytest.raises(GraphFault, match="a capture inside"), graphs.capture(CPU):
            pass
        with pytest.raises(GraphFault, match="a replay inside"):
            earlier.replay()


def test_the_default_stream_and_a_dead_pool_are_refused(graphs):
    pool = DRIVER.graph_pool_handle()
    with pytest.raises(GraphFault, match="default stream"):
        DRIVER.CUDAGraph().capture_begin(pool)
    with capturing(pool) as graph:
        torch.ones(1)
    del graph
    with pytest.raises(GraphFault, match="last graph"), capturing(pool):
        pass


@pytest.mark.parametrize(
    "backend", [pytest.param("numba", marks=pytest.mark.numba), pytest.param("triton", marks=pytest.mark.kernels)]
)
def test_our_launches_are_recorded_with_their_addresses(backend):
    query, keys = torch.randn(2, 8), torch.randn(2, 3, 8)
    with interpreted() if backend == "triton" else contextlib.nullcontext(), rig.graphs() as graphs:
        with graphs.capture(CPU) as graph:
            context, _ = attend(query, keys, backend=backend)
        assert context.isnan().all() and graphs.launches == 0 and graphs.kernels[0][-1].endswith("_forward")
        keys.normal_()
        graph.replay()
        torch.testing.assert_close(context, attend(query, keys, backend="eager")[0])
        keys.data = keys.clone()
        with pytest.raises(GraphFault, match="freed"):
            graph.replay()


def test_no_dispatch_mode_is_active_outside_a_capture(graphs):
    depths = [torch._C._len_torch_dispatch_stack()]
    with graphs.capture(CPU):
        depths.append(torch._C._len_torch_dispatch_stack())
    assert [*depths, torch._C._len_torch_dispatch_stack()] == [0, 1, 0]


def test_an_idle_graph_is_counted_and_computes_nothing(graphs):
    total = torch.zeros(1)
    with graphs.capture(CPU) as graph:
        total += 1
    with graphs.doing_nothing():
        graph.replay()
    assert (graphs.replays, total.item()) == (1, 0)
