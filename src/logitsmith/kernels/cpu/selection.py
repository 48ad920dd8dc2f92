"""Finds where a row's best tokens reach a given weight or count, in linear time and with no sort."""

import math
from typing import NamedTuple

import numpy as np

from logitsmith.kernels.cpu.compiler import inlined, kernel
from logitsmith.kernels.cpu.row import (
    BLOCK,
    LARGEST,
    Row,
    claim,
    drop_blocks,
    list_blocks,
    peak_of,
    prefetch_block,
    read,
)
from logitsmith.kernels.cpu.vector import (
    LANES,
    Vector,
    count_bits,
    largest_lane,
    load,
    magnitude,
    maximum,
    splat,
    store,
    store_packed,
    sum_lanes,
    where,
)
from logitsmith.kernels.cpu.weights import exp2, exponents

BY_LOGIT = math.inf  # as a centre: order tokens by logit, not by nearness to a logit
COUNT = -1.0  # as a scale: every token weighs 1
ALL_TIES = 2**62
_SAMPLED = 31  # one block in this many
_SHORT = 1024  # a list that is cheaper to extend than to sample for


class Cut(NamedTuple):
    """Keeps the tokens whose key is above `key`, and the first `ties` of those at it."""

    key: float
    ties: int


@inlined
def _keys(logits: Vector, centre: float) -> Vector:
    if centre == BY_LOGIT:
        return logits
    rounded = np.float64(np.float32(centre))  # the rest can decide between neighbours on either side
    return magnitude(logits - rounded - (centre - rounded)) * -1.0


@inlined
def _least_logit(centre: float, key: float) -> float:
    """No logit below this has the key or more; the margin covers the rounding of `_keys`."""
    return key if centre == BY_LOGIT else centre + key - 1e-6 * (abs(centre) - key)


@inlined
def _weights(logits: Vector, peak: float, scale: float) -> Vector:
    return where(logits > -math.inf, 1.0, 0.0) if scale == COUNT else exp2(exponents(logits, peak, scale))


@kernel
def _weigh_list(row: Row, length: int, centre: float, scale: float) -> float:
    """Turn the logits in `row.keys` into the lists of keys and weights, and return their weight."""
    total, peak = 0.0, peak_of(row)
    store(row.keys, length, splat(-math.inf))
    for first in range(0, length, BLOCK):
        subtotal = splat(0.0)
        for index in range(first, min(first + BLOCK, length), LANES):
            logits = load(row.keys, index)
            weights = _weights(logits, peak, scale)
            store(row.keys, index, _keys(logits, centre))
            store(row.weights, index, weights)
            subtotal = subtotal + weights
        total += sum_lanes(subtotal)
    return total


@kernel
def gather(row: Row, centre: float, low: float, high: float, stride: int) -> int:
    """List in `row.keys` the logits whose key is from `low` up to, but not including, `high`."""
    length, bound = 0, splat(max(low, -LARGEST))
    count = list_blocks(row, _least_logit(centre, low))
    for listed in range(0, count, stride):
        prefetch_block(row.places[row.listed[min(listed + 4 * stride, count - 1)]] >> 3)  # a wide row outgrows L2
        values = read(row, row.listed[listed])
        for index in range(0, BLOCK, LANES):
            logits = load(values, index)
            keys = _keys(logits, centre)
            bits = (keys >= bound) & (keys < high)
            store_packed(row.keys, length, bits, logits)
            length += count_bits(bits)
    return length


@kernel
def _weight_from(row: Row, centre: float, low: float, scale: float) -> float:
    total, peak = 0.0, peak_of(row)
    for listed in range(list_blocks(row, _least_logit(centre, low))):
        values, subtotal = read(row, row.listed[listed]), splat(0.0)
        for index in range(0, BLOCK, LANES):
            logits = load(values, index)
            subtotal = subtotal + where(_keys(logits, centre) >= low, _weights(logits, peak, scale), 0.0)
        total += sum_lanes(subtotal)
    return total


@inlined
def _measure(row: Row, length: int, pivot: float) -> tuple[float, float, int]:
    """The weight above the pivot and at it, and the number of keys at it."""
    above, tied, ties = 0.0, 0.0, 0
    for first in range(0, length, BLOCK):
        higher = equal = splat(0.0)
        for index in range(first, min(first + BLOCK, length), LANES):
            keys, weights = load(row.keys, index), load(row.weights, index)
            higher, equal = higher + where(keys > pivot, weights, 0.0), equal + where(keys == pivot, weights, 0.0)
            ties += count_bits(keys == pivot)
        above, tied = above + sum_lanes(higher), tied + sum_lanes(equal)
    return above, tied, ties


@inlined
def _narrow(row: Row, length: int, low: float, high: float) -> int:
    """Keep only the keys strictly between two bounds."""
    kept = 0
    for first in range(0, length, LANES):
        keys, weights = load(row.keys, first), load(row.weights, first)
        bits = (keys > low) & (keys < high)
        store_packed(row.keys, kept, bits, keys)
        store_packed(row.weights, kept, bits, weights)
        kept += count_bits(bits)
    store(row.keys, kept, splat(-math.inf))
    return kept


@inlined
def _some_key(row: Row, length: int, attempt: int) -> float:
    return float(row.keys[(attempt * 2654435769 & 0xFFFFFFFF) * length >> 32])


