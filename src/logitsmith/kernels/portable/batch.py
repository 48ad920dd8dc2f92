"""The working copy of some rows, which the stages change in turn."""

from dataclasses import dataclass
from functools import cached_property
from math import inf
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from logitsmith.kernels import rng
from logitsmith.kernels.backend import SCALED_LIMIT, Rows
from logitsmith.kernels.layout import ENTRY, EXEMPT, EXTRA, NONE, Stage, Status
from logitsmith.kernels.portable.recent import RecentTokens, Untallied
from logitsmith.kernels.portable.tensors import Flags, finite, gaps, send, unmasked, wide_dtype, widen
from logitsmith.kernels.state import State


@dataclass
class Distribution:
    """softmax(logits / temperature), row by row.

    The two are kept apart, since dividing by an extreme temperature would merge distinct logits or mask them.
    """

    settings: NDArray[np.void]  # SLOT [rows]
    logits: Tensor  # float32 [rows, vocab]; minus infinity where masked
    temperature: Tensor  # wide [rows, 1]

    def send(self, array: NDArray[Any]) -> Tensor:
        return send(array, self.logits.device)

    def setting(self, name: str) -> Tensor:
        """A SLOT field, as [rows, 1] on the device."""
        return self.send(self.settings[name][:, None])

    def uniform(self, lane: int) -> NDArray[np.float64]:
        """`rng.uniform` for every row."""
        keys, positions = self.settings["key"].astype(np.uint64), self.settings["position"].astype(np.uint64)
        bits = _mix(keys ^ _mix(((positions << 32) + (lane + 1)) * np.uint64(rng.GOLDEN)))
        return np.asarray((bits >> 11).astype(np.float64) * 2.0**-53)

    def scores(self) -> Tensor:
        """Log-probabilities, shifted so that the largest is 0."""
        return gaps(self.logits).div_(self.temperature)

    def probabilities(self) -> Tensor:
        weights = self.scores().exp_()
        return weights.div_(weights.sum(1, keepdim=True))

    def scaled(self) -> Tensor:
        """The logits divided by the temperature, in float32, as `Backend.export` gives them."""
        top = widen(self.logits.amax(1, keepdim=True))
        shift = top.where((top / self.temperature).abs() > SCALED_LIMIT, 0.0)
        scaled = finite((widen(self.logits) - shift) / self.temperature, torch.float32).float()
        return scaled.where(unmasked(self.logits), -inf)

    def select(self, which: Flags) -> "Distribution":
        """Those rows; a copy unless they are all the rows."""
        if which.all():
            return self
        index = self.send(np.flatnonzero(which))
        return Distribution(self.settings[which], self.logits[index], self.temperature[index])

    def update(self, which: Flags, part: "Distribution") -> None:
        """Take back what `select` gave."""
        if part is not self:
            index = self.send(np.flatnonzero(which))
            self.logits[index], self.temperature[index] = part.logits, part.temperature

    def keep(self, flags: Tensor) -> None:
        self.logits.masked_fill_(~flags, -inf)


@dataclass
class Entries:
    """The sparse entries of several rows, end to end. After them comes a blank one for each untallied token."""

    records: NDArray[np.void]  # ENTRY
    rows: NDArray[np.int64]
    places: Tensor  # indices into the flattened logits
    values: Tensor  # the logits there, kept wide so that bias and penalties are rounded once
    known: int  # how many are the host's
    untallied: Tensor | None = None  # each entry's uses that its record lacks

    def uses(self, field: str) -> Tensor:
        """The records' `seen` or `count`, brought up to date."""
        tallied = send(self.records[field], self.places.device)
        return tallied if self.untallied is None else tallied + self.untallied


class Batch(Distribution):
    """The rows `which` of a step. None of them is skipped."""

    def __init__(self, logits: Tensor, state: State, rows: Rows, which: NDArray[np.int64]) -> None:
        self.state, self.rows = state, rows
        self.extras = _plain_extras(len(which)) if rows.extras is None else rows.extras[which]
        self.raw = logits[send(which, logits.device)]
        ones = torch.ones(len(which), 1, dtype=wide_dtype(logits.device), device=logits.device)
        super().__init__(state.slots[rows.slots[which]], self.raw.float().contiguous().clone(), ones)
        self._resume()
        self._untallied = state.mirror.untallied(rows.slots[which]) if isinstance(state.mirror, RecentTokens) else None
        if self._untallied:
            self.settings["position"] += self._untallied.is_new.sum(1)

    def _resume(self) -> None:
        resumed = np.flatnonzero(self.extras["stage"] != Stage.RAW)
        if len(resumed) and self.rows.processed is not None:
            self.logits[self.send(resumed)] = self.rows.processed[self.send(self.extras["source"][resumed])]

    @cached_property
    def entries(self) -> Entries:
        """First read after the bit masks are applied."""
        lengths = np.where(self.extras["stage"] == Stage.RAW, self.settings["length"], 0)
        rows, indices = ragged(self.settings["start"], lengths)
        records = self.state.entries[indices]
        places = self.send(rows * self.logits.shape[1] + records["token"])
        entries = Entries(records, rows, places, widen(self.logits.view(-1)[places]), len(rows))
        return self._with_untallied(entries, self._untallied) if self._untallied else entries

    def _with_untallied(self, known: Entries, untallied: Untallied) -> Entries:
        """The host cannot tell which of these tokens have an entry already, so each is given one more."""
        rows, columns = np.nonzero(untallied.is_new & (self.settings["penalised"] != 0)[:, None])
        if not len(rows):
            return known
        owners = self.send(rows)
        added = owners * self.logits.shape[1] + untallied.tokens[owners, self.send(columns)].clamp(min=0)
        records = np.concatenate([known.records, np.zeros(len(rows), ENTRY)])
        places, ordered = torch.cat([known.places, added]), added.sort().values
        uses = torch.searchsorted(ordered, places, right=True) - torch.searchsorted(ordered, places)
        uses.masked_fill_(self.send(records["flags"] & EXEMPT != 0), 0)
        values = widen(self.logits.view(-1)[places])
        return Entries(records, np.concatenate([known.rows, rows]), places, values, known.known, uses)

    def status(self) -> Tensor:
        status = torch.where(unmasked(self.logits.amax(1)), int(Status.OK), int(Status.EMPTY))
        status = status.where(self.raw.amax(1) < inf, int(Status.NOT_FINITE))
        if self._untallied:  # a row stays failed while the host has yet to learn of it
            has_failed = ((self._untallied.tokens == NONE) & self.send(self._untallied.is_new)).any(1)
            status.masked_fill_(has_failed, int(Status.SKIPPED))
        return status


def ragged(starts: NDArray[np.int64], lengths: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The row and the index of every item in the ranges [start, start + length)."""
    rows = np.repeat(np.arange(len(starts)), lengths)
    return rows, np.arange(len(rows)) + (starts - (np.cumsum(lengths) - lengths))[rows]


def _plain_extras(count: int) -> NDArray[np.void]:
    extras = np.zeros(count, EXTRA)
    extras["mask"] = NONE
    return extras


def _mix(bits: NDArray[Any]) -> NDArray[Any]:
    bits = (bits ^ bits >> 30) * np.uint64(rng.MIX_1)
    bits = (bits ^ bits >> 27) * np.uint64(rng.MIX_2)
    return np.asarray(bits ^ bits >> 31)
