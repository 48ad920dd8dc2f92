"""Splits a step between the Triton kernels and the portable back end."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from logitsmith.kernels.backend import Outcome, Rows
from logitsmith.kernels.gpu.launch import Launch, Workspace
from logitsmith.kernels.gpu.mirror import DeviceMirror
from logitsmith.kernels.layout import NONE, Stage
from logitsmith.kernels.portable import PortableBackend
from logitsmith.kernels.portable.tensors import Flags, send
from logitsmith.kernels.state import State

_TEMPERATURES = (1e-30, 1e30)  # the kernels scale logits in float32
_FURTHER = ("dynatemp_range", "temperature_last", "top_n_sigma", "epsilon_cutoff", "eta_cutoff", "xtc_probability")


class Fused:
    """Serves one `State` on one device, and is its mirror."""

    def __init__(self, vocab_size: int, device: torch.device) -> None:
        self.device = device
        self._slots = DeviceMirror(vocab_size, device)
        self._workspace = Workspace(vocab_size, device)
        self._dtypes: set[torch.dtype] = set()  # those that the kernels have been trusted with

    def forget(self, slot: int) -> None:
        self._slots.forget(slot)

    def advance(self, slots: NDArray[np.int64], tokens: torch.Tensor) -> None:
        self._slots.advance(slots, tokens)

    def suffices(self, slots: NDArray[np.int64], dtype: torch.dtype | None) -> bool:
        return dtype in self._dtypes and not self._slots.missed_any(slots)

    def sample(self, logits: torch.Tensor, state: State, rows: Rows) -> Outcome:
        self._dtypes.add(logits.dtype)
        fused = _for_kernels(state, rows)
        if not fused.any():
            return PortableBackend().sample(logits, state, rows)
        outcome = self.prepare(logits, state, _only(rows, fused)).run()
        if (others := ~fused & (rows.slots != NONE)).any():
            index = send(np.flatnonzero(others), logits.device)
            for whole, part in zip(outcome, PortableBackend().sample(logits, state, _only(rows, others)), strict=True):
                whole[index] = part[index]
        return outcome

    def prepare(self, logits: torch.Tensor, state: State, rows: Rows) -> Launch:
        """The launch for rows that the kernels can take."""
        return self._workspace.prepare(logits, rows, state.slots[rows.slots], self._slots.copies(state, rows.slots))


def _for_kernels(state: State, rows: Rows) -> Flags:
    """Which rows are live, still raw, and ask only for what the kernels do."""
    settings = state.slots[rows.slots]
    temperature = settings["temperature"]
    core = (temperature >= _TEMPERATURES[0]) & (temperature <= _TEMPERATURES[1]) & (settings["typical_p"] == 1)
    for name in _FURTHER:
        core &= settings[name] == 0
    taken: Flags = (core | (temperature == 0)) & (rows.slots != NONE) & (settings["observed"] == 0)
    if rows.extras is not None:
        taken &= rows.extras["stage"] == Stage.RAW
    return taken


def _only(rows: Rows, which: Flags) -> Rows:
    return replace(rows, slots=np.where(which, rows.slots, NONE))