@kernel
def _select(row: Row, length: int, target: float) -> tuple[Cut, float]:
    """Quickselect: the highest cut through the lists that keeps the weight `target`; the lowest, if none does.

    Also returns how much more than `target` the cut keeps.
    """
    cut, attempt = Cut(-math.inf, ALL_TIES), 1
    while length:
        one, two = _some_key(row, length, attempt), _some_key(row, length, attempt + 1)
        pivot, attempt = max(min(one, two), min(max(one, two), _some_key(row, length, attempt + 2))), attempt + 3
        above, tied, ties = _measure(row, length, pivot)
        low, high = pivot, math.inf
        if above + tied < target:
            cut, target, low, high = Cut(pivot, ALL_TIES), target - above - tied, -math.inf, pivot
        elif above < target:
            needed = max(1, math.ceil((target - above) * ties / tied - 1e-9))
            return Cut(pivot, needed if needed < ties else ALL_TIES), above + tied * needed / ties - target
        length = _narrow(row, length, low, high)
    return cut, 0.0


@kernel
def _estimate(row: Row, centre: float, high: float, scale: float, share: float) -> float:
    """By a sample, the key down to which the tokens below `high` hold `share` of their weight."""
    if not 0 < share < 1:
        return high if share <= 0 else -math.inf
    length = gather(row, centre, -math.inf, high, _SAMPLED)
    weight = _weigh_list(row, length, centre, scale)
    return _select(row, length, share * weight)[0].key if share * weight > 0 else -math.inf


@kernel
def cut_at_weight(
    row: Row, centre: float, scale: float, target: float, total: float, low: float, step: float
) -> tuple[Cut, float]:
    """The highest cut that keeps the weight `target`, out of `total`, and how much more it keeps.

    It lists one band of keys after another, until one holds the cut. The first reaches down to `low`, and each of the
    next few is `step` wide: that settles a peaked row. For a flat one, a sample says where the band should lie. Only
    speed rests on these guesses.
    """
    high, above, attempts = math.inf, 0.0, 0
    while True:
        length = gather(row, centre, low, high, 1)
        weight = _weigh_list(row, length, centre, scale)
        if above + weight >= target or not low > -LARGEST:
            return _select(row, length, target - above)
        high, above, attempts = low, above + weight, attempts + 1
        if attempts < 4 and length < _SHORT and (scale == COUNT or target < _SHORT / 4):  # no weight is above 1
            low -= step
        elif attempts < 6:
            share = (target - above) / (total - above)
            margin = 0.06 * math.sqrt(abs(share * (1 - share))) + 0.0005  # about three standard errors
            upper = _estimate(row, centre, high, scale, share - margin)
            weight = _weight_from(row, centre, upper, scale) if upper < high else above
            if weight < target:
                low, high, above = _estimate(row, centre, high, scale, share + margin), upper, weight
            else:
                low = upper
        else:
            low = -math.inf


@kernel
def cut_at_count(row: Row, count: int) -> Cut:
    """The cut that keeps the `count` largest logits."""
    length = 0  # that many block maxima are that many logits, so the cut is no lower than theirs
    group = 4 * LANES if count * 16 <= row.blocks else LANES  # the largest of every four will do for a small count
    for first in range(0, row.blocks, group):
        maxima = load(row.maxima, first)
        for other in range(first + LANES, min(first + group, row.blocks), LANES):
            maxima = maximum(load(row.maxima, other), maxima)
        store_packed(row.keys, length, maxima > -math.inf, maxima)
        length += count_bits(maxima > -math.inf)
    _weigh_list(row, length, BY_LOGIT, COUNT)
    few = length <= _SAMPLED and length < count
    low = -math.inf if few else _select(row, length, min(count, (length + 1) // 2))[0].key
    return cut_at_weight(row, BY_LOGIT, COUNT, count, length * group // LANES * BLOCK, low, 1.0)[0]


@inlined
def kept_lanes(keys: Vector, key: float, ties: int) -> tuple[int, int]:
    """The lanes that a cut keeps, and the ties left for later lanes."""
    dropped = keys == key if ties < ALL_TIES else 0
    while dropped and ties:
        dropped, ties = dropped & (dropped - 1), ties - 1
    return (keys >= key) ^ dropped, ties


@inlined
def keep(row: Row, centre: float, cut: Cut) -> None:
    """Mask all that the cut does not keep.

    The blocks are packed together, where the cache still has them from the last row. Since blocks only die, a later cut
    moves each to a place no further on than its own.
    """
    least, ties = _least_logit(centre, cut.key), cut.ties
    for listed in range(list_blocks(row, least)):
        block = row.listed[listed]
        values, best = read(row, block), splat(-math.inf)
        own = claim(row, block, row.kept, listed)
        for index in range(0, BLOCK, LANES):
            logits = load(values, index)
            bits, ties = kept_lanes(_keys(logits, centre), cut.key, ties)
            logits = where(bits, logits, -math.inf)
            store(own, index, logits)
            best = maximum(logits, best)
        row.maxima[block] = largest_lane(best)
    drop_blocks(row, least)


@inlined
def cut_at_logit(row: Row, least: float) -> Cut:
    """The cut that keeps every logit from `least` up, and the largest in any case."""
    rounded = np.float32(least)
    if rounded < least:
        rounded = np.nextafter(rounded, np.float32(math.inf))
    return Cut(min(float(rounded), peak_of(row)) if least == least else -math.inf, ALL_TIES)
