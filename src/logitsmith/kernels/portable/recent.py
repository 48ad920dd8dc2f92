"""The tokens that a device has drawn and the host has yet to tally, which let the next step start without a wait."""

import weakref
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from logitsmith.kernels.layout import NONE
from logitsmith.kernels.portable.tensors import Flags, send
from logitsmith.kernels.state import MAX_LAG, State


class Untallied(NamedTuple):
    """Both are [rows, MAX_LAG]."""

    tokens: Tensor  # in no order; NONE where a row failed
    is_new: Flags  # whether the host's slot lacks that token


class RecentTokens:
    """The portable back end's `Mirror`. It keeps each slot's last tokens, and all else is read from the host."""

    def __init__(self, state: State, device: torch.device) -> None:
        self._state = weakref.proxy(state)  # the state holds its mirror, and a cycle would delay freeing the device
        self._tokens = torch.zeros(0, MAX_LAG, dtype=torch.int64, device=device)  # by slot, and position % MAX_LAG
        self._positions = np.zeros(0, np.int64)  # by slot: the device's position, or 0 where it is the host's

    def forget(self, slot: int) -> None:
        if 0 <= slot < len(self._positions):
            self._positions[slot] = 0

    def advance(self, slots: NDArray[np.int64], tokens: Tensor) -> None:
        rows = np.flatnonzero(slots != NONE)
        slots = slots[rows]
        positions = self._lag(slots) + self._state.slots["position"][slots]
        places, sources = send(np.stack([slots * MAX_LAG + positions % MAX_LAG, rows]), self._tokens.device).unbind()
        self._tokens.view(-1)[places] = tokens[sources]
        self._positions[slots] = positions + 1

    def suffices(self, slots: NDArray[np.int64], dtype: torch.dtype | None) -> bool:
        return True

    def untallied(self, slots: NDArray[np.int64]) -> Untallied | None:
        """None if the host is up to date with all these slots."""
        if not (lag := self._lag(slots)).any():
            return None
        past_the_host = (np.arange(MAX_LAG) - self._state.slots["position"][slots, None]) % MAX_LAG
        return Untallied(self._tokens[send(slots, self._tokens.device)], past_the_host < lag[:, None])

    def _lag(self, slots: NDArray[np.int64]) -> NDArray[np.int64]:
        if (more := len(self._state.slots) - len(self._positions)) > 0:
            self._positions = np.concatenate([self._positions, np.zeros(more, np.int64)])
            self._tokens = torch.cat([self._tokens, self._tokens.new_zeros(more, MAX_LAG)])
        return np.asarray(np.maximum(self._positions[slots] - self._state.slots["position"][slots], 0))
