"""Exact top-k and top-p without a sort.

Every truncation here keeps a prefix of the descending order, so it is a `Cut`. To find one, the block maxima give a
floor under it; only blocks that reach the floor are read; and the threshold is found by halving an interval whose ends
move to logits that exist. A peaked row needs one tile, which stays in registers. A flat row is read once a halving.
"""

from typing import Any, NamedTuple

import triton.language as tl

from logitsmith.kernels.gpu.records import BLOCK, CHUNK, INF, LARGEST, TILE, jit
from logitsmith.kernels.gpu.rows import Row, block_count, block_sums, ids_in, load_blocks, load_maxima, weigh

_FLOOR_ROUNDS = tl.constexpr(10)  # a loose floor costs time, never exactness


class Cut(NamedTuple):
    """Keeps the logits above `threshold`, and those equal to it up to the id `last`."""

    threshold: Any  # float32, finite
    last: Any  # int32


class Measure(NamedTuple):
    """A token weighs exp((logit - top) x scale), or 1 where tokens are counted."""

    top: Any
    scale: Any


@jit
def no_cut() -> Cut:
    return Cut(tl.full([], -LARGEST, tl.float32), tl.full([], 2**31 - 1, tl.int32))


@jit
def list_blocks(row: Row, least: tl.tensor) -> tl.tensor:
    """Write the numbers of the blocks that reach a finite logit to `row.listed`, and return how many there are."""
    count = 0
    tl.debug_barrier()
    for start in range(0, block_count(row), CHUNK):
        wanted = load_maxima(row, start) >= least
        places = count + tl.cumsum(wanted.to(tl.int32), 0)
        tl.store(row.listed + places - 1, start + tl.arange(0, CHUNK), wanted)
        count = tl.max(places)
    tl.debug_barrier()
    return count


@jit
def load_masses(row: Row, start: tl.tensor, least: tl.tensor, measure: Measure) -> tl.tensor:
    """The weight of each block in one chunk, or 0 where it does not reach a finite logit."""
    maxima = load_maxima(row, start)
    masses = tl.load(row.masses + start + tl.arange(0, CHUNK), maxima >= least, 0.0)
    return masses * weigh(maxima, measure.top, measure.scale)


@jit
def within(cut: Cut, logits: tl.tensor, ids: tl.tensor) -> tl.tensor:
    return tl.where((logits > cut.threshold) | ((logits == cut.threshold) & (ids <= cut.last)), logits, -INF)


