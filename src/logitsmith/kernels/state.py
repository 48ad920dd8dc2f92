"""Slots: the arrays that hold every live sequence's settings, sparse entries and bit mask."""

from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from logitsmith.kernels import bitmask
from logitsmith.kernels.layout import ENTRY, NONE, SLOT

if TYPE_CHECKING:
    import torch

MAX_LAG = 4  # the most steps by which the host's copy of a slot may trail its mirror
_SPARE_ENTRIES = 32
_REUSED_ENTRIES = 4096  # a closed slot's region of at least this many is reused, since repacking them is slow
_NAMES = SLOT.names or ()
_KEY, _POSITION, _MASK, _START, _LENGTH, _CAPACITY, _PENALISED = map(
    _NAMES.index, ("key", "position", "mask", "start", "length", "capacity", "penalised")
)


class Mirror(Protocol):
    """A device's own copy of the slots. It may run ahead of the host's, which is brought up to date later."""

    def forget(self, slot: int) -> None:
        """The host has changed the slot in a way that the device has not."""

    def advance(self, slots: NDArray[np.int64], tokens: "torch.Tensor") -> None:
        """Count a step's tokens in the device's slots. A slot is named at most once."""

    def suffices(self, slots: NDArray[np.int64], dtype: "torch.dtype | None") -> bool:
        """Whether a step can do without the host's copy of these slots. A new dtype may fall back to that copy."""
        ...


