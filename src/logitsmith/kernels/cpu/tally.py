"""Keeps the slots' sorted entries up to date, one token at a time."""

from typing import Any

import numba
from numba import int64

from logitsmith.kernels.cpu.compiler import entry_point, kernel, source_digest
from logitsmith.kernels.cpu.edits import find_entry
from logitsmith.kernels.cpu.memory import move
from logitsmith.kernels.layout import ENTRY, EXEMPT, NONE, SLOT

_SIZE = ENTRY.itemsize


@kernel
def _shift(entries: int, first: int, end: int, by: int) -> None:
    move(entries + (first + by) * _SIZE, entries + first * _SIZE, (end - first) * _SIZE)


@kernel
def _count(slot: Any, entries: Any, token: int, seen: int, count: int) -> bool:
    """Add to one token's counts. False, with nothing changed, if it needs an entry and the slot is full."""
    end = slot.start + slot.length
    index = find_entry(entries.ctypes.data, slot.start, end, token)
    if index == end or entries[index].token != token:
        if slot.length == slot.capacity:
            return False
        _shift(entries.ctypes.data, index, end, 1)
        entry = entries[index]
        entry.token, entry.bias, entry.seen, entry.count, entry.flags = token, 0.0, 0, 0, 0
        slot.length += 1
    entry = entries[index]
    if not entry.flags & EXEMPT:
        entry.seen += seen
        entry.count += count
    if entry.seen == 0 and entry.bias == 0 and entry.flags == 0:
        _shift(entries.ctypes.data, index + 1, slot.start + slot.length, -1)
        slot.length -= 1
    return True


def _build() -> Any:
    digest = source_digest()

    def tally(table: Any, entries: Any, slots: Any, tokens: Any, first: int, step: int, seen: int, count: int) -> int:
        """Work through the pairs from `first` on, and return the index of the first whose slot needs more room."""
        _ = digest
        for index in range(first, len(slots)):
            if slots[index] == NONE or tokens[index] == NONE:
                continue
            slot = table[slots[index]]
            if slot.penalised and not _count(slot, entries, tokens[index], seen, count):
                return index
            slot.position += step
        return len(slots)

    arrays = (numba.from_dtype(SLOT)[::1], numba.from_dtype(ENTRY)[::1], int64[::1], int64[::1])
    return entry_point(numba.njit, int64(*arrays, int64, int64, int64, int64), tally)


tally = _build()
