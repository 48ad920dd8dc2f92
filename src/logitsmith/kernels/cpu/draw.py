"""The draw: one uniform number picks a group of blocks, then a block, and then a token in it."""

from typing import Any

import numpy as np

from logitsmith.kernels.cpu.compiler import inlined, kernel
from logitsmith.kernels.cpu.memory import Floats, Slot
from logitsmith.kernels.cpu.row import BLOCK, Row, best_token, list_blocks, peak_of, read
from logitsmith.kernels.cpu.vector import LANES, load, store
from logitsmith.kernels.cpu.weights import exp2, exponents, weight_bounds
from logitsmith.kernels.rng import GOLDEN, MIX_1, MIX_2

_GOLDEN, _MIX_1, _MIX_2 = (np.uint64(constant) for constant in (GOLDEN, MIX_1, MIX_2))


@inlined
def _mix(bits: Any) -> Any:
    bits = (bits ^ bits >> np.uint64(30)) * _MIX_1
    bits = (bits ^ bits >> np.uint64(27)) * _MIX_2
    return bits ^ bits >> np.uint64(31)


@kernel
def uniform(slot: Slot, lane: int) -> float:
    """As `rng.uniform`."""
    counter = _mix(_GOLDEN * np.uint64((slot.position << 32) + lane + 1))
    return float(_mix(np.uint64(slot.key) ^ counter) >> np.uint64(11)) * 2.0**-53


@kernel
def _pick(weights: Floats, first: int, count: int, share: float) -> tuple[int, float]:
    """The first item at which the running sum passes `share` of the whole, and how far into it that is, from 0 to 1.

    The sums are taken afresh in float64, since a float32 one has lost its lightest terms. An item of no weight is never
    picked, even if rounding leaves the target at the very end.
    """
    target, last, before = 0.0, first, 0.0
    for index in range(first, first + count):
        target += weights[index]
    target *= share
    for index in range(first, first + count):
        if before + weights[index] > target:
            return index, (target - before) / weights[index]
        before += weights[index]
        last = index if weights[index] > 0 else last
    return last, 1.0


@inlined
def argmax(row: Row) -> int:
    """The lowest id that has the largest logit."""
    list_blocks(row, peak_of(row))
    return best_token(row, row.listed[0])


@kernel
def draw(row: Row, scale: float, chance: float) -> int:
    attempt = 0
    while True:
        _, doubt = weight_bounds(row, scale, attempt)
        group, share = _pick(row.keys, 0, (row.blocks + LANES - 1) // LANES, chance)
        block, share = _pick(row.masses, group * LANES, LANES, share)
        values = read(row, block)
        for index in range(0, BLOCK, LANES):
            store(row.weights, index, exp2(exponents(load(values, index), row.maxima[block], scale)))
        index, share = _pick(row.weights, 0, BLOCK, share)
        # Wherever the weight in doubt lies, it moves the point drawn by no more than itself, relative to this token.
        weight = 2.0 ** ((np.float64(values[index]) - peak_of(row)) * scale)
        if doubt == 0 or doubt < min(share, 1 - share) * weight:
            return block * BLOCK + index
        attempt += 1