class State:
    """Host arrays that grow on demand. A slot's number is stable; its entries may move within `entries`."""

    def __init__(self, vocab_size: int, default_mask: bitmask.Mask | None = None) -> None:
        self.vocab_size = vocab_size
        self.slots = np.zeros(0, SLOT)
        self._fields, self._columns = _integers(self.slots), _columns(self.slots)
        self.entries = np.zeros(0, ENTRY)
        self.masks = np.zeros((0, bitmask.words(vocab_size)), np.int32)
        self.mirror: Mirror | None = None  # set by a device's back end, at its first step
        self.version = 0  # goes up whenever a slot is opened or closed
        self._free_slots: list[int] = []
        self._free_masks: list[int] = []
        self._free_regions: list[tuple[int, int]] = []  # of `entries`: each capacity and start
        self._entries_used = 0
        self._overridden: dict[str, dict[int, Any]] = defaultdict(dict)  # what `override` replaced, by field and slot
        self._default_mask = NONE if default_mask is None else self._store_mask(default_mask)

    def open(
        self, settings: NDArray[np.void], entries: NDArray[np.void], mask: bitmask.Mask | None, key: int, position: int
    ) -> int:
        """Fill a free slot. `settings` is one SLOT record with no entries; `mask` takes the default mask's place."""
        if not self._free_slots:
            self.slots = _doubled(self.slots, self._free_slots)
            self._fields, self._columns = _integers(self.slots), _columns(self.slots)
        slot = self._free_slots.pop()
        self.version += 1
        record = self._record(slot)
        record[:] = memoryview(settings.tobytes()).cast("q")
        record[_KEY], record[_POSITION] = key, position
        record[_MASK] = self._default_mask if mask is None else self._store_mask(mask)
        if len(entries) or record[_PENALISED]:
            self._place(slot, entries, spare=_spare(len(entries)) if record[_PENALISED] else 0)
        return slot

    def close(self, slot: int) -> None:
        record = self._record(slot)
        if record[_MASK] != self._default_mask:
            self._free_masks.append(record[_MASK])
        if record[_CAPACITY] >= _REUSED_ENTRIES:
            self._free_regions.append((record[_CAPACITY], record[_START]))
        record[_LENGTH] = record[_CAPACITY] = 0
        for replaced in self._overridden.values():
            replaced.pop(slot, None)
        self._free_slots.append(slot)
        self.version += 1
        if self.mirror:
            self.mirror.forget(slot)

    def entries_of(self, slot: int) -> NDArray[np.void]:
        record = self.slots[slot]
        return self.entries[record["start"] : record["start"] + record["length"]]

    def set_key(self, slot: int, key: int) -> None:
        self._record(slot)[_KEY] = key
        if self.mirror:
            self.mirror.forget(slot)

    def override(self, slot: int, settings: Mapping[str, float]) -> None:
        """Replace some of the slot's settings, until `end_overrides`."""
        for name, value in settings.items():
            column = self._columns[name]
            self._overridden[name].setdefault(slot, column[slot])
            column[slot] = value
        if self.mirror:
            self.mirror.forget(slot)

    def end_overrides(self) -> None:
        for name, replaced in self._overridden.items():
            column = self._columns[name]
            for slot, value in replaced.items():
                column[slot] = value
                if self.mirror:
                    self.mirror.forget(slot)
        self._overridden.clear()

    def tally(
        self,
        slots: NDArray[np.int64],
        tokens: NDArray[np.int64],
        *,
        position_delta: int = 1,
        seen_delta: int = 1,
        count_delta: int = 1,
        keep_mirror: bool = False,
    ) -> None:
        """For each (slot, token), move the slot's position and, if it is penalised, the token's two counts.

        NONE in either array is skipped. The mirror's copies are dropped, unless it has made the same change itself.
        """
        done, kernel, deltas = 0, _tally_kernel(), (position_delta, seen_delta, count_delta)
        while (done := kernel(self.slots, self.entries, slots, tokens, done, *deltas)) < len(slots):
            self.reserve(int(slots[done]), 1)
        if self.mirror and not keep_mirror:
            for slot in slots.tolist():
                self.mirror.forget(slot)

    def reserve(self, slot: int, room: int) -> None:
        """Make sure that the slot can take `room` more entries where it lies."""
        record = self.slots[slot]
        if record["length"] + room > record["capacity"]:
            self._place(slot, self.entries_of(slot), spare=room + _spare(int(record["length"])))

    def _record(self, slot: int) -> memoryview:
        return self._fields[slot * len(_NAMES) : (slot + 1) * len(_NAMES)]

    def _place(self, slot: int, entries: NDArray[np.void], spare: int) -> None:
        record = self._record(slot)
        record[_LENGTH] = record[_CAPACITY] = 0
        capacity, start = self._region(len(entries) + spare)
        _words(self.entries)[start : start + len(entries)] = _words(entries)
        record[_START], record[_LENGTH], record[_CAPACITY] = start, len(entries), capacity

    def _region(self, capacity: int) -> tuple[int, int]:
        """The capacity and start of room for this many entries: a free region that is little larger, or a new one."""
        for at, (size, _) in enumerate(self._free_regions):
            if capacity <= size <= capacity + _spare(capacity):
                return self._free_regions.pop(at)
        if self._entries_used + capacity > len(self.entries):
            self._repack(capacity)
        self._entries_used += capacity
        return capacity, self._entries_used - capacity

    def _repack(self, room: int) -> None:
        """Copy the live entries to a new array with half as much again free, which amortises the copy."""
        capacities = self.slots["capacity"]
        ends = np.cumsum(capacities)
        self._entries_used = int(ends[-1])
        packed = np.zeros(max((self._entries_used + room) * 3 // 2, 4096), ENTRY)
        old, new = _words(self.entries), _words(packed)
        for slot in np.flatnonzero(capacities).tolist():
            record = self.slots[slot]
            start, length, target = record["start"], record["length"], ends[slot] - capacities[slot]
            new[target : target + length] = old[start : start + length]
        self.slots["start"] = ends - capacities
        self.entries = packed
        self._free_regions.clear()

    def _store_mask(self, mask: bitmask.Mask) -> int:
        if not self._free_masks:
            self.masks = _doubled(self.masks, self._free_masks)
        index = self._free_masks.pop()
        self.masks[index] = mask
        return index


@cache
def _tally_kernel() -> Any:
    """Importing it compiles it."""
    from logitsmith.kernels.cpu.tally import tally

    return tally


def _integers(slots: NDArray[np.void]) -> memoryview:
    """The table's fields in a row. NumPy's records are slow enough to show in a step that a request joins."""
    return slots.view(np.uint8).data.cast("q") if len(slots) else memoryview(b"")


def _columns(slots: NDArray[np.void]) -> dict[str, Any]:
    """Each field as a memoryview of its own type, whose items are several times faster to reach than NumPy's."""
    return {name: slots[name].data for name in _NAMES}


def _spare(length: int) -> int:
    return _SPARE_ENTRIES + length // 8


def _words(entries: NDArray[np.void]) -> NDArray[np.int32]:
    """NumPy copies records field by field, and plain integers with memcpy."""
    return entries.view(np.int32).reshape(-1, ENTRY.itemsize // 4)


def _doubled(table: NDArray[Any], free: list[int]) -> NDArray[Any]:
    grown = np.zeros((max(2 * len(table), 4), *table.shape[1:]), table.dtype)
    grown[: len(table)] = table
    free.extend(range(len(grown) - 1, len(table) - 1, -1))
    return grown
