"""Masks, biases, penalties and processors' sparse edits."""

import math

import numpy as np

from logitsmith.kernels.cpu.compiler import inlined, kernel
from logitsmith.kernels.cpu.memory import Floats, Ints, Slot, address_of, halves, longs, record_reader
from logitsmith.kernels.cpu.row import (
    BLOCK,
    FLOAT32,
    LARGEST,
    UNKNOWN,
    Row,
    best_token,
    claim,
    drop_blocks,
    largest,
    list_blocks,
    logit_at,
    next_live_block,
    patch,
    peak_of,
    read,
    unpatched_logit,
    writable,
)
from logitsmith.kernels.cpu.vector import LANES, load, store, where
from logitsmith.kernels.layout import ENTRY, STOPS

_entry = record_reader(ENTRY)
_BAND = 1.0  # nats
_MOST_TRIED = 32  # bands and blocks, in the search for a high edited logit


@kernel
def apply_mask(row: Row, address: int, words: int) -> None:
    pieces, pairs = halves(address), longs(address)
    for block in range(row.blocks):
        if 4 * block + 4 <= words:
            if pairs[2 * block] & pairs[2 * block + 1] == -1:
                continue
            if pairs[2 * block] | pairs[2 * block + 1] == 0:
                # A `scan` may follow, which reads every block.
                row.maxima[block], row.places[block] = -math.inf, address_of(row.nothing) * 8 + FLOAT32
        if row.maxima[block] > -math.inf:
            values = read(row, block)
            own = claim(row, block, row.copies, block)
            for index in range(0, BLOCK, LANES):
                piece = (block * BLOCK + index) // LANES
                store(own, index, where(pieces[piece] if piece < 2 * words else 0, load(values, index), -math.inf))
            if row.maxima[block] < UNKNOWN:
                row.maxima[block] = largest(own, BLOCK)


@inlined
def open_block(row: Row, block: int) -> None:
    writable(row, block)
    row.maxima[block] = UNKNOWN


@inlined
def _is_open(row: Row, token: int) -> bool:
    """Make `row.copies[token]` the token's logit, unless its block is dead."""
    block = token >> 7
    if -math.inf < row.maxima[block] < UNKNOWN:
        open_block(row, block)
    return bool(row.maxima[block] == UNKNOWN)


@kernel
def refresh(row: Row) -> None:
    for index in range(list_blocks(row, UNKNOWN)):
        row.maxima[row.listed[index]] = largest(read(row, row.listed[index]), BLOCK)


@inlined
def _bounded(value: float) -> float:
    return min(max(value, -LARGEST), LARGEST)


@kernel
def find_entry(entries: int, low: int, high: int, token: int) -> int:
    """The first index in [low, high) whose token is at least `token`."""
    while low < high:
        middle = (low + high) >> 1
        if _entry(entries, middle).token < token:
            low = middle + 1
        else:
            high = middle
    return low


@inlined
def _edited(slot: Slot, entries: int, index: int, logit: float) -> float:
    entry = _entry(entries, index)
    biased, factor = logit + entry.bias, slot.repetition_penalty if entry.seen > 0 else 1.0
    value = max(biased, 0.0) / factor + min(biased, 0.0) * factor  # a branch on the sign would be mispredicted
    value -= slot.frequency_penalty * entry.count + slot.presence_penalty * min(entry.count, 1)
    return _bounded(value) if biased > -math.inf else -math.inf


@kernel
def drop_hopeless(row: Row, slot: Slot, entries: int, reach: float) -> float:
    """Kill the blocks that cannot end within `reach` of the peak, so that their entries are never looked at.

    Returns the logit below which a token cannot, edited or not.
    """
    end, best = slot.start + slot.length, -math.inf
    # Any edited logit is a lower bound on the peak. Penalties may sink the largest, so the next largest are tried too.
    low, high, tried = np.float64(peak_of(row)), math.inf, 0
    while best < high - _BAND and tried < _MOST_TRIED:
        for listed in range(min(list_blocks(row, low), _MOST_TRIED)):
            block = row.listed[listed]
            if row.maxima[block] < high:
                token, logit = best_token(row, block), np.float64(row.maxima[block])
                index = find_entry(entries, slot.start, end, token)
                has_entry = index < end and _entry(entries, index).token == token
                best, tried = max(best, _edited(slot, entries, index, logit) if has_entry else logit), tried + 1
        low, high, tried = low - _BAND, low, tried + 1
    least = best - reach - slot.lift - 1e-5 * (abs(best) + reach + slot.lift + 1)  # with room for float32's rounding
    drop_blocks(row, least)
    return float(least)


@kernel
def apply_entries(row: Row, slot: Slot, entries: int, least: float) -> None:
    """As patches: a history touches hundreds of blocks, seldom changes a maximum, and few are read again.

    A logit below `least` is left as it is.
    """
    index, end, count = slot.start, slot.start + slot.length, 0
    while index < end:
        token = _entry(entries, index).token
        top = row.maxima[token >> 7]
        if top == -math.inf:
            index = find_entry(entries, index + 1, end, next_live_block(row, token >> 7) * BLOCK)
            continue
        old = unpatched_logit(row, token)
        if old < least:
            index += 1
            continue
        new = _edited(slot, entries, index, old)
        index, count = index + 1, count + 1
        patch(row, count, token, new)
        if max(old, new) >= top:
            row.maxima[token >> 7] = UNKNOWN
    refresh(row)


@kernel
def apply_edits(row: Row, tokens: Ints, biases: Floats, start: int, end: int) -> None:
    for index in range(start, end):
        if _is_open(row, tokens[index]):
            value = np.float64(row.copies[tokens[index]]) + biases[index]
            row.copies[tokens[index]] = _bounded(value) if value > -math.inf else value


@kernel
def hold_back_stops(row: Row, slot: Slot, entries: int) -> None:
    """min_tokens: mask the stop tokens, unless they are all that is left."""
    for index in range(slot.length):
        entry = _entry(entries, slot.start + index)
        if entry.flags & STOPS:
            row.keys[index] = logit_at(row, entry.token)
            if _is_open(row, entry.token):
                row.copies[entry.token] = -math.inf
    refresh(row)
    if peak_of(row) > -math.inf:
        return
    for index in range(slot.length):
        entry = _entry(entries, slot.start + index)
        if entry.flags & STOPS and row.keys[index] > -math.inf:
            row.copies[entry.token], row.maxima[entry.token // BLOCK] = row.keys[index], UNKNOWN
    refresh(row)
