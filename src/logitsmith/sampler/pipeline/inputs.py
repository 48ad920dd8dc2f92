"""Gathers one step's inputs: the row-to-slot map, and all processors' sparse edits as ragged arrays."""

from collections import defaultdict
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from logitsmith.contracts import Edits, Processor
from logitsmith.kernels import bitmask
from logitsmith.kernels.backend import Rows
from logitsmith.kernels.layout import NONE, Stage, Status
from logitsmith.sampler.failures import RowFailure, logger
from logitsmith.sampler.pipeline import masking
from logitsmith.sampler.sequence import Sequence


class Gathered:
    """The kernels' inputs for some rows, and what the processors said of those rows on the way."""

    __slots__ = ("_edits", "_unsplit", "attached", "failures", "notes", "rows", "sequences", "watched")

    def __init__(self, sequences: list[Sequence]) -> None:
        self.sequences = sequences  # one for each row
        slots = [sequence.slot for sequence in sequences]
        self.rows = Rows(np.array(slots, np.int64), max([sequence.top for sequence in sequences], default=NONE))
        self.failures = {row: s.error for row, s in enumerate(sequences) if s.error} if NONE in slots else {}
        self.attached = [sequence for sequence in sequences if sequence.attached]  # those that have processors
        self.notes: dict[int, dict[str, Any]] = {}
        # For the rows that are explained: each dense or batch processor's stage, name and result, in the order run.
        self.watched: dict[int, list[tuple[Stage, str, torch.Tensor]]] = {}
        self._edits: dict[int, Edits] = {}
        self._unsplit: tuple[Edits, list[int]] | None = None  # all rows' biases, and the bounds of each row's runs

    @property
    def edits(self) -> dict[int, Edits]:
        """Each row's own edits. Few steps ask, so they are taken apart only now."""
        if self._unsplit:
            (joined, bounds), self._unsplit = self._unsplit, None
            for row, (first, last) in enumerate(pairwise(bounds)):
                if first < last and row not in self._edits:
                    self._edits[row] = joined._part(first, last)
        return self._edits

    @edits.setter
    def edits(self, edits: dict[int, Edits]) -> None:
        self._edits, self._unsplit = edits, None

    def fail(self, row: int, cause: str | RowFailure) -> None:
        self.failures[row] = str(cause)
        self.rows.slots[row] = NONE

    def cause(self, row: int, status: int) -> str:
        """Why a row has no token."""
        if row in self.failures:
            return self.failures[row]
        if status == Status.NOT_FINITE:
            return "the logits hold NaN or plus infinity"
        names = masking.sources(self.sequences[row], self.edits.get(row))
        if not names:
            return "no token is left: every logit is minus infinity"
        return f"no token is left with a finite logit after the masks of {' and '.join(names)}"

    def collect_edits(self, logits: torch.Tensor) -> None:
        """Run the sparse processors of every live row. All append to one `Edits`, whose arrays the kernel reads."""
        if not any(sequence.editors for sequence in self.attached):
            return
        slots = self.rows.slots.tolist()
        if batching := [s for row, s in enumerate(self.sequences) if s.batching and slots[row] != NONE]:
            _edit_together(batching)
        joined = Edits(logits.shape[1])
        masks: dict[int, bitmask.Mask] = {}
        bounds, ends = [len(joined._runs)], [0]
        for row, sequence in enumerate(self.sequences):
            if sequence.editors and slots[row] != NONE:
                try:
                    if notes := sequence.edit(joined, sequence.editors):
                        self.notes[row] = notes
                except RowFailure as failure:
                    self.fail(row, failure)
                if joined._masks or joined._forced or joined._preferred:
                    self._add_mask(masks, row, joined._split(bounds[-1]), logits)
            bounds.append(len(joined._runs))
            ends.append(len(joined._tokens))
        self._unsplit = joined, bounds
        _store(self.rows, joined, ends, masks)

    def _add_mask(self, masks: dict[int, bitmask.Mask], row: int, edits: Edits, logits: torch.Tensor) -> None:
        self._edits[row] = edits
        try:
            if row not in self.failures and (mask := _mask(self.sequences[row], edits, logits, row)) is not None:
                masks[row] = mask
        except RowFailure as failure:
            self.fail(row, failure)


def _edit_together(sequences: list[Sequence]) -> None:
    groups: dict[type[Processor], list[Processor]] = defaultdict(list)
    for sequence in sequences:
        for attached in sequence.batching:
            groups[attached.processor].append(attached.instance)
    for processor, instances in groups.items():
        try:
            processor.before_edits(instances)
        except Exception:  # it only saves time: each `edit` now does its own work, and fails alone
            logger.debug("%s could not edit rows together", processor.name, exc_info=True)


def _mask(sequence: Sequence, edits: Edits, logits: torch.Tensor, row: int) -> bitmask.Mask | None:
    token = masking.forced_token(sequence, edits)
    if token is None and edits._preferred:
        usable = (token for token in masking.preferred_tokens(sequence, edits) if logits[row, token] != -np.inf)
        token = next(usable, None)
    if token is not None:
        return bitmask.only(token, sequence.vocabulary.size)
    return reduce(np.bitwise_and, (mask for _, mask in edits._masks)) if edits._masks else None


def _store(rows: Rows, joined: Edits, ends: list[int], masks: dict[int, bitmask.Mask]) -> None:
    if ends[-1]:
        extras, bounds = rows.with_extras(), np.array(ends, np.int64)
        extras["edit_start"], extras["edit_end"] = bounds[:-1], bounds[1:]
        rows.edit_tokens = np.frombuffer(joined._tokens, np.int32)
        rows.edit_values = np.frombuffer(joined._values, np.float32)
    if masks:
        rows.with_extras()["mask"][list(masks)] = range(len(masks))
        rows.masks = np.array(list(masks.values()))
