"""Truncation and the draw: one program for each row, working from the survey."""

from typing import Any

import triton.language as tl

from logitsmith.kernels import rng
from logitsmith.kernels.gpu import records as r
from logitsmith.kernels.gpu.cuts import Cut, Measure, list_blocks, load_listed, load_masses, narrow, no_cut, within
from logitsmith.kernels.gpu.records import BLOCK, CHUNK, INF, NONE, TILE, Inputs, Logits, Results, Scratch, jit, real
from logitsmith.kernels.gpu.rows import (
    Row,
    block_count,
    block_sums,
    ids_in,
    load_blocks,
    load_maxima,
    open_row,
    row_index,
    weigh,
)
from logitsmith.kernels.layout import Status

_OK, _SKIPPED, _NOT_FINITE, _EMPTY = (tl.constexpr(int(status)) for status in Status)
_GOLDEN, _MIX_1, _MIX_2 = tl.constexpr(rng.GOLDEN), tl.constexpr(rng.MIX_1), tl.constexpr(rng.MIX_2)
_DRAW_LANE = tl.constexpr(rng.DRAW_LANE)
_NAN_BITS = tl.constexpr(0x7FF8 << 48)


@jit
def draw(logits: Logits, inputs: Inputs, scratch: Scratch, results: Results, BLOCKS: tl.constexpr) -> None:
    index = row_index()
    address = tl.load(inputs.table + index * r.ROW_FIELDS + r.ADDRESS)
    token, status = tl.full([], NONE, tl.int32), tl.full([], _SKIPPED, tl.int32)
    if r.is_live(address):
        row = open_row(logits, inputs, scratch, 0, BLOCKS)
        top, block = _largest(row)
        status = tl.where(top == INF, _NOT_FINITE, tl.where(top == -INF, _EMPTY, _OK))
        if status == _OK:
            token = _choose(row, r.slot_at(address), top, block, scratch.finals + index * 4)
    tl.store(results.tokens + index, token)
    tl.store(results.status + index, status)
    columns = tl.arange(0, 8)
    blank = tl.full([8], _NAN_BITS, tl.int64).to(tl.float64, bitcast=True)
    tl.store(results.details + index * r.VALUES + columns, blank, columns < r.VALUES)


@jit
def _largest(row: Row) -> tuple[tl.tensor, tl.tensor]:
    """The largest logit, and the first block that holds it."""
    tops, blocks = tl.full([CHUNK], -INF, tl.float32), tl.zeros([CHUNK], tl.int32)
    for start in range(0, block_count(row), CHUNK):
        maxima = load_maxima(row, start)
        tops, blocks = tl.maximum(tops, maxima), tl.where(maxima > tops, start + tl.arange(0, CHUNK), blocks)
    top = tl.max(tops)
    return top, tl.min(tl.where(tops == top, blocks, block_count(row)))


@jit
def _choose(row: Row, slot: tl.tensor, top: tl.tensor, block: tl.tensor, final: tl.tensor) -> tl.tensor:
    """The token. What `describe` needs of the final distribution goes to `final`."""
    if real(slot, r.TEMPERATURE) == 0:
        token = tl.min(tl.where(load_blocks(row, block[None]) == top, ids_in(block[None]), row.size))
        cut, total = Cut(top, token), tl.full([], 1, tl.float64)
    else:
        measure = Measure(top, (1 / real(slot, r.TEMPERATURE)).to(tl.float32))
        cut = _truncate(row, slot, measure)
        total = _total(row, cut, measure)
        token = _invert(row, cut, measure, _uniform(slot) * total)
    tl.store(final, top)
    tl.store(final + 1, cut.threshold)
    tl.store(final + 2, cut.last)
    tl.store(final + 3, total)
    return token


