"""Softmax weights: 2 ** ((logit - peak) * scale), where the scale is log2(e) / temperature.

Each block's sum is relative to its own maximum. So sums can be taken while the row first streams in from memory,
before its peak is known, and an edit spoils only the sum of its own block.

A block weighs between 1 and 128 times as much as its maximum. Top-p and the draw sum the heavy blocks, bound the rest,
and go deeper only while the two bounds would give different results. On a peaked row that spares most exponentials.
"""

import math

import numpy as np

from logitsmith.kernels.cpu.compiler import inlined, kernel
from logitsmith.kernels.cpu.memory import AHEAD
from logitsmith.kernels.cpu.row import BLOCK, FLOAT32, LARGEST, STALE, Row, peak_of, prefetch_block, read, widened
from logitsmith.kernels.cpu.vector import (
    ALL_LANES,
    LANES,
    Vector,
    largest_lane,
    load,
    low_bits_as_exponent,
    lowest_bit,
    maximum,
    multiply_add,
    splat,
    store,
    sum_lanes,
    where,
)

LOG2_E = 1 / math.log(2)
UNIT_SCALE = float(np.float32(LOG2_E))
_ROUNDER = 1.5 * 2**23 + 127  # adding it leaves the nearest integer, biased as an exponent, in the low bits
FIRST_DEPTH = 12.0  # nats below the peak: the blocks that the first attempt sums
_DEEPER = 2.0  # nats, for each further attempt
_BOUNDED_ATTEMPTS = 5  # the next sums every block


@inlined
def scale_of(temperature: float) -> float:
    return float(np.float32(min(LOG2_E / temperature, LARGEST)))


@inlined
def exponents(logits: Vector, peak: float, scale: float) -> Vector:
    """Clamped to -127, which `exp2` turns into exactly 0. So is the NaN of a masked logit times a scale of 0."""
    return maximum((logits - peak) * scale, -127.0)


@inlined
def _exp2_factors(exponent: Vector) -> tuple[Vector, Vector]:
    """A minimax polynomial for the fraction, good to 2e-7 and exact at 0, and a power of two for the rest."""
    rounded = exponent + _ROUNDER
    fraction = exponent - (rounded - _ROUNDER)
    value = multiply_add(fraction, 0.0013264727, 0.009671513)
    value = multiply_add(value, fraction, 0.055507336)
    value = multiply_add(value, fraction, 0.24022242)
    value = multiply_add(value, fraction, 0.693147)
    return multiply_add(value, fraction, 1.0), low_bits_as_exponent(rounded)


@inlined
def exp2(exponent: Vector) -> Vector:
    value, power = _exp2_factors(exponent)
    return value * power


@kernel
def _sum_blocks(row: Row, first: int, blocks: int, scale: float, ahead: int) -> None:
    """`blocks` has a bit for each block from `first` on. Memory would idle meanwhile, so it prefetches by `ahead`."""
    while blocks:
        block, blocks = first + lowest_bit(blocks), blocks & (blocks - 1)
        prefetch_block((row.places[block] >> 3) + ahead)
        values, total, top = read(row, block), splat(0.0), row.maxima[block]
        for index in range(0, BLOCK, LANES):
            value, power = _exp2_factors(exponents(load(values, index), top, scale))
            total = multiply_add(value, power, total)
        row.sums[block], row.sum_scales[block] = sum_lanes(total), scale


@kernel
def _moments_of_blocks(row: Row, first: int, blocks: int, scale: float, ahead: int) -> None:
    while blocks:
        block, blocks = first + lowest_bit(blocks), blocks & (blocks - 1)
        prefetch_block((row.places[block] >> 3) + ahead)
        values, total, moment, top = read(row, block), splat(0.0), splat(0.0), row.maxima[block]
        for index in range(0, BLOCK, LANES):
            exponent = exponents(load(values, index), top, scale)
            weight = exp2(exponent)
            total, moment = total + weight, multiply_add(weight, exponent, moment)
        row.moment_sums[block], row.moments[block] = sum_lanes(total), sum_lanes(moment)
        row.moment_scales[block] = scale


