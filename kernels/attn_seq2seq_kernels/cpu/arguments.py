"""What the attention kernels get, the scratch memory that each task has, and how a query finds its rows."""

from typing import Any, NamedTuple

from .. import rows
from .blocks import BLOCK, copy, fill, padded
from .compiler import device_function, keep_out_of_line
from .launch import record
from .simd import flags, floats, integers, offset, pointers

saved_row = device_function(rows.saved_row)
factor_row = device_function(rows.factor_row)


class Strided(NamedTuple):
    """A tensor's address, 0 if it is absent, and its strides in elements."""

    address: int
    batch: int
    head: int
    query: int
    position: int
    column: int


class Shared(NamedTuple):
    """What the steps of a loop share. The columns of keys and values are contiguous."""

    keys: Strided
    values: Strided
    lengths: int  # int64
    keep_mask: int
    vector: int  # this and the next are padded with zeros to whole vectors, for each head
    feature_weight: int  # (F,K)
    bias: int
    batch: int
    heads: int
    source_length: int
    key_width: int
    value_width: int
    feature_width: int
    one_tile: int  # whether the keys are the values
    relu: int
    scale: float


class StepArguments(NamedTuple):
    """The arguments of a step's kernels. A tensor that is not `Strided` is contiguous."""

    shared: Shared
    features: Strided
    step_mask: Strided
    rows: int
    queries: int  # per source and head
    tasks: int
    scratch: int
    query: int
    saved: int
    context: int  # or its gradient
    weights: int  # or their gradient
    factors: int
    grad_query: int
    grad_features: int


pack_arguments, read_arguments = record(StepArguments)


class Place(NamedTuple):
    source: int
    head: int
    query: int


class Scratch(NamedTuple):
    positions: Any  # those that are kept
    key_rows: Any
    value_rows: Any
    zeros: Any
    query: Any
    upstream: Any
    sums: Any
    part: Any  # of a long sum; two vectors long
    scores: Any  # this and the next have an entry per kept position
    grads: Any
    tile: Any  # (BLOCK, K): the hidden layer
    other_tile: Any
    feature_tile: Any  # (BLOCK, F)


@device_function
def _sizes(source_length: int, key_width: int, value_width: int, feature_width: int) -> tuple[int, int, int, int]:
    """In floats: a list, with room to look two blocks ahead; a vector; a tile; a feature tile."""
    width = padded(max(key_width, value_width, feature_width))
    listed = padded(source_length) + 2 * BLOCK
    return listed, width, BLOCK * width, BLOCK * padded(feature_width)


@device_function
def scratch_floats(source_length: int, key_width: int, value_width: int, feature_width: int) -> int:
    listed, vector, tile, feature_tile = _sizes(source_length, key_width, value_width, feature_width)
    return 8 * listed + 6 * vector + 2 * tile + feature_tile  # type: ignore[no-any-return]


@device_function
def open_scratch(base: int, task: int, shared: Shared) -> Scratch:
    keep_out_of_line()
    sizes = shared.source_length, shared.key_width, shared.value_width, shared.feature_width
    listed, vector, tile, feature_tile = _sizes(*sizes)
    base += 4 * task * scratch_floats(*sizes)
    vectors = 6 * listed  # an entry of a list of integers or pointers takes two floats
    tiles = vectors + 6 * vector + 2 * listed
    own = Scratch(
        positions=integers(base, 0),
        key_rows=pointers(base, listed),
        value_rows=pointers(base, 2 * listed),
        zeros=floats(base, vectors),
        query=floats(base, vectors + vector),
        upstream=floats(base, vectors + 2 * vector),
        sums=floats(base, vectors + 3 * vector),
        part=floats(base, vectors + 4 * vector),
        scores=floats(base, vectors + 6 * vector),
        grads=floats(base, vectors + 6 * vector + listed),
        tile=floats(base, tiles),
        other_tile=floats(base, tiles + tile),
        feature_tile=floats(base, tiles + 2 * tile),
    )
    fill(own.zeros, vector, 0.0)
    fill(own.feature_tile, feature_tile, 0.0)
    return own


@device_function
def locate(row: int, heads: int, queries: int) -> Place:
    return Place(row // (heads * queries), row // queries % heads, row % queries)


@device_function
def start_of(view: Strided, place: Place) -> int:
    return place.source * view.batch + place.head * view.head + place.query * view.query


@device_function
def list_kept(own: Scratch, shared: Shared, step_mask: Strided, place: Place) -> int:
    """List the positions that a query attends to, and their rows. Gives how many there are."""
    keep_out_of_line()
    length = shared.source_length
    count = 0
    if shared.lengths:
        length = min(max(integers(shared.lengths, place.source)[0], 0), length)
    keep = flags(shared.keep_mask, place.source * shared.source_length)
    step_keep = flags(step_mask.address, start_of(step_mask, place))
    keys = floats(shared.keys.address, start_of(shared.keys, place))
    values = floats(shared.values.address, start_of(shared.values, place))
    for position in range(length):
        if (shared.keep_mask and not keep[position]) or (
            step_mask.address and not step_keep[position * step_mask.position]
        ):
            continue
        own.positions[count] = position
        own.key_rows[count] = offset(keys, position * shared.keys.position)
        own.value_rows[count] = offset(values, position * shared.values.position)
        count += 1
    for index in range(count, padded(count) + BLOCK):
        own.key_rows[index] = own.value_rows[index] = own.zeros
    return count


@device_function
def begin_query(own: Scratch, given: StepArguments, row: int) -> tuple[Place, int]:
    """List its positions, load it, and clear the sums. Gives its place, and how many positions it keeps."""
    shared = given.shared
    place = locate(row, shared.heads, given.queries)
    copy(own.query, padded(shared.key_width), floats(given.query, row * shared.key_width), shared.key_width, 1.0)
    fill(own.sums, padded(max(shared.key_width, shared.value_width)), 0.0)
    return place, list_kept(own, shared, given.step_mask, place)


@device_function
def scatter(target: Any, size: int, own: Scratch, kept: int, entries: Any, others: float) -> None:
    """From an entry per kept position to one per position."""
    fill(target, size, others)
    for index in range(kept):
        target[own.positions[index]] = entries[index]


@device_function
def gather(entries: Any, own: Scratch, kept: int, source: Any) -> None:
    """The other way. The entries are filled up to a whole block with zeros."""
    for index in range(padded(kept)):
        entries[index] = source[own.positions[index]] if index < kept else 0
