"""What leaves the kernel beside the token: logprobs, statistics and whole rows."""

import math
import sys

import numpy as np

from logitsmith.kernels.backend import SCALED_LIMIT
from logitsmith.kernels.cpu.compiler import inlined, kernel
from logitsmith.kernels.cpu.memory import AHEAD, Doubles, Floats, Longs, address_of, floats, halves, move
from logitsmith.kernels.cpu.row import BLOCK, LARGEST, Row, list_blocks, logit_at, peak_of, prefetch_block, read
from logitsmith.kernels.cpu.selection import cut_at_count, kept_lanes
from logitsmith.kernels.cpu.vector import LANES, count_bits, load, lowest_bit, maximum, store, store_past_cache, where
from logitsmith.kernels.cpu.weights import UNIT_SCALE, exp2, exponents, scale_of, total_weight, weight_and_depth
from logitsmith.kernels.layout import Value

_LOGPROB, _RANK, _SAMPLED_LOGPROB, _LOGIT, _ENTROPY, _LOG_Z, _LOG_Z_TEMPERATURE = (column.value for column in Value)
_HUGE = sys.float_info.max


@inlined
def _finite(value: float) -> float:
    return min(max(value, -_HUGE), _HUGE)


@kernel
def _rank(row: Row, token: int, logit: float) -> int:
    rank = 1
    for listed in range(list_blocks(row, logit)):
        block = row.listed[listed]
        values = read(row, block)
        for index in range(0, BLOCK, LANES):
            logits = load(values, index)
            lower_ids = (1 << min(max(token - block * BLOCK - index, 0), LANES)) - 1
            rank += count_bits((logits > logit) | (logits >= logit) & lower_ids)
    return rank


@inlined
def _sort(tokens: Longs, logits: Doubles, count: int) -> None:
    """Largest logit first, then lowest id. Shell sort needs no memory, and insertion alone is slow for a long list."""
    gap = count
    while gap > 1:
        gap = max(gap * 3 // 8, 1)
        for index in range(gap, count):
            token, logit, place = tokens[index], logits[index], index
            while place >= gap:
                earlier = place - gap
                if logits[earlier] > logit or (logits[earlier] == logit and tokens[earlier] < token):
                    break
                tokens[place], logits[place] = tokens[earlier], logits[earlier]
                place = earlier
            tokens[place], logits[place] = token, logit


@kernel
def _likeliest(row: Row, count: int, tokens: Longs, logits: Doubles) -> int:
    """Write the largest logits in descending order, and return how many there are."""
    key, ties = cut_at_count(row, count)
    key, found = max(key, -LARGEST), 0
    for listed in range(list_blocks(row, key)):
        block = row.listed[listed]
        values = read(row, block)
        for first in range(0, BLOCK, LANES):
            bits, ties = kept_lanes(load(values, first), key, ties)
            while bits and found < count:
                index, bits = first + lowest_bit(bits), bits & (bits - 1)
                tokens[found], logits[found] = block * BLOCK + index, values[index]
                found += 1
    _sort(tokens, logits, found)
    return found


@inlined
def logprobs(
    row: Row, temperature: float, token: int, count: int, values: Doubles, tokens: Longs, top: Doubles
) -> None:
    peak, logit = np.float64(peak_of(row)), logit_at(row, token)
    log_total = math.log(total_weight(row, scale_of(temperature)))
    values[_LOGPROB], values[_RANK] = _finite((logit - peak) / temperature - log_total), _rank(row, token, logit)
    for index in range(_likeliest(row, count, tokens, top) if count else 0):
        top[index] = _finite((top[index] - peak) / temperature - log_total)


@inlined
def sampled_logprob(row: Row, temperature: float, token: int, values: Doubles) -> None:
    gap = logit_at(row, token) - np.float64(peak_of(row))
    values[_SAMPLED_LOGPROB] = _finite(gap / temperature - math.log(total_weight(row, scale_of(temperature))))


@inlined
def statistics(row: Row, temperature: float, token: int, values: Doubles) -> None:
    peak = np.float64(peak_of(row))
    total, depth = weight_and_depth(row, UNIT_SCALE)
    values[_LOGIT], values[_ENTROPY] = logit_at(row, token), math.log(total) + depth
    values[_LOG_Z] = peak + math.log(total)
    values[_LOG_Z_TEMPERATURE] = _finite(peak / temperature + math.log(total_weight(row, scale_of(temperature))))


@kernel
def export(row: Row, temperature: float, as_probabilities: bool, output: Floats, size: int, past_cache: bool) -> None:
    """Write the row divided by the temperature, or its softmax. The live tokens' bit mask is left in `row.keys`."""
    peak, scale = peak_of(row), scale_of(temperature)
    shift = peak if temperature != 1 and abs(peak) > SCALED_LIMIT * temperature else 0.0
    factor = 1 / total_weight(row, scale) if as_probabilities else min(1 / temperature, LARGEST)
    whole_blocks, pieces = size // BLOCK, halves(address_of(row.keys))
    for block in range(row.blocks):
        values = read(row, block) if row.maxima[block] > -math.inf else row.nothing
        target = floats(address_of(output) + block * BLOCK * 4) if block < whole_blocks else row.weights
        streams = past_cache and block < whole_blocks and address_of(output) % 64 == 0
        if not streams:
            prefetch_block(address_of(target) + AHEAD)
        for index in range(0, BLOCK, LANES):
            logits = load(values, index)
            pieces[(block * BLOCK + index) // LANES] = logits > -math.inf
            if as_probabilities:
                result = exp2(exponents(logits, peak, scale)) * factor
            else:
                result = where(logits > -math.inf, maximum((logits - shift) * factor, -LARGEST), -math.inf)
            if streams:
                store_past_cache(target, index, result)
            else:
                store(target, index, result)
    move(address_of(output) + whole_blocks * BLOCK * 4, address_of(row.weights), size % BLOCK * 4)