@kernel
def scan(row: Row, scale: float, moment_scale: float, reach: float) -> bool:
    """The one pass over the caller's memory: find the maxima, and fill the caches whose scale is not STALE.

    Sums at `scale` are taken only within `reach` of the largest logit so far.
    Returns whether the row is free of NaN and plus infinity.
    """
    probe, peak = splat(0.0), -math.inf
    for first in range(0, row.blocks, LANES):
        for block in range(first, min(first + LANES, row.blocks)):
            place = row.places[block]
            if place & 3 == FLOAT32 or block & 1:  # two blocks of 16-bit logits fill what one prefetch covers
                prefetch_block((place >> 3) + AHEAD)
            values = widened(place, row.scratch)
            best = total = load(values, 0)
            for index in range(LANES, BLOCK, LANES):
                logits = load(values, index)
                best, total = maximum(logits, best), total + logits
            row.maxima[block], probe = largest_lane(best), probe + total
        if moment_scale != STALE:
            _moments_of_blocks(row, first, load(row.maxima, first) > -math.inf, moment_scale, 2 * AHEAD)
        if scale != STALE and scale != moment_scale:
            maxima = load(row.maxima, first)
            peak = max(peak, largest_lane(maxima))
            heavy = maxima > peak - reach
            if heavy:
                _sum_blocks(row, first, heavy, scale, 2 * AHEAD)
    return bool((probe < math.inf) == ALL_LANES or _is_finite(row))


@kernel
def _is_finite(row: Row) -> bool:
    """`maximum` can lose a NaN, but a sum cannot. It can overflow, though, so a suspect row is looked at again."""
    for block in range(row.blocks):
        values = read(row, block)
        for index in range(0, BLOCK, LANES):
            if (load(values, index) < math.inf) != ALL_LANES:
                return False
    return True


@inlined
def weight_bounds(row: Row, scale: float, attempt: int) -> tuple[float, float]:
    """A lower bound on the sum of the weights, and how much more that sum may be. Later attempts leave less doubt.

    It leaves each block's part of the bound in `row.masses`, and each vector of those summed in `row.keys`. The result
    does not depend on which sums happen to be cached, so asking for logprobs cannot change a token.
    """
    peak, total, unsummed = peak_of(row), 0.0, splat(0.0)
    depth = (FIRST_DEPTH + attempt * _DEEPER) * LOG2_E if attempt < _BOUNDED_ATTEMPTS else math.inf
    for first in range(0, row.blocks, LANES):
        maxima = load(row.maxima, first)
        live, mass = maxima > -math.inf, 0.0
        if live:
            exponent = exponents(maxima, peak, scale)
            heavy, weights = live & (exponent > -depth), exp2(exponent)
            # Either cache will do: multiplying by a power of two is exact, so their sums have the same bits.
            in_moments = load(row.moment_scales, first) == scale
            stale = heavy & ~(in_moments | (load(row.sum_scales, first) == scale))
            if stale:
                _sum_blocks(row, first, stale, scale, AHEAD // 4)
            sums = where(in_moments, load(row.moment_sums, first), load(row.sums, first))
            masses = where(heavy, sums * weights, weights)
            store(row.masses, first, masses)
            mass, unsummed = sum_lanes(masses), unsummed + where(heavy, 0.0, weights)
        row.keys[first // LANES] = mass
        total += mass
    return total, (BLOCK - 1) * np.float64(sum_lanes(unsummed))


@inlined
def total_weight(row: Row, scale: float) -> float:
    return weight_bounds(row, scale, _BOUNDED_ATTEMPTS)[0]


@kernel
def weight_and_depth(row: Row, scale: float) -> tuple[float, float]:
    """The sum of the weights, and the mean of -ln(weight) under them. The entropy is ln(sum) + that depth."""
    peak, total, moment = peak_of(row), 0.0, 0.0
    for first in range(0, row.blocks, LANES):
        maxima = load(row.maxima, first)
        live = maxima > -math.inf
        stale = live & ~(load(row.moment_scales, first) == scale)
        if stale:
            _moments_of_blocks(row, first, stale, scale, AHEAD // 4)
        exponent, sums = exponents(maxima, peak, scale), load(row.moment_sums, first)
        factor = exp2(exponent)
        total += sum_lanes(where(live, sums * factor, 0.0))
        moment += sum_lanes(where(live, multiply_add(sums, exponent, load(row.moments, first)) * factor, 0.0))
    return total, -moment / total / LOG2_E
