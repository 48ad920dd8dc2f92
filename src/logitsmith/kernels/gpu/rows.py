"""Reading a row's logits, a tile of blocks at a time, with its masks and edits laid over them as they are read."""

from typing import Any, NamedTuple

import triton.language as tl

from logitsmith.kernels.gpu.records import (
    BLOCK,
    CHUNK,
    EDITED,
    INF,
    LARGEST,
    PATCHES,
    ROW_FIELDS,
    TILE,
    Inputs,
    Logits,
    Scratch,
    jit,
)

_HALVINGS = tl.constexpr(BLOCK.value.bit_length() - 1)


class Row(NamedTuple):
    """One row's part of Logits and Scratch."""

    data: Any
    stride: Any
    size: Any
    edited: Any
    allowed: Any
    patched: Any
    before: Any
    patches: Any
    maxima: Any
    masses: Any
    listed: Any


@jit
def row_index() -> tl.tensor:
    return tl.program_id(0).to(tl.int64)


@jit
def open_row(logits: Logits, inputs: Inputs, scratch: Scratch, raw: tl.tensor, BLOCKS: tl.constexpr) -> Row:
    """This program's row: with its edits, or as given if `raw` is 1."""
    index = row_index()
    record, first = inputs.table + index * ROW_FIELDS, index * BLOCKS
    return Row(
        logits.data + index * logits.row_stride,
        logits.stride,
        logits.size,
        tl.load(record + EDITED) > raw,
        scratch.allowed + first,
        scratch.patched + first,
        scratch.before + first,
        scratch.patches + tl.load(record + PATCHES),
        scratch.maxima + 2 * first + raw * BLOCKS,
        scratch.masses + first,
        scratch.listed + first,
    )


@jit
def ids_in(blocks: tl.tensor) -> tl.tensor:
    return blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]


@jit
def load_raw(row: Row, ids: tl.tensor) -> tl.tensor:
    return tl.load(row.data + ids.to(tl.int64) * row.stride, ids < row.size, -INF).to(tl.float32)


@jit
def patch_index(before: tl.tensor, patched: tl.tensor, lanes: tl.tensor) -> tl.tensor:
    return before + popcount(patched & ~(-1 << lanes))


@jit
def with_edits(row: Row, blocks: tl.tensor, logits: tl.tensor) -> tl.tensor:
    if row.edited:
        inside, lanes = blocks * BLOCK < row.size, tl.arange(0, BLOCK)[None, :]
        allowed = tl.load(row.allowed + blocks, inside, 0)[:, None]
        patched = tl.load(row.patched + blocks, inside, 0)[:, None]
        before = tl.load(row.before + blocks, inside, 0)[:, None]
        logits = tl.load(row.patches + patch_index(before, patched, lanes), (patched >> lanes & 1) != 0, logits)
        logits = tl.where((allowed >> lanes & 1) != 0, logits, -INF)
    return logits


@jit
def load_blocks(row: Row, blocks: tl.tensor) -> tl.tensor:
    """[blocks, BLOCK] logits; minus infinity where masked or past the vocabulary."""
    return with_edits(row, blocks, load_raw(row, ids_in(blocks)))


@jit
def block_count(row: Row) -> tl.tensor:
    return (row.size + BLOCK - 1) // BLOCK


@jit
def load_maxima(row: Row, start: tl.tensor) -> tl.tensor:
    """The largest logit in each block of one chunk."""
    blocks = start + tl.arange(0, CHUNK)
    return tl.load(row.maxima + blocks, blocks < block_count(row), -INF)


@jit
def weigh(logits: tl.tensor, top: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """exp((logit - top) x scale), which is 0 for a masked logit even if `top` is masked too."""
    return tl.exp((logits - tl.maximum(top, -LARGEST)) * scale)


@jit
def block_sums(weights: tl.tensor) -> tl.tensor:
    """Adds neighbours in pairs. `tl.sum` alone adds in an order that depends on the logits' dtype and alignment."""
    for _ in tl.static_range(_HALVINGS):
        weights = tl.sum(tl.reshape(weights, [TILE, weights.shape[1] // 2, 2]), 2)
    return tl.reshape(weights, [TILE])


@jit
def popcount(word: tl.tensor) -> tl.tensor:
    """Spelled out for the interpreter, which has no intrinsic for it."""
    bits = word.to(tl.uint32, bitcast=True)
    bits = bits - (bits >> 1 & 0x55555555)
    bits = (bits & 0x33333333) + (bits >> 2 & 0x33333333)
    return ((bits + (bits >> 4) & 0x0F0F0F0F) * 0x01010101 >> 24).to(tl.int32)
