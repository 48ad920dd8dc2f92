"""Temperature and the truncation rules. Each rule finds a cut, and keeps what the cut keeps."""

import math

import numpy as np

from logitsmith.kernels.cpu.compiler import inlined, kernel
from logitsmith.kernels.cpu.draw import uniform
from logitsmith.kernels.cpu.hot import HOT, keep_weight, weight_and_mean
from logitsmith.kernels.cpu.memory import Slot
from logitsmith.kernels.cpu.row import BLOCK, LARGEST, Row, largest, list_blocks, peak_of, read, writable
from logitsmith.kernels.cpu.selection import (
    ALL_TIES,
    BY_LOGIT,
    Cut,
    cut_at_count,
    cut_at_logit,
    cut_at_weight,
    gather,
    keep,
)
from logitsmith.kernels.cpu.vector import LANES, count_bits, load, lowest_bit, multiply_add, splat, sum_lanes, where
from logitsmith.kernels.cpu.weights import UNIT_SCALE, scale_of, total_weight, weight_and_depth, weight_bounds
from logitsmith.kernels.rng import XTC_LANE

_BAND = 3.0  # nats: how much deeper each attempt at a nucleus looks


@inlined
def keep_best(row: Row) -> None:
    keep(row, BY_LOGIT, Cut(float(peak_of(row)), 1))


@kernel
def _keep_from(row: Row, least: float) -> None:
    keep(row, BY_LOGIT, cut_at_logit(row, least))


@inlined
def _logit_of(row: Row, weight: float, temperature: float) -> float:
    return float(peak_of(row) + temperature * math.log(weight))


@kernel
def _count_live(row: Row) -> int:
    count = 0
    for listed in range(list_blocks(row, -math.inf)):
        values = read(row, row.listed[listed])
        for index in range(0, BLOCK, LANES):
            count += count_bits(load(values, index) > -math.inf)
    return count


@kernel
def _spread(row: Row) -> float:
    """The population standard deviation of the live logits."""
    peak, count, total, squares = np.float64(peak_of(row)), 0, 0.0, 0.0
    for listed in range(list_blocks(row, -math.inf)):
        values, top = read(row, row.listed[listed]), row.maxima[row.listed[listed]]
        first, second, live = splat(0.0), splat(0.0), 0
        for index in range(0, BLOCK, LANES):
            logits = load(values, index)
            bits = logits > -math.inf
            gap = where(bits, logits - top, 0.0)
            first, second, live = first + gap, multiply_add(gap, gap, second), live + count_bits(bits)
        gaps, gap_squares = np.float64(sum_lanes(first)), np.float64(sum_lanes(second))
        if gap_squares == math.inf:  # as when float32's lowest value stands in for a mask
            gaps = gap_squares = np.float64(0)
            for index in range(BLOCK):
                wide = np.float64(values[index]) - top if values[index] > -math.inf else 0.0
                gaps, gap_squares = gaps + wide, gap_squares + wide * wide
        shift = top - peak
        count, total = count + live, total + gaps + live * shift
        squares += gap_squares + shift * (2 * gaps + live * shift)
    return math.sqrt(max(squares / count - (total / count) ** 2, 0.0))


@kernel
def _temperature(row: Row, slot: Slot) -> float:
    if slot.dynatemp_range == 0:
        return float(slot.temperature)
    count = _count_live(row)
    total, depth = weight_and_depth(row, UNIT_SCALE)
    low, high = max(slot.temperature - slot.dynatemp_range, 0.0), min(slot.temperature + slot.dynatemp_range, 1.7e308)
    if count > 1:
        unsure = min(max((math.log(total) + depth) / math.log(count), 0.0), 1.0)
        temperature = low + (high - low) * math.pow(unsure, slot.dynatemp_exponent)
        if temperature > 0:
            return float(temperature)
    keep_best(row)
    return float(slot.temperature)


@inlined
def _total(row: Row, temperature: float) -> float:
    return weight_and_mean(row, temperature)[0] if temperature > HOT else total_weight(row, scale_of(temperature))


@inlined
def _total_and_depth(row: Row, temperature: float) -> tuple[float, float]:
    if temperature > HOT:
        total, mean = weight_and_mean(row, temperature)
        return total, -mean / temperature
    return weight_and_depth(row, scale_of(temperature))


@inlined
def _bounds(row: Row, temperature: float, attempt: int) -> tuple[float, float]:
    """As `weight_bounds`."""
    if temperature > HOT:
        return weight_and_mean(row, temperature)[0], 0.0
    return weight_bounds(row, scale_of(temperature), attempt)


