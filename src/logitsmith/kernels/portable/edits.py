"""Masks, bias, penalties and sparse edits.

The rules on entries run over all of a batch's entries at once: a neutral setting leaves a value as it is.
"""

from math import inf
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from logitsmith.kernels.backend import Rows
from logitsmith.kernels.layout import NONE, STOPS
from logitsmith.kernels.portable.batch import Batch, ragged
from logitsmith.kernels.portable.tensors import Flags, finite, positive, unmasked, widen


def masks(batch: Batch, which: Flags) -> None:
    _bit_masks(batch, which, batch.state.masks, batch.settings["mask"])
    _bit_masks(batch, which, batch.rows.masks, batch.extras["mask"])
    entries = batch.entries
    entries.values.masked_fill_(batch.send(entries.records["bias"] == -inf), -inf)
    _set_entries(batch, entries.values)


def logit_bias(batch: Batch, which: Flags) -> None:
    _set_entries(batch, batch.entries.values + batch.send(batch.entries.records["bias"]))


def repetition_penalty(batch: Batch, which: Flags) -> None:
    entries = batch.entries
    penalty = batch.send(batch.settings["repetition_penalty"][entries.rows])
    factor = positive(penalty.where(entries.uses("seen") > 0, 1.0))
    _set_entries(batch, torch.where(entries.values > 0, entries.values / factor, entries.values * factor))


def frequency_penalty(batch: Batch, which: Flags) -> None:
    entries = batch.entries
    penalty = batch.send(batch.settings["frequency_penalty"][entries.rows])
    _set_entries(batch, entries.values - penalty * entries.uses("count"))


def presence_penalty(batch: Batch, which: Flags) -> None:
    entries = batch.entries
    penalty = batch.send(batch.settings["presence_penalty"][entries.rows])
    _set_entries(batch, entries.values - penalty * (entries.uses("count") > 0))


def summed_edits(rows: Rows, extras: NDArray[np.void], size: int) -> tuple[NDArray[np.int64], NDArray[Any]]:
    """The distinct places (row x size + token) that `extras` edit, ascending, and each one's float64 total.

    Repeats are summed on the host, since a device would add them in no fixed order.
    """
    assert rows.edit_tokens is not None and rows.edit_values is not None
    owners, indices = ragged(extras["edit_start"], extras["edit_end"] - extras["edit_start"])
    places, repeats = np.unique(owners * size + rows.edit_tokens[indices], return_inverse=True)
    return places, np.bincount(repeats, rows.edit_values[indices])


def step_edits(batch: Batch, which: Flags) -> None:
    extras = batch.extras.copy()
    extras["edit_end"][~which] = extras["edit_start"][~which]
    places, totals = map(batch.send, summed_edits(batch.rows, extras, batch.logits.shape[1]))
    before = batch.logits.view(-1)[places]
    after = finite(widen(before) + totals, torch.float32).float()
    batch.logits.view(-1)[places] = after.where(unmasked(before) & unmasked(totals), -inf)


def min_tokens(batch: Batch, which: Flags) -> None:
    """The one soft mask: it comes last, and is undone in a row that it would leave empty."""
    entries, flat = batch.entries, batch.logits.view(-1)
    stops = np.flatnonzero(which[entries.rows] & (entries.records["flags"] & STOPS != 0))
    places = entries.places[batch.send(stops)]
    before = flat[places]
    flat.index_fill_(0, places, -inf)
    others_left = unmasked(batch.logits.amax(1))[batch.send(entries.rows[stops])]
    flat[places] = before.masked_fill(others_left, -inf)


def _set_entries(batch: Batch, values: Tensor) -> None:
    entries = batch.entries
    entries.values = finite(values, torch.float32).where(unmasked(entries.values), -inf)
    flat, rounded, known = batch.logits.view(-1), entries.values.float(), entries.known
    if known < len(rounded):  # these go first, so that the host's entry for the same token overwrites a blank one
        flat[entries.places[known:]] = rounded[known:]
    flat[entries.places[:known]] = rounded[:known]


def _bit_masks(batch: Batch, which: Flags, table: NDArray[np.int32] | None, indices: NDArray[np.int64]) -> None:
    which = which & (indices != NONE)
    if table is None or not which.any():
        return
    distinct, owners = np.unique(indices[which], return_inverse=True)
    shifts = torch.arange(32, dtype=torch.int32, device=batch.logits.device)
    allowed = (batch.send(table[distinct])[:, :, None] >> shifts & 1).bool().flatten(1)
    part = batch.select(which)
    part.keep(allowed[batch.send(owners), : batch.logits.shape[1]])
    batch.update(which, part)
