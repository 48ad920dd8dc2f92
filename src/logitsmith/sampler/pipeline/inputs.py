"""What goes into a step: which sequence owns each row, and all that the kernel reads for those rows."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from logitsmith.kernels.backend import Rows
from logitsmith.kernels.layout import NONE, Stage, Status
from logitsmith.sampler.failures import RowFailure
from logitsmith.sampler.instance import Notes
from logitsmith.sampler.pipeline import masking
from logitsmith.sampler.pipeline.edits import RowEdits, StepEdits
from logitsmith.sampler.sequence import Sequence


class RowLayout(NamedTuple):
    """It depends only on the rows' sequences and their slots, never on the logits or the tokens."""

    sequences: list[Sequence]  # one for each row
    slots: NDArray[np.int64]  # NONE where the sequence has failed
    logprobs: int  # the largest among the rows
    python_rows: list[int]  # the rows that have a processor or are explained; the others need only the kernel
    failures: dict[int, str]  # the cause, for each row whose sequence has failed


def lay_out(sequences: list[Sequence]) -> RowLayout:
    slots = [sequence.slot for sequence in sequences]
    return RowLayout(
        sequences,
        np.array(slots, np.int64),
        max([sequence.plan.logprobs for sequence in sequences], default=NONE),
        [row for row, sequence in enumerate(sequences) if not sequence.is_plain],
        {row: each.error for row, each in enumerate(sequences) if each.error} if NONE in slots else {},
    )


class DenseResult(NamedTuple):
    """One row as a dense or batch processor left it, kept for explain."""

    stage: Stage
    name: str
    logits: torch.Tensor


@dataclass(slots=True)
class StepInputs:
    """The stages before the kernel fill this in. All dicts are by row."""

    layout: RowLayout
    rows: Rows  # what the kernel reads. It skips a row whose slot here is NONE
    failures: dict[int, str]  # the cause, for each row that has failed before the kernel
    notes: dict[int, Notes] = field(default_factory=dict)
    edits: dict[int, StepEdits] = field(default_factory=dict)  # where the row's sparse edits are, if it has any
    explained: dict[int, list[DenseResult]] = field(default_factory=dict)

    @classmethod
    def of(cls, layout: RowLayout) -> "StepInputs":
        return cls(layout, Rows(layout.slots.copy(), layout.logprobs), layout.failures.copy())

    def fail(self, row: int, cause: str | RowFailure) -> None:
        self.failures[row] = str(cause)
        self.rows.slots[row] = NONE

    def edits_of(self, row: int) -> RowEdits:
        return self.edits[row].of_row(row) if row in self.edits else RowEdits()

    def mask_sources(self, row: int) -> str:
        """What masks tokens in this row, as in "allowed_token_ids and bad_words". Empty if nothing does."""
        return " and ".join(masking.sources(self.layout.sequences[row].plan, self.edits_of(row)))

    def row_errors(self, status: NDArray[np.int64]) -> dict[int, str]:
        """The cause for each row that has no token, given the kernel's `Status` of every row."""
        return {row: self._cause(row, status[row]) for row in status.nonzero()[0].tolist()}  # OK is 0

    def _cause(self, row: int, status: int) -> str:
        if row in self.failures:
            return self.failures[row]
        if status == Status.NOT_FINITE:
            return "the logits hold NaN or plus infinity"
        if sources := self.mask_sources(row):
            return f"no token is left with a finite logit after the masks of {sources}"
        return "no token is left: every logit is minus infinity"
