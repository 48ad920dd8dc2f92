"""The one pass over the whole batch: a program for each tile of each row, so that one row fills many processors.

Tiles do not depend on the batch's size, and so neither does the order of any sum.
"""

import triton.language as tl

from logitsmith.kernels.gpu import records as r
from logitsmith.kernels.gpu.records import INF, LARGEST, TILE, Inputs, Logits, Scratch, jit
from logitsmith.kernels.gpu.rows import block_sums, ids_in, load_raw, open_row, row_index, weigh, with_edits


@jit
def survey(logits: Logits, inputs: Inputs, scratch: Scratch, BLOCKS: tl.constexpr) -> None:
    address = tl.load(inputs.table + row_index() * r.ROW_FIELDS + r.ADDRESS)
    if r.is_live(address):
        slot, row = r.slot_at(address), open_row(logits, inputs, scratch, 0, BLOCKS)
        scale = (1 / r.temperature_of(slot)).to(tl.float32)
        blocks = tl.program_id(1) * TILE + tl.arange(0, TILE)
        raw = load_raw(row, ids_in(blocks))
        # A maximum of plus infinity tells `draw` of a bad logit, masked or not.
        edited = tl.where(raw < INF, with_edits(row, blocks, raw), INF)
        maxima = tl.max(edited, 1)
        tl.store(row.maxima + blocks, maxima)
        if r.real(slot, r.TEMPERATURE) > 0:
            tl.store(row.masses + blocks, block_sums(weigh(edited, maxima[:, None], scale)))
        if r.is_observed(slot):
            tl.store(row.maxima + BLOCKS + blocks, tl.max(raw, 1))
            _store_moments(scratch.moments + row_index() * 4 * (BLOCKS // TILE), raw, scale, BLOCKS // TILE)


@jit
def _store_moments(moments: tl.tensor, raw: tl.tensor, scale: tl.tensor, TILES: tl.constexpr) -> None:
    """The tile's largest logit, and with g = logit - largest, the sums of exp(g), g exp(g) and exp(g / T)."""
    place, top = moments + tl.program_id(1), tl.maximum(tl.max(raw), -LARGEST)
    gaps = raw - top
    weights = tl.exp(gaps)
    tl.store(place, top)
    tl.store(place + TILES, tl.sum(weights))
    tl.store(place + 2 * TILES, tl.sum(weights * tl.maximum(gaps, -LARGEST)))
    tl.store(place + 3 * TILES, tl.sum(tl.exp(gaps * scale)))
