"""A row of logits as blocks of 128, each with its maximum. This is the one structure that every stage works on.

A block is read where the caller's tensor holds it, until a stage changes it: then it is copied to the thread's own
memory, or only given patches, which are applied if it is ever read. A block whose maximum is minus infinity is dead,
and is never read. Real rows are peaked, so most stages look at the maxima and go on to touch a few blocks.
"""

import math
from typing import NamedTuple

import numpy as np

from logitsmith.kernels.cpu.compiler import inlined, kernel
from logitsmith.kernels.cpu.memory import Floats, Ints, Longs, address_of, floats, halves, ints, longs, prefetch
from logitsmith.kernels.cpu.vector import (
    LANES,
    largest_lane,
    load,
    load_bfloat16,
    load_float16,
    lowest_bit,
    maximum,
    splat,
    store,
    where,
)

BLOCK = 128
FLOAT32, BFLOAT16, FLOAT16 = range(3)  # in the order of backend.DTYPES
_PATCHED = 4  # beside the dtype
LARGEST = float(np.finfo(np.float32).max)
UNKNOWN = math.inf  # as a block's maximum: `scan` or `refresh` will find the true one
STALE = -1.0  # as a scale: none is negative


class Row(NamedTuple):
    """Pointers into a thread's workspace. Tables have one item for each block, and are padded to whole vectors."""

    blocks: int
    places: Longs  # where each block is: its address * 8 + its dtype, + _PATCHED
    maxima: Floats
    sums: Floats  # of the block's weights, relative to its own maximum
    sum_scales: Floats  # the scale that each sum is for, or STALE
    moment_sums: Floats  # a second such cache, which also has...
    moments: Floats  # ...the sum of weight * log2(weight), for the entropy
    moment_scales: Floats
    listed: Ints  # the output of `list_blocks`
    masses: Floats  # each block's weight or a lower bound on it, from `weight_bounds`
    last_patches: Ints  # an index in `patches`, for a block that is _PATCHED
    scratch: Floats  # room for one block
    nothing: Floats  # a block of minus infinity
    copies: Floats  # room for every block
    kept: Floats  # the same again, for the blocks that a cut leaves
    keys: Floats  # two lists as long as the row, for selection
    weights: Floats
    patches: Ints  # pairs: a token, and the bits of its logit. They ascend from index 2, after a token of -1


_TABLES = 11  # in units of 4 bytes for each block