@inlined
def _top_p(row: Row, share: float, temperature: float) -> None:
    """The cut for the least total that the bounds allow is the true one if it keeps enough for the greatest too."""
    attempt, cut, kept = 0, Cut(-math.inf, ALL_TIES), -math.inf  # `kept` is the weight that the cut keeps
    # A cut holds only over a range of totals as wide as its last token's weight, so it is not sought while the doubt
    # is larger. Until a cut has shown that weight, the share to be dropped stands in for it.
    promising = 1 - share
    while True:
        total, doubt = _bounds(row, temperature, attempt)
        if share * total > kept and doubt <= promising:
            # The nucleus nearly always ends above 1/16 of the weight to be dropped.
            low = min(_logit_of(row, (1 - share) * total / 16, temperature), peak_of(row))
            scale, step = scale_of(temperature), _BAND * temperature
            cut, spare = cut_at_weight(row, BY_LOGIT, scale, share * total, total, low, step)
            kept, promising = share * total + max(spare, 0.0), math.exp((cut.key - peak_of(row)) / temperature)
        if share * (total + doubt) <= kept:
            break
        attempt += 1
    if temperature > HOT:
        keep_weight(row, BY_LOGIT, cut.key, share * total, temperature)
    else:
        keep(row, BY_LOGIT, cut)


@inlined
def _epsilon(row: Row, cutoff: float, temperature: float) -> None:
    """The cut is the true one if no logit lies between the cuts that the two bounds on the total give."""
    attempt = 0
    while True:
        total, doubt = _bounds(row, temperature, attempt)
        low = cut_at_logit(row, _logit_of(row, cutoff * total, temperature))
        high = cut_at_logit(row, _logit_of(row, cutoff * (total + doubt), temperature))
        if doubt == 0 or gather(row, BY_LOGIT, low.key, high.key, 1) == 0:
            break
        attempt += 1
    keep(row, BY_LOGIT, low)


@inlined
def _typical(row: Row, share: float, temperature: float) -> None:
    total, depth = _total_and_depth(row, temperature)
    # Logits that lie close together have weights near 1 at any temperature.
    is_flat = temperature <= HOT and 0 < depth < 1 / HOT and total > 4
    if is_flat:
        total, mean = weight_and_mean(row, temperature)
        depth = -mean / temperature
    # A token's surprise is as far from the entropy as its logit is from the mean logit.
    mean, step = -depth * temperature, _BAND * temperature
    centre = max(peak_of(row) + mean, -LARGEST)
    cut, _ = cut_at_weight(row, centre, scale_of(temperature), share * total, total, -step / 8, step)
    if temperature > HOT or is_flat:
        keep_weight(row, mean, cut.key, share * total, temperature)
    else:
        keep(row, centre, Cut(cut.key, ALL_TIES))


@kernel
def _xtc(row: Row, threshold: float, temperature: float) -> None:
    weight = threshold * _total(row, temperature)
    if weight > 1:
        return
    least = max(cut_at_logit(row, _logit_of(row, weight, temperature)).key, -LARGEST)
    spared, spared_logit = 0, math.inf
    for listed in range(list_blocks(row, least)):
        block = row.listed[listed]
        values = writable(row, block)
        for first in range(0, BLOCK, LANES):
            bits = load(values, first) >= least
            while bits:
                index, bits = first + lowest_bit(bits), bits & (bits - 1)
                if values[index] < spared_logit:
                    spared, spared_logit = block * BLOCK + index, values[index]
                values[index] = -math.inf
        row.maxima[block] = largest(values, BLOCK)
    row.copies[spared] = row.maxima[spared // BLOCK] = spared_logit


@inlined
def reach_of(slot: Slot) -> float:
    """How far below the peak a logit may lie and still matter, as far as the settings alone tell."""
    if slot.temperature == 0:
        return 0.0
    if slot.min_p == 0 or slot.top_n_sigma > 0 or slot.dynatemp_range > 0:
        return math.inf
    return float(-math.log(slot.min_p) * (1.0 if slot.temperature_last else slot.temperature))


@inlined
def before_invariants(row: Row, slot: Slot) -> float:
    """The stages up to Stage.SCALED. The logits are never scaled: this returns the temperature to read them at."""
    temperature = 1.0 if slot.temperature_last else _temperature(row, slot)
    if slot.top_n_sigma > 0:
        _keep_from(row, peak_of(row) - slot.top_n_sigma * _spread(row))
    if slot.min_p > 0:
        _keep_from(row, _logit_of(row, slot.min_p, temperature))
    return temperature


@inlined
def after_invariants(row: Row, slot: Slot, temperature: float) -> float:
    """The remaining stages. Returns the temperature of the draw."""
    if slot.top_k > 0:
        keep(row, BY_LOGIT, cut_at_count(row, slot.top_k))
    if slot.top_p < 1:
        _top_p(row, slot.top_p, temperature)
    if slot.typical_p < 1:
        _typical(row, slot.typical_p, temperature)
    if slot.epsilon_cutoff > 0:
        _epsilon(row, slot.epsilon_cutoff, temperature)
    if slot.eta_cutoff > 0:
        total, depth = _total_and_depth(row, temperature)
        weight = min(slot.eta_cutoff * total, math.sqrt(slot.eta_cutoff) * math.exp(-depth))
        _keep_from(row, _logit_of(row, weight, temperature))
    if slot.xtc_threshold <= 0.5 and uniform(slot, XTC_LANE) < slot.xtc_probability:
        _xtc(row, slot.xtc_threshold, temperature)
    return _temperature(row, slot) if slot.temperature_last else temperature