@jit
def _truncate(row: Row, slot: tl.tensor, measure: Measure) -> Any:
    """The final `Cut`. The weight that it leaves in each block goes to `row.masses`."""
    min_p, top_k, top_p = real(slot, r.MIN_P), tl.load(slot + r.TOP_K), real(slot, r.TOP_P)
    cut = no_cut()
    if min_p > 0:
        cut = _from(measure.top + real(slot, r.TEMPERATURE) * tl.log(min_p), cut.last)
    if top_k > 0:
        cut = narrow(row, cut, measure, top_k.to(tl.float64), True)
    if (min_p > 0) | (top_k > 0):
        _reweigh(row, cut, measure)
    if top_p < 1:
        cut = narrow(row, cut, measure, top_p * _total(row, cut, measure), False)
        _reweigh(row, cut, measure)
    return cut


@jit
def _from(least: tl.tensor, every_id: tl.tensor) -> Cut:
    """The cut that keeps the float32 logits from a float64 bound up."""
    threshold = tl.maximum(least, -r.LARGEST).to(tl.float32)
    return Cut(threshold, tl.where(threshold >= least, every_id, -1))


@jit
def _reweigh(row: Row, cut: Cut, measure: Measure) -> None:
    count = list_blocks(row, cut.threshold)
    for start in range(0, count, TILE):
        blocks, logits = load_listed(row, cut, start, count)
        masses = block_sums(weigh(logits, tl.max(logits, 1)[:, None], measure.scale))
        tl.store(row.masses + blocks, masses, start + tl.arange(0, TILE) < count)
    tl.debug_barrier()


@jit
def _total(row: Row, cut: Cut, measure: Measure) -> tl.tensor:
    totals = tl.zeros([CHUNK], tl.float64)
    for start in range(0, block_count(row), CHUNK):
        totals += load_masses(row, start, cut.threshold, measure).to(tl.float64)
    return tl.sum(totals)


@jit
def _invert(row: Row, cut: Cut, measure: Measure, target: tl.tensor) -> tl.tensor:
    """The first survivor at which the running weight exceeds `target`: its chunk, its block, then its place there."""
    start, target = _chunk_at(row, cut, measure, target)
    masses = load_masses(row, start, cut.threshold, measure).to(tl.float64)
    place = _crossing(masses, target)
    target -= tl.sum(tl.where(tl.arange(0, CHUNK) < place, masses, 0.0))
    block = (start + place)[None]
    logits = tl.reshape(within(cut, load_blocks(row, block), ids_in(block)), [BLOCK])
    return (start + place) * BLOCK + _crossing(weigh(logits, measure.top, measure.scale).to(tl.float64), target)


@jit
def _chunk_at(row: Row, cut: Cut, measure: Measure, target: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The start of the last chunk with weight that begins at or before `target`, and how far into it that is."""
    found, rest, passed = 0, target, tl.full([], 0, tl.float64)
    for start in range(0, block_count(row), CHUNK):
        mass = tl.sum(load_masses(row, start, cut.threshold, measure).to(tl.float64))
        reached = (mass > 0) & (passed <= target)
        found, rest = tl.where(reached, start, found), tl.where(reached, target - passed, rest)
        passed += mass
    return found, rest


@jit
def _crossing(weights: tl.tensor, target: tl.tensor) -> tl.tensor:
    """The first item with weight whose running total exceeds `target`; the last with weight if rounding leaves none."""
    last = tl.max(tl.where(weights > 0, tl.arange(0, weights.shape[0]), 0))
    return tl.minimum(_first((weights > 0) & (tl.cumsum(weights, 0) > target)), last)


@jit
def _first(flags: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(flags, tl.arange(0, flags.shape[0]), flags.shape[0]))


@jit
def _uniform(slot: tl.tensor) -> tl.tensor:
    """`rng.uniform` in the draw's lane."""
    key, position = tl.load(slot + r.KEY).to(tl.uint64, bitcast=True), tl.load(slot + r.POSITION).to(tl.uint64)
    return (_mix(key ^ _mix(((position << 32) + (_DRAW_LANE + 1)) * _GOLDEN)) >> 11).to(tl.float64) * 2.0**-53


@jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ bits >> 30) * _MIX_1
    bits = (bits ^ bits >> 27) * _MIX_2
    return bits ^ bits >> 31