@jit
def load_listed(row: Row, cut: Cut, start: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """One tile of the listed blocks: their numbers, and their logits within the cut."""
    items = start + tl.arange(0, TILE)
    blocks = tl.load(row.listed + items, items < count, block_count(row))
    return blocks, within(cut, load_blocks(row, blocks), ids_in(blocks))


@jit
def running_count(flags: tl.tensor) -> tl.tensor:
    """For each place in a tile, the flags up to and including it."""
    ones = flags.to(tl.int32)
    counts = tl.sum(ones, 1)
    return (tl.cumsum(counts, 0) - counts)[:, None] + tl.cumsum(ones, 1)


@jit
def narrow(row: Row, cut: Cut, measure: Measure, goal: tl.tensor, COUNTED: tl.constexpr) -> Cut:
    """The shortest prefix within `cut` whose weight reaches `goal`; all of it if none does."""
    low, high = _floor(row, cut, measure, goal, COUNTED), measure.top
    count = list_blocks(row, low)
    first_blocks, first = load_listed(row, cut, 0, count)
    above = tl.full([], 0, tl.float64)  # the weight of the logits above `high`
    while low < high:
        pivot = _between(low, high)
        weights, over, under = _split(first, pivot, measure, COUNTED)
        for start in range(TILE, count, TILE):
            more = _split(load_listed(row, cut, start, count)[1], pivot, measure, COUNTED)
            weights, over, under = weights + more[0], tl.minimum(over, more[1]), tl.maximum(under, more[2])
        weight = tl.sum(weights)
        if weight >= goal:
            low = tl.min(over)
        else:
            high, above = tl.max(under), weight
    each = _weight(low, measure, COUNTED).to(tl.float64)
    last, ties = _last_tie(first == low, first_blocks, 0, above, each, goal)
    for start in range(TILE, count, TILE):
        blocks, logits = load_listed(row, cut, start, count)
        later, ties = _last_tie(logits == low, blocks, ties, above, each, goal)
        last = tl.maximum(last, later)
    return Cut(low, last)


@jit
def _weight(logits: tl.tensor, measure: Measure, COUNTED: tl.constexpr) -> tl.tensor:
    return (logits > -INF).to(tl.float32) if COUNTED else weigh(logits, measure.top, measure.scale)


@jit
def _between(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """The middle of (low, high]."""
    middle = low * 0.5 + high * 0.5
    return tl.where((low < middle) & (middle < high), middle, high)


@jit
def _split(logits: tl.tensor, pivot: tl.tensor, measure: Measure, COUNTED: tl.constexpr) -> tuple[tl.tensor, ...]:
    """For each block: the weight from the pivot up, the least logit there, and the largest logit below."""
    upper = logits >= pivot
    weights = tl.where(upper, _weight(logits, measure, COUNTED), 0.0)
    sums = tl.sum(weights, 1) if COUNTED else block_sums(weights)
    return sums.to(tl.float64), tl.min(tl.where(upper, logits, INF), 1), tl.max(tl.where(upper, -INF, logits), 1)


@jit
def _last_tie(
    tied: tl.tensor, blocks: tl.tensor, earlier: tl.tensor, above: tl.tensor, each: tl.tensor, goal: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The last tied id in this tile that the goal needs, or -1, and the ties so far."""
    ties = earlier + running_count(tied)
    needed = tied & (above + (ties - 1) * each < goal)
    return tl.max(tl.where(needed, ids_in(blocks), -1)), tl.max(ties)


@jit
def _floor(row: Row, cut: Cut, measure: Measure, goal: tl.tensor, COUNTED: tl.constexpr) -> tl.tensor:
    """A logit, no lower than the cut, from which the weight upwards surely reaches the goal."""
    floor, pivot, low, high = cut.threshold, cut.threshold, cut.threshold, measure.top
    count, rounds = block_count(row), 0
    while (rounds <= _FLOOR_ROUNDS) & (low < high) & (count > TILE):
        sure, least, reaching = _reach(row, pivot, measure, COUNTED)
        if (sure >= goal) | (rounds == 0):
            floor, low, count = pivot, least, reaching
        else:
            high = pivot
        pivot, rounds = _between(low, high), rounds + 1
    return floor


@jit
def _reach(row: Row, pivot: tl.tensor, measure: Measure, COUNTED: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Of the blocks that reach the pivot: the weight that they surely hold from it up, their least maximum, how many.

    Such a block surely holds its largest token, and all its mass but for 31 tokens under the pivot.
    """
    total, least, count = tl.zeros([CHUNK], tl.float64), tl.full([CHUNK], INF, tl.float32), tl.zeros([CHUNK], tl.int32)
    for start in range(0, block_count(row), CHUNK):
        maxima = load_maxima(row, start)
        sure = _weight(maxima, measure, COUNTED)
        if not COUNTED:
            rest = (BLOCK - 1) * _weight(pivot, measure, COUNTED)
            sure = tl.maximum(sure, load_masses(row, start, pivot, measure) - rest)
        total += tl.where(maxima >= pivot, sure, 0.0).to(tl.float64)
        least = tl.minimum(least, tl.where(maxima >= pivot, maxima, INF))
        count += (maxima >= pivot).to(tl.int32)
    return tl.sum(total), tl.min(least), tl.sum(count)
