"""The device's copy of the slots, which it advances itself so that the host need not wait for tokens."""

import numpy as np
import torch
from numpy.typing import NDArray

from logitsmith.kernels.gpu.advance import advance
from logitsmith.kernels.gpu.launch import OPTIONS, Resident, on_device
from logitsmith.kernels.layout import ENTRY, NONE, SLOT
from logitsmith.kernels.portable.tensors import send
from logitsmith.kernels.state import State

_ENTRY_WORDS = ENTRY.itemsize // 4
_SPARE_ENTRIES = 64

_COPY = np.dtype(
    [
        ("address", "i8"),  # 0 while the device lacks the slot
        ("length", "i8"),  # an upper bound: the host cannot know which tokens were new, so it takes each to be
        ("capacity", "i8"),
        ("penalised", "i8"),
        ("missed", "?"),  # a token was committed while the device lacked the slot, so only the host can supply it
    ]
)


class DeviceMirror:
    """Each slot has a buffer of its own, laid out as `records` says and sent when a step first needs it."""

    def __init__(self, vocab_size: int, device: torch.device) -> None:
        self._vocab_size, self._device = vocab_size, device
        self._buffers: dict[int, torch.Tensor] = {}
        self._copies = np.zeros(1, _COPY)  # by slot. The last is blank, and is the one that NONE picks
        self._table = Resident(device)

    def copies(self, state: State, slots: NDArray[np.int64]) -> NDArray[np.void]:
        """Where those slots are, once any that the device lacks have been sent."""
        for slot in self._lacking(slots).tolist():
            self._send(state, slot)
        return self._copies[slots]

    def missed_any(self, slots: NDArray[np.int64]) -> bool:
        return bool(self._covering(slots)["missed"][slots].any())

    def forget(self, slot: int) -> None:
        self._buffers.pop(slot, None)
        self._copies[slot : slot + 1] = 0

    def advance(self, slots: NDArray[np.int64], tokens: torch.Tensor) -> None:
        copies = self._covering(slots)
        copies["missed"][self._lacking(slots)] = True
        lengths = np.minimum(copies["length"][slots] + copies["penalised"][slots], self._vocab_size)
        for slot in slots[lengths > copies["capacity"][slots]].tolist():
            self._grow(slot)
        copies["length"][slots] = lengths
        table = np.stack([copies["address"][slots], copies["capacity"][slots]], 1)
        if table.any():
            with on_device(self._device):
                advance[(len(slots),)](self._table.copy_of(table), tokens, **OPTIONS)

    def _covering(self, slots: NDArray[np.int64]) -> NDArray[np.void]:
        if (needed := slots.max(initial=NONE) + 2) > len(self._copies):
            self._copies = np.concatenate([self._copies, np.zeros(needed, _COPY)])
        return self._copies

    def _lacking(self, slots: NDArray[np.int64]) -> NDArray[np.int64]:
        return slots.compress((slots != NONE) & (self._covering(slots)["address"][slots] == 0))

    def _send(self, state: State, slot: int) -> None:
        record, entries = state.slots[slot : slot + 1].copy(), state.entries_of(slot)
        mask = state.masks[record["mask"][record["mask"] != NONE]].ravel()
        record["start"] = SLOT.itemsize // 4 + len(mask)
        spare = np.zeros(_SPARE_ENTRIES * record["penalised"].item(), ENTRY)
        words = np.concatenate([part.view(np.int32) for part in (record, mask, entries, spare)])
        self._copies[slot] = (0, len(entries), len(entries) + len(spare), record["penalised"].item(), False)
        self._keep(slot, send(words, self._device))

    def _grow(self, slot: int) -> None:
        buffer, more = self._buffers[slot], _SPARE_ENTRIES + int(self._copies["capacity"][slot]) // 2
        self._copies["capacity"][slot] += more
        self._keep(slot, torch.cat([buffer, buffer.new_zeros(more * _ENTRY_WORDS)]))

    def _keep(self, slot: int, buffer: torch.Tensor) -> None:
        self._buffers[slot], self._copies["address"][slot] = buffer, buffer.data_ptr()
