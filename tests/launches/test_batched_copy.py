"""The kernel that makes a batch of copies: interpreted or on a GPU, emulated, compiled and counted."""

import pytest
import torch

import rig
from attn_seq2seq_kernels.copying import Alarm, Comparison, OneByOne
from attn_seq2seq_kernels.gpu import copies
from attn_seq2seq_kernels.gpu.copies import BatchedCopy
from machine import DEVICE, Ops, interpreted, running_kernels

pytestmark = pytest.mark.kernels


def mixed(device="cpu", rows=3):
    """Sources of every element size: flat, sliced, transposed, expanded, misaligned, empty and with no axes."""

    def values(*shape, dtype=torch.float32):
        return (torch.randn(shape) * 50).to(device, dtype)

    return [
        values(rows, 700),
        values(0, 4),
        values(rows, 5, 7, dtype=torch.bfloat16)[:, 2],
        values(2100, dtype=torch.float16)[1:],
        values(rows, 6, dtype=torch.int64)[:, 4],
        values(1100) > 0,
        values(dtype=torch.float64),
        values(1, 1).expand(rows, 9),
        values(4, 5, 6, 2)[:, 1:4, :5, 1].permute(2, 0, 1),
        values(1024, dtype=torch.int64),
    ]


def dense_targets(sources):
    return [torch.full(source.shape, 1, dtype=source.dtype, device=source.device) for source in sources]


def assert_copies(sources, targets):
    BatchedCopy(sources, targets).run(sources, targets)
    torch.testing.assert_close(targets, sources, atol=0, rtol=0)


def test_any_dtypes_and_strides_are_copied():
    sources = mixed(DEVICE)
    with running_kernels():
        assert_copies(sources, dense_targets(sources))


def test_a_target_may_have_its_sources_gaps_and_expansions():
    sources = mixed(DEVICE)
    targets = [source.new_empty_strided(source.shape, source.stride()) for source in sources]
    with running_kernels():
        assert_copies(sources, targets)


def test_each_byte_is_moved_once_in_one_launch():
    sources = mixed()
    with interpreted() as launches:
        assert_copies(sources, dense_targets(sources))
    (launch,) = launches
    assert launch.read.total() == launch.written.total() == sum(source.nbytes for source in sources)


def test_what_the_kernel_cannot_copy_is_left_to_torch(monkeypatch):
    monkeypatch.setattr(copies, "MAX_COPIES", 2)
    sources = [torch.randn(3, 3, 3, 3)[1:, 1:, 1:, 1:], torch.randn(2, dtype=torch.complex128), *torch.randn(3, 5)]
    with interpreted() as launches:
        assert_copies(sources, dense_targets(sources))
    assert [launch.read.total() for launch in launches] == [40, 20]


@pytest.mark.rig
def test_a_reach_past_32_bits_is_left_to_torch():
    sources = [torch.empty(2, 2**31, device="meta")[:, 0]]
    targets = dense_targets(sources)
    with rig.offline() as launches, Ops() as ops:
        BatchedCopy(sources, targets).run(sources, targets)
    assert (launches, ops.names) == ([], ["copy_"])


@pytest.mark.rig
@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_one_compiled_kernel_serves_any_sizes_dtypes_and_alignments(target):
    with rig.emulate(target) as launches:
        for sources in (mixed(), mixed(rows=1)[::-1], mixed(rows=16)):
            assert_copies(sources, dense_targets(sources))
            assert_copies(sources, dense_targets(sources))  # through the cached launch
    assert len(launches) == 6 and len({launch.kernel.hash for launch in launches}) == 1


@pytest.mark.rig
@pytest.mark.parametrize(
    ("target", "count"), [*((target, 3) for target in rig.TARGETS), ("sm_90", 1), ("sm_90", copies.MAX_COPIES)]
)
def test_it_compiles_with_wide_loads_and_no_spills(target, count):
    sources = list(torch.ones(count, 4096))
    targets = dense_targets(sources)
    with rig.offline(target) as launches, Ops() as ops:
        BatchedCopy(sources, targets).run(sources, targets)
    (launch,) = launches
    assert ops.names == [] and launch.grid == (8 * count, 1, 1)
    assert launch.resources()["stack"] == 0 and launch.load_widths()[128] >= 1


def comparison_of(tensors):
    """The first has a NaN, which is no difference."""
    tensors[0].view(-1)[0] = torch.nan
    copies = [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]
    return Comparison(tuple(tensors), tuple(copies), Alarm(tensors[0].device))


def assert_notices_each_edit(make_plan, device):
    """The copies are made too, and the compared tensors are only read."""
    sources = mixed(device)[1:4]
    by_torch = torch.randn(3, 3, 3, 3, device=device)[1:, 1:, 1:, 1:], torch.randn(2, dtype=torch.cdouble).to(device)
    comparison = comparison_of([*mixed(device), *by_torch])
    targets = dense_targets(sources)
    plan = make_plan(sources, targets, comparison)

    def is_raised():
        plan.run(sources, targets)
        torch.testing.assert_close(targets, sources, atol=0, rtol=0)  # which waits for a GPU
        return comparison.alarm.is_raised

    assert not is_raised()
    for copy in filter(torch.numel, comparison.copies):
        for at in (0, -1):  # in a whole block, and in a part of one
            bits = copy.view(-1).view(torch.int8)
            bits[at] ^= 1
            assert is_raised()
            bits[at] ^= 1
            assert is_raised()
            comparison.alarm.lower()
    assert not is_raised()


@pytest.mark.parametrize("most", [copies.MAX_COPIES, pytest.param(2, marks=pytest.mark.slow)])
def test_a_comparison_notices_any_bit_and_stays_raised(most, monkeypatch):
    monkeypatch.setattr(copies, "MAX_COPIES", most)
    with running_kernels():
        assert_notices_each_edit(BatchedCopy, DEVICE)


def test_torch_compares_alike():
    assert_notices_each_edit(lambda sources, targets, comparison: OneByOne(comparison), DEVICE)


@pytest.mark.rig
def test_the_emulator_compares_alike():
    with rig.emulate("sm_90"):
        assert_notices_each_edit(BatchedCopy, "cpu")


@pytest.mark.parametrize("copied", [0, 3])
def test_copies_and_a_comparison_take_one_launch_that_writes_only_the_copies(copied):
    sources, comparison = mixed()[:copied], comparison_of(mixed())
    targets = dense_targets(sources)
    with interpreted() as launches:
        BatchedCopy(sources, targets, comparison).run(sources, targets)
    (launch,) = launches
    assert launch.written.total() == sum(source.nbytes for source in sources)
    assert launch.read.total() == launch.written.total() + 2 * sum(tensor.nbytes for tensor in comparison.tensors)


@pytest.mark.rig
@pytest.mark.parametrize(
    ("target", "count"),
    [*((target, 4) for target in rig.TARGETS), pytest.param("sm_90", copies.MAX_COPIES, marks=pytest.mark.slow)],
)
def test_with_a_comparison_it_compiles_with_no_spills(target, count):
    tensors = list(torch.ones(count, 4096))
    sources, targets = tensors[:2], dense_targets(tensors[:2])
    with rig.offline(target) as launches:
        BatchedCopy(sources, targets, comparison_of(tensors[2:])).run(sources, targets)
    (launch,) = launches
    assert launch.name == "copy_and_compare" and launch.resources()["stack"] == 0 and launch.load_widths()[128] >= 3
