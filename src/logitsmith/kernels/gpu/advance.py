"""Commits a step's tokens to the slots on the device: one program for each row."""

import triton.language as tl

from logitsmith.kernels.gpu import records as r
from logitsmith.kernels.gpu.records import ENTRY_WORDS, NONE, SPAN, jit


@jit
def advance(table: tl.tensor, tokens: tl.tensor) -> None:
    """`table` is [rows, 2]: each slot's address, and how many entries it has room for.

    A row with no token has failed, and its slot gives none from then on. So does a slot that is out of room, which
    only a graph replayed behind the host's back can bring about.
    """
    index = tl.program_id(0)
    address, token = tl.load(table + 2 * index), tl.load(tokens + index).to(tl.int32)
    if r.is_live(address):
        slot = r.slot_at(address)
        position, taken = tl.load(slot + r.POSITION), token != NONE
        if taken & (tl.load(slot + r.PENALISED) != 0):
            taken = _tally(slot, token, tl.load(table + 2 * index + 1))
        tl.debug_barrier()  # every thread reads a scalar, so all must have done so before one writes it
        tl.store(slot + r.POSITION, tl.where(taken, position + 1, r.FAILED))


@jit
def _tally(slot: tl.tensor, token: tl.tensor, capacity: tl.tensor) -> tl.tensor:
    """Whether there was room to count the token."""
    entries, length = r.words_of(slot) + tl.load(slot + r.START), tl.load(slot + r.LENGTH).to(tl.int32)
    index = length
    for start in range(0, length, SPAN):
        items = start + tl.arange(0, SPAN)
        found = tl.load(entries + items * ENTRY_WORDS + r.TOKEN, items < length, NONE) == token
        index = tl.minimum(index, tl.min(tl.where(found, items, length)))
    entry, known, fields = entries + index * ENTRY_WORDS, index < length, tl.arange(0, 8)
    uses = tl.where((tl.load(entry + r.FLAGS, known, 0) & r.EXEMPT) == 0, 1, 0)
    words = tl.load(entry + fields, fields < tl.where(known, ENTRY_WORDS, 0), 0)
    words += tl.where((fields == r.SEEN) | (fields == r.COUNT), uses, 0)
    tl.debug_barrier()
    if index < capacity:
        tl.store(entry + fields, tl.where(fields == r.TOKEN, token, words), fields < ENTRY_WORDS)
        tl.store(slot + r.LENGTH, tl.maximum(length, index + 1))
    return index < capacity
