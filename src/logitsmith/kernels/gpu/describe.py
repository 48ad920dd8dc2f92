"""Logprobs and statistics of the drawn tokens: one program for each row. It has no say in the draw."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from logitsmith.kernels.gpu import records as r
from logitsmith.kernels.gpu.cuts import Cut, Measure, list_blocks, load_listed, narrow, no_cut, running_count
from logitsmith.kernels.gpu.records import BLOCK, INF, NONE, TILE, Inputs, Logits, Results, Scratch, jit
from logitsmith.kernels.gpu.rows import Row, ids_in, load_blocks, load_raw, open_row, row_index
from logitsmith.kernels.layout import Mode, Value

_RAW, _TEMPERATURE, _PROCESSED = (tl.constexpr(int(mode)) for mode in Mode)
_LOGPROB, _RANK, _, _LOGIT, _ENTROPY, _LOG_Z, _LOG_Z_TEMPERATURE = (tl.constexpr(int(value)) for value in Value)
_GROUP = tl.constexpr(32)  # likeliest tokens taken at a time


class Softmax(NamedTuple):
    """A token's logprob is (logit - top) / temperature - log(total). All are float64."""

    top: Any
    temperature: Any
    total: Any


@triton.jit(do_not_specialize=["width"])  # type: ignore[untyped-decorator]
def describe(
    logits: Logits, inputs: Inputs, scratch: Scratch, results: Results, width: tl.tensor, BLOCKS: tl.constexpr
) -> None:
    index = row_index()
    token, values, listed = tl.load(results.tokens + index).to(tl.int32), results.details + index * r.VALUES, 0
    if token != NONE:
        slot = r.slot_at(tl.load(inputs.table + index * r.ROW_FIELDS + r.ADDRESS))
        if r.is_observed(slot):
            raw, tempered, entropy = _join_tiles(scratch.moments, logits.size, r.temperature_of(slot), BLOCKS // TILE)
            mode, wanted = tl.load(slot + r.LOGPROBS_MODE), tl.load(slot + r.LOGPROBS)
            row = open_row(logits, inputs, scratch, (mode != _PROCESSED).to(tl.int64), BLOCKS)
            if tl.load(slot + r.STATS) != 0:
                tl.store(values + _LOGIT, load_raw(row, token))
                tl.store(values + _ENTROPY, entropy)
                tl.store(values + _LOG_Z, raw.top + tl.log(raw.total))
                tl.store(values + _LOG_Z_TEMPERATURE, raw.top / tempered.temperature + tl.log(tempered.total))
            if wanted != NONE:
                softmax, cut = _in_mode(mode, raw, tempered, scratch.finals + index * 4)
                _store_own(row, softmax, token, values)
                if wanted > 0:
                    measure = Measure(softmax.top.to(tl.float32), 1.0)
                    cut = narrow(row, cut, measure, wanted.to(tl.float64), True)
                    listed = _pick(row, cut, scratch, index * width)
                    _store_in_order(scratch, results, index * width, listed, softmax)
    _pad(results, index * width, listed, width)


@jit
def _join_tiles(
    moments: tl.tensor, size: tl.tensor, temperature: tl.tensor, TILES: tl.constexpr
) -> tuple[Softmax, Softmax, tl.tensor]:
    """The raw softmax, that at the request's temperature, and the entropy."""
    tiles = tl.arange(0, TILES)
    place, inside = moments + row_index() * 4 * TILES + tiles, tiles * (TILE * BLOCK) < size
    tops = tl.load(place, inside, -r.LARGEST).to(tl.float64)
    top = tl.max(tops)
    gaps, sums = tops - top, tl.load(place + TILES, inside, 0.0)
    total = tl.sum(sums * tl.exp(gaps))
    mean_gap = tl.sum((tl.load(place + 2 * TILES, inside, 0.0) + sums * gaps) * tl.exp(gaps)) / total
    tempered = tl.sum(tl.load(place + 3 * TILES, inside, 0.0) * tl.exp(gaps / temperature))
    one = tl.full([], 1, tl.float64)
    return Softmax(top, one, total), Softmax(top, temperature, tempered), tl.log(total) - mean_gap


@jit
def _in_mode(mode: tl.tensor, raw: Softmax, tempered: Softmax, final: tl.tensor) -> tuple[Softmax, Cut]:
    softmax, cut = raw, no_cut()
    if mode == _TEMPERATURE:
        softmax = tempered
    if mode == _PROCESSED:
        softmax = Softmax(tl.load(final), tempered.temperature, tl.load(final + 3))
        cut = Cut(tl.load(final + 1).to(tl.float32), tl.load(final + 2).to(tl.int32))
    return softmax, cut


@jit
def _logprob(softmax: Softmax, logits: tl.tensor) -> tl.tensor:
    return (logits.to(tl.float64) - softmax.top) / softmax.temperature - tl.log(softmax.total)


@jit
def _store_own(row: Row, softmax: Softmax, token: tl.tensor, values: tl.tensor) -> None:
    """A token's rank is the size of the cut that ends at it."""
    block = (token // BLOCK)[None]
    logit = tl.max(tl.where(ids_in(block) == token, load_blocks(row, block), -INF))
    count, ahead = list_blocks(row, logit), tl.zeros([TILE, BLOCK], tl.int32)
    for start in range(0, count, TILE):
        ahead += (load_listed(row, Cut(logit, token), start, count)[1] > -INF).to(tl.int32)
    tl.store(values + _LOGPROB, _logprob(softmax, logit))
    tl.store(values + _RANK, tl.sum(ahead))


@jit
def _pick(row: Row, cut: Cut, scratch: Scratch, first: tl.tensor) -> tl.tensor:
    """Gather the tokens within the cut, and return how many there are."""
    count, picked = list_blocks(row, cut.threshold), 0
    for start in range(0, count, TILE):
        blocks, logits = load_listed(row, cut, start, count)
        places = picked + running_count(logits > -INF)
        tl.store(scratch.picked_ids + first + places - 1, ids_in(blocks), logits > -INF)
        tl.store(scratch.picked_logits + first + places - 1, logits, logits > -INF)
        picked = tl.max(places)
    tl.debug_barrier()
    return picked


@jit
def _store_in_order(scratch: Scratch, results: Results, first: tl.tensor, count: tl.tensor, softmax: Softmax) -> None:
    """Each picked token goes to the place given by the number that are ahead of it."""
    for start in range(0, count, _GROUP):
        items, places = start + tl.arange(0, _GROUP), tl.zeros([_GROUP], tl.int32)
        logits = tl.load(scratch.picked_logits + first + items, items < count, -INF)
        for other_start in range(0, count, TILE):
            others = other_start + tl.arange(0, TILE)[None, :]
            theirs = tl.load(scratch.picked_logits + first + others, others < count, -INF)
            ahead = (theirs > logits[:, None]) | ((theirs == logits[:, None]) & (others < items[:, None]))
            places += tl.sum(ahead.to(tl.int32), 1)
        ids = tl.load(scratch.picked_ids + first + items, items < count)
        tl.store(results.top_tokens + first + places, ids, items < count)
        tl.store(results.top_logprobs + first + places, _logprob(softmax, logits), items < count)


@jit
def _pad(results: Results, first: tl.tensor, listed: tl.tensor, width: tl.tensor) -> None:
    for start in range(listed, width, TILE):
        items = start + tl.arange(0, TILE)
        tl.store(results.top_tokens + first + items, NONE, items < width)
        tl.store(results.top_logprobs + first + items, -INF, items < width)