def row_bytes(vocab_size: int) -> int:
    table = (-(-vocab_size // (BLOCK * LANES)) + 1) * LANES * 4
    return table * (_TABLES + 6 * BLOCK) + 2 * BLOCK * 4


@inlined
def row_at(address: int, vocab_size: int) -> Row:
    """Lay a Row over `row_bytes` of memory."""
    blocks = (vocab_size + BLOCK - 1) // BLOCK
    table = ((blocks + LANES - 1) // LANES + 1) * LANES * 4  # bytes in a table of floats
    lists = address + _TABLES * table + 2 * BLOCK * 4
    nothing = floats(lists - BLOCK * 4)
    for index in range(0, BLOCK, LANES):
        store(nothing, index, splat(-math.inf))
    return Row(
        blocks,
        longs(address),
        floats(address + 2 * table),
        floats(address + 3 * table),
        floats(address + 4 * table),
        floats(address + 5 * table),
        floats(address + 6 * table),
        floats(address + 7 * table),
        ints(address + 8 * table),
        floats(address + 9 * table),
        ints(address + 10 * table),
        floats(address + _TABLES * table),
        nothing,
        floats(lists),
        floats(lists + table * BLOCK),
        floats(lists + 2 * table * BLOCK),
        floats(lists + 3 * table * BLOCK),
        ints(lists + 4 * table * BLOCK),
    )


@kernel
def clone(source: Row, target: Row) -> None:
    """Make `target` a view of the same logits, which can change without changing `source`. That has no patches."""
    old, new = floats(address_of(source.places)), floats(address_of(target.places))
    for index in range(0, (address_of(source.listed) - address_of(old)) // 4, LANES):
        store(new, index, load(old, index))


@kernel
def attach(row: Row, address: int, dtype: int, vocab_size: int) -> None:
    """Point the row at the caller's logits. The maxima are yet to be found."""
    item = 4 if dtype == FLOAT32 else 2
    for block in range(row.blocks):
        row.places[block] = (address + block * BLOCK * item) * 8 + dtype
    for first in range(0, row.blocks, LANES):
        store(row.maxima, first, splat(UNKNOWN))
        store(row.sum_scales, first, splat(STALE))
        store(row.moment_scales, first, splat(STALE))
    store(row.maxima, row.blocks, splat(-math.inf))
    last, ragged = row.blocks - 1, vocab_size % BLOCK
    if ragged:  # a whole block cannot be read there, so the tail is copied and padded
        source, spare = halves(row.places[last] >> 3), halves(address_of(row.keys))
        for index in range(ragged * item // 2):
            spare[index] = source[index]
        row.places[last] = address_of(spare) * 8 + dtype
        values = writable(row, last)
        for index in range(ragged, BLOCK):
            values[index] = -math.inf


@inlined
def prefetch_block(address: int) -> None:
    for line in range(0, BLOCK * 4, 64):
        prefetch(address + line)


@inlined
def widened(place: int, room: Floats) -> Floats:
    """A block without its patches, as float32: where it lies, or else in `room`."""
    if place & 7 == FLOAT32:
        return floats(place >> 3)
    if place & 3 == BFLOAT16:
        for index in range(0, BLOCK, LANES):
            store(room, index, load_bfloat16(halves(place >> 3), index))
    elif place & 3 == FLOAT16:
        for index in range(0, BLOCK, LANES):
            store(room, index, load_float16(halves(place >> 3), index))
    else:
        for index in range(0, BLOCK, LANES):
            store(room, index, load(floats(place >> 3), index))
    return room


@inlined
def _assemble(place: int, room: Floats, patches: Ints, index: int) -> None:
    widened(place, room)
    block = patches[index] >> 7 if place & _PATCHED else 0
    while place & _PATCHED and patches[index] >> 7 == block:
        ints(address_of(room))[patches[index] & 127] = patches[index + 1]
        index -= 2


@inlined
def read(row: Row, block: int) -> Floats:
    """The block as float32, until the next call."""
    place = row.places[block]
    if place & 7 == FLOAT32:
        return floats(place >> 3)
    _assemble(place, row.scratch, row.patches, row.last_patches[block])
    return row.scratch


@inlined
def unpatched_logit(row: Row, token: int) -> float:
    place = row.places[token >> 7]
    if place & 3 == FLOAT32:
        return np.float64(floats(place >> 3)[token & 127])
    first = token & 127 & -LANES
    source = halves(place >> 3)
    store(row.scratch, 0, load_bfloat16(source, first) if place & 3 == BFLOAT16 else load_float16(source, first))
    return np.float64(row.scratch[token & (LANES - 1)])


@inlined
def patch(row: Row, count: int, token: int, logit: float) -> None:
    """Add a row's patch number `count`, from 1, in ascending order of token. The caller sees to the maximum."""
    block = token >> 7
    row.patches[0], row.patches[2 * count], floats(address_of(row.patches))[2 * count + 1] = -1, token, logit
    row.places[block] |= _PATCHED
    row.last_patches[block] = 2 * count
    row.sum_scales[block] = row.moment_scales[block] = STALE


@inlined
def claim(row: Row, block: int, room: Floats, index: int) -> Floats:
    """Move the block to place `index` of the row's own `room`, which the caller fills."""
    own = floats(address_of(room) + index * BLOCK * 4)
    row.places[block] = address_of(own) * 8 + FLOAT32
    row.sum_scales[block] = row.moment_scales[block] = STALE
    return own


@inlined
def writable(row: Row, block: int) -> Floats:
    """The block in the row's own memory. After changing it, the caller brings its maximum up to date."""
    values = read(row, block)
    own = claim(row, block, row.copies, block)
    if address_of(own) != address_of(values):
        for index in range(0, BLOCK, LANES):
            store(own, index, load(values, index))
    return own


@kernel
def logit_at(row: Row, token: int) -> float:
    block = token // BLOCK
    return float(read(row, block)[token % BLOCK]) if row.maxima[block] > -math.inf else -math.inf


@kernel
def best_token(row: Row, block: int) -> int:
    """The first that has the maximum of a live block."""
    values = read(row, block)
    for index in range(0, BLOCK, LANES):
        bits = load(values, index) >= row.maxima[block]
        if bits:
            return int(block * BLOCK + index + lowest_bit(bits))
    return block * BLOCK  # only if another thread is writing to the caller's logits


@inlined
def largest(values: Floats, count: int) -> float:
    best = load(values, 0)
    for index in range(LANES, count, LANES):
        best = maximum(load(values, index), best)
    return float(largest_lane(best))


@kernel
def peak_of(row: Row) -> float:
    return largest(row.maxima, row.blocks)


@inlined
def list_blocks(row: Row, least: float) -> int:
    """Put the live blocks whose maximum reaches `least` in `row.listed`, in order, and return how many they are."""
    count, bound = 0, splat(max(least, -LARGEST))
    for first in range(0, row.blocks, LANES):
        bits = load(row.maxima, first) >= bound
        while bits:
            row.listed[count] = first + lowest_bit(bits)
            count += 1
            bits &= bits - 1
    return count


@inlined
def next_live_block(row: Row, block: int) -> int:
    """The first from `block` on, or `row.blocks`."""
    for first in range(block, row.blocks, LANES):
        bits = load(row.maxima, first) > -math.inf
        if bits:
            return int(first + lowest_bit(bits))
    return row.blocks


@inlined
def drop_blocks(row: Row, least: float) -> None:
    """Kill those whose maximum is below `least`."""
    for first in range(0, row.blocks, LANES):
        maxima = load(row.maxima, first)
        store(row.maxima, first, where(maxima >= least, maxima, -math.inf))
