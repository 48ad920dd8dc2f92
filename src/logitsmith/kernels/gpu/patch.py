"""Turns a row's masks, entries and edits into an overlay that any block of logits can be read through.

One program serves one row. Its threads pass data through global memory, so barriers part the phases.
"""

import triton.language as tl

from logitsmith.kernels.gpu import records as r
from logitsmith.kernels.gpu.records import (
    BLOCK,
    ENTRY_WORDS,
    INF,
    LARGEST,
    NONE,
    SPAN,
    TILE,
    Inputs,
    Logits,
    Scratch,
    jit,
    real,
    words_of,
)
from logitsmith.kernels.gpu.rows import (
    Row,
    block_count,
    load_blocks,
    load_raw,
    open_row,
    patch_index,
    popcount,
    row_index,
)


@jit
def patch(logits: Logits, inputs: Inputs, scratch: Scratch, BLOCKS: tl.constexpr) -> None:
    record = inputs.table + row_index() * r.ROW_FIELDS
    address = tl.load(record + r.ADDRESS)
    if r.is_live(address) & (tl.load(record + r.EDITED) != 0):
        slot, row = r.slot_at(address), open_row(logits, inputs, scratch, 0, BLOCKS)
        entries, length = words_of(slot) + tl.load(slot + r.START), tl.load(slot + r.LENGTH)
        first = tl.load(record + r.EDIT_START)
        tokens, edits = inputs.edit_tokens + first, tl.load(record + r.EDIT_END) - first

        _intersect_masks(row, slot, inputs.masks, tl.load(record + r.STEP_MASK))
        _index_patches(row, entries, length, tokens, edits)
        _copy_logits(row, tokens, edits)
        _apply_entries(row, slot, entries, length)
        _apply_edits(row, tokens, inputs.edit_values + first, edits)
        if (tl.load(slot + r.POSITION) < tl.load(slot + r.MIN_TOKENS)) & (tl.load(record + r.MAY_STOP) == 0):
            _mask_stops(row, entries, length)
            if _is_empty(row):
                _intersect_masks(row, slot, inputs.masks, tl.load(record + r.STEP_MASK))


@jit
def _intersect_masks(row: Row, slot: tl.tensor, masks: tl.tensor, step_mask: tl.tensor) -> None:
    count = block_count(row)
    own_count, given_count = tl.where(tl.load(slot + r.MASK) == NONE, 0, count), tl.where(step_mask == NONE, 0, count)
    tl.debug_barrier()
    for start in range(0, count, SPAN):
        words = start + tl.arange(0, SPAN)
        own = tl.load(words_of(slot) + r.SLOT_WORDS + words, words < own_count, -1)
        given = tl.load(masks + step_mask * count + words, words < given_count, -1)
        tl.store(row.allowed + words, own & given, words < count)


@jit
def _index_patches(row: Row, entries: tl.tensor, length: tl.tensor, tokens: tl.tensor, edits: tl.tensor) -> None:
    count = block_count(row)
    for start in range(0, count, SPAN):
        words = start + tl.arange(0, SPAN)
        tl.store(row.patched + words, 0, words < count)
    tl.debug_barrier()
    _set_bits(row.patched, entries + r.TOKEN, ENTRY_WORDS, length)
    _set_bits(row.patched, tokens, 1, edits)
    tl.debug_barrier()
    total = 0
    for start in range(0, count, SPAN):
        words = start + tl.arange(0, SPAN)
        counts = popcount(tl.load(row.patched + words, words < count, 0))
        tl.store(row.before + words, total + tl.cumsum(counts, 0) - counts, words < count)
        total += tl.sum(counts)
    tl.debug_barrier()


@jit
def _set_bits(words: tl.tensor, tokens: tl.tensor, stride: tl.constexpr, count: tl.tensor) -> None:
    for start in range(0, count, SPAN):
        items = start + tl.arange(0, SPAN)
        token = tl.load(tokens + items * stride, items < count, 0)
        tl.atomic_or(words + token // BLOCK, 1 << token % BLOCK, items < count, sem="relaxed")


@jit
def _place(row: Row, tokens: tl.tensor) -> tl.tensor:
    blocks = tokens // BLOCK
    return row.patches + patch_index(tl.load(row.before + blocks), tl.load(row.patched + blocks), tokens % BLOCK)


@jit
def _rounded(values: tl.tensor, masked: tl.tensor) -> tl.tensor:
    return tl.where(masked, -INF, tl.minimum(tl.maximum(values, -LARGEST), LARGEST)).to(tl.float32)


@jit
def _copy_logits(row: Row, tokens: tl.tensor, count: tl.tensor) -> None:
    for start in range(0, count, SPAN):
        items = start + tl.arange(0, SPAN)
        token = tl.load(tokens + items, items < count, 0)
        tl.store(_place(row, token), load_raw(row, token), items < count)
    tl.debug_barrier()


@jit
def _apply_entries(row: Row, slot: tl.tensor, entries: tl.tensor, length: tl.tensor) -> None:
    repetition, frequency, presence = real(slot, r.REPETITION), real(slot, r.FREQUENCY), real(slot, r.PRESENCE)
    for start in range(0, length, SPAN):
        items = start + tl.arange(0, SPAN)
        entry, inside = entries + items * ENTRY_WORDS, items < length
        token, count = tl.load(entry + r.TOKEN, inside, 0), tl.load(entry + r.COUNT, inside, 0)
        bias = tl.load(entry + r.BIAS, inside, 0).to(tl.float32, bitcast=True)
        biased = load_raw(row, token).to(tl.float64) + bias
        repeated = tl.where(biased > 0, biased / repetition, biased * repetition)
        value = tl.where(tl.load(entry + r.SEEN, inside, 0) > 0, repeated, biased)
        value -= frequency * count + tl.where(count > 0, presence, 0.0)
        tl.store(_place(row, token), _rounded(value, biased == -INF), inside)
    tl.debug_barrier()


@jit
def _apply_edits(row: Row, tokens: tl.tensor, values: tl.tensor, count: tl.tensor) -> None:
    for start in range(0, count, SPAN):
        items = start + tl.arange(0, SPAN)
        place = _place(row, tl.load(tokens + items, items < count, 0))
        value = tl.load(place, items < count, 0.0).to(tl.float64) + tl.load(values + items, items < count, 0.0)
        tl.debug_barrier()
        tl.store(place, _rounded(value, value == -INF), items < count)


@jit
def _mask_stops(row: Row, entries: tl.tensor, length: tl.tensor) -> None:
    for start in range(0, length, SPAN):
        items = start + tl.arange(0, SPAN)
        entry = entries + items * ENTRY_WORDS
        stops = (tl.load(entry + r.FLAGS, items < length, 0) & r.STOPS) != 0
        token = tl.load(entry + r.TOKEN, stops, 0)
        tl.atomic_and(row.allowed + token // BLOCK, ~(1 << token % BLOCK), stops, sem="relaxed")
    tl.debug_barrier()


@jit
def _is_empty(row: Row) -> tl.tensor:
    """Reads only as far as the first token that is left."""
    start, largest = tl.full([], 0, tl.int32), tl.full([], -INF, tl.float32)
    while (start * BLOCK < row.size) & (largest == -INF):
        largest = tl.max(load_blocks(row, start + tl.arange(0, TILE)))
        start += TILE
    return largest == -INF
