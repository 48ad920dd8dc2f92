"""Softmax weights: 2 ** ((logit - peak) * scale), where the scale is log2(e) / temperature.

Each block's sum is relative to its own maximum. So sums can be taken while the row first streams in from memory,
before its peak is known, and an edit spoils only the sum of its own block.
"""

import math

import numpy as np

from logitsmith.kernels.cpu.compiler import inlined, kernel
from logitsmith.kernels.cpu.memory import Floats, address_of, floats, prefetch
from logitsmith.kernels.cpu.row import BLOCK, FLOAT32, LARGEST, STALE, Row, peak_of, read, widened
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
_AHEAD = 8192  # bytes; the hardware's own prefetcher stops at each page's end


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


@inlined
def _sum_block(row: Row, block: int, values: Floats, scale: float) -> None:
    total, top = splat(0.0), row.maxima[block]
    for index in range(0, BLOCK, LANES):
        value, power = _exp2_factors(exponents(load(values, index), top, scale))
        total = multiply_add(value, power, total)
    row.sums[block], row.sum_scales[block] = sum_lanes(total), scale


@inlined
def _moments_of_block(row: Row, block: int, values: Floats, scale: float) -> None:
    total, moment, top = splat(0.0), splat(0.0), row.maxima[block]
    for index in range(0, BLOCK, LANES):
        exponent = exponents(load(values, index), top, scale)
        weight = exp2(exponent)
        total, moment = total + weight, multiply_add(weight, exponent, moment)
    row.moment_sums[block], row.moments[block] = sum_lanes(total), sum_lanes(moment)
    row.moment_scales[block] = scale


@kernel
def scan(row: Row, scale: float, moment_scale: float) -> bool:
    """The one pass over the caller's memory: find the maxima, and fill the caches whose scale is not STALE.

    Returns whether the row is free of NaN and plus infinity.
    """
    probe, earlier, sums = splat(0.0), row.scratch, scale != STALE and scale != moment_scale
    for block in range(row.blocks):
        place = row.places[block]
        for line in range(0, BLOCK * 2, 64):
            prefetch((place >> 3) + _AHEAD + line)
        if place & 3 == FLOAT32:
            for line in range(BLOCK * 2, BLOCK * 4, 64):
                prefetch((place >> 3) + _AHEAD + line)
        values = widened(place, floats(address_of(row.scratch) + (block & 1) * BLOCK * 4))
        best = total = load(values, 0)
        for index in range(LANES, BLOCK, LANES):
            logits = load(values, index)
            best, total = maximum(logits, best), total + logits
        row.maxima[block], probe = largest_lane(best), probe + total
        # One block behind, so that nothing waits for the maximum just found.
        if block and moment_scale != STALE:
            _moments_of_block(row, block - 1, earlier, moment_scale)
        if block and sums:
            _sum_block(row, block - 1, earlier, scale)
        earlier = values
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


@kernel
def total_weight(row: Row, scale: float) -> float:
    """The sum of the weights. It leaves each block's in `row.masses`, and each vector of those summed in `row.keys`."""
    peak, total = peak_of(row), 0.0
    for first in range(0, row.blocks, LANES):
        maxima = load(row.maxima, first)
        live, mass = maxima > -math.inf, 0.0
        if live:
            # Either cache will do: multiplying by a power of two is exact, so their sums have the same bits.
            in_moments = load(row.moment_scales, first) == scale
            stale = live & ~(in_moments | (load(row.sum_scales, first) == scale))
            while stale:
                block, stale = first + lowest_bit(stale), stale & (stale - 1)
                _sum_block(row, block, read(row, block), scale)
            sums = where(in_moments, load(row.moment_sums, first), load(row.sums, first))
            masses = where(live, sums * exp2(exponents(maxima, peak, scale)), 0.0)
            store(row.masses, first, masses)
            mass = sum_lanes(masses)
        row.keys[first // LANES] = mass
        total += mass
    return total


@kernel
def weight_and_depth(row: Row, scale: float) -> tuple[float, float]:
    """The sum of the weights, and the mean of -ln(weight) under them. The entropy is ln(sum) + that depth."""
    peak, total, moment = peak_of(row), 0.0, 0.0
    for first in range(0, row.blocks, LANES):
        maxima = load(row.maxima, first)
        live = maxima > -math.inf
        stale = live & ~(load(row.moment_scales, first) == scale)
        while stale:
            block, stale = first + lowest_bit(stale), stale & (stale - 1)
            _moments_of_block(row, block, read(row, block), scale)
        exponent, sums = exponents(maxima, peak, scale), load(row.moment_sums, first)
        factor = exp2(exponent)
        total += sum_lanes(where(live, sums * factor, 0.0))
        moment += sum_lanes(where(live, multiply_add(sums, exponent, load(row.moments, first)) * factor, 0.0))
    return total, -moment / total / LOG2_E
