"""Truncation in float64, for rows at a very high temperature.

There every weight is so near 1 that float32 rounds away the differences between tokens, and those decide where a cut
falls. The loops here take one logit at a time, so ordinary rows never come to them.
"""

import math
from typing import NamedTuple

import numpy as np

from logitsmith.kernels.cpu.compiler import inlined, kernel
from logitsmith.kernels.cpu.row import BLOCK, Row, largest, list_blocks, peak_of, read, writable
from logitsmith.kernels.cpu.selection import ALL_TIES, BY_LOGIT, Cut

HOT = 100.0  # the temperature above which a row comes here
_MOST_MOVES = 8  # a cut that is further than this from float32's lies among tokens that have next to no weight


class _Edge(NamedTuple):
    """The lowest key that a cut keeps, and what lies around it."""

    key: float
    ties: int  # the number of tokens at the key
    tied: float  # their weight
    above: float  # the weight of the tokens with higher keys
    below: float  # the next lower key, or minus infinity


@inlined
def weight_and_mean(row: Row, temperature: float) -> tuple[float, float]:
    """The sum of the weights, and the mean of (logit - peak) under them."""
    peak, total, moment = np.float64(peak_of(row)), 0.0, 0.0
    for listed in range(list_blocks(row, -math.inf)):
        values = read(row, row.listed[listed])
        for index in range(BLOCK):
            if values[index] > -math.inf:
                gap = np.float64(values[index]) - peak
                weight = math.exp(gap / temperature)
                total, moment = total + weight, moment + weight * gap
    return total, moment / total


@inlined
def _key(logit: float, peak: float, mean: float) -> float:
    return logit if mean == BY_LOGIT else -abs(logit - peak - mean)


@kernel
def _edge_from(row: Row, mean: float, least: float, temperature: float) -> _Edge:
    """The edge of the cut that keeps every key from `least` up."""
    peak = np.float64(peak_of(row))
    lowest, ties, tied, above, below = math.inf, 0, 0.0, 0.0, -math.inf
    for listed in range(list_blocks(row, -math.inf)):
        values = read(row, row.listed[listed])
        for index in range(BLOCK):
            logit = np.float64(values[index])
            key = _key(logit, peak, mean)
            if key < least or logit == -math.inf:
                below = max(below, key)
                continue
            weight = math.exp((logit - peak) / temperature)
            if key < lowest:
                lowest, ties, tied, above = key, 1, weight, above + tied
            elif key == lowest:
                ties, tied = ties + 1, tied + weight
            else:
                above += weight
    return _Edge(lowest, ties, tied, above, below)


@kernel
def _keep(row: Row, mean: float, cut: Cut) -> None:
    peak, ties = np.float64(peak_of(row)), cut.ties
    for listed in range(list_blocks(row, -math.inf)):
        block = row.listed[listed]
        values = writable(row, block)
        for index in range(BLOCK):
            key = _key(np.float64(values[index]), peak, mean)
            if key == cut.key and ties:
                ties -= 1
            elif key <= cut.key:
                values[index] = -math.inf
        row.maxima[block] = largest(values, BLOCK)


@kernel
def keep_weight(row: Row, mean: float, guess: float, target: float, temperature: float) -> None:
    """Keep the best tokens that reach the weight `target`, moving the cut a key at a time from float32's `guess`.

    With BY_LOGIT as the `mean`, the best are the largest logits, and ties go to the lower id. Otherwise they are those
    nearest to the mean, and all ties stay.
    """
    edge = _edge_from(row, mean, guess, temperature)
    for _ in range(_MOST_MOVES):
        if (edge.above + edge.tied < target or not edge.ties) and edge.below > -math.inf:
            edge = _edge_from(row, mean, edge.below, temperature)
        elif edge.above >= target and edge.above > 0:
            edge = _edge_from(row, mean, np.nextafter(edge.key, math.inf), temperature)
        else:
            break
    ties = ALL_TIES
    if mean == BY_LOGIT and 0 <= target - edge.above < edge.tied:
        ties = max(1, math.ceil((target - edge.above) * edge.ties / edge.tied - 1e-9))
    _keep(row, mean, Cut(edge.key, ties))
