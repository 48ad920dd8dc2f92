"""All that the kernel is given for one step beside the logits, and what the processors said on the way."""

from typing import NamedTuple

import torch

from logitsmith.kernels.backend import Array, Rows
from logitsmith.kernels.layout import NONE, Stage, Status
from logitsmith.sampler.failures import RowFailure
from logitsmith.sampler.instance import Notes
from logitsmith.sampler.pipeline import masking
from logitsmith.sampler.pipeline.edits import RowEdits, StepEdits
from logitsmith.sampler.pipeline.layout import RowLayout


class DenseResult(NamedTuple):
    """One row as a dense or batch processor left it, kept for explain."""

    stage: Stage
    name: str
    logits: torch.Tensor


class StepInputs:
    """The phases before the kernel fill this in. All its dicts are by row."""

    __slots__ = ("edits", "explained", "failures", "layout", "notes", "rows")

    def __init__(self, layout: RowLayout) -> None:
        self.layout = layout
        self.rows = Rows(layout.slots.copy(), layout.max_logprobs)  # what the kernel reads; it skips a slot of NONE
        self.failures = layout.failures.copy()  # the cause, for each row that has failed before the kernel
        self.notes: dict[int, Notes] = {}
        self.edits: dict[int, StepEdits] = {}  # where the row's sparse edits are, if it has any
        self.explained: dict[int, list[DenseResult]] = {row: [] for row in layout.explained_rows}

    def fail(self, row: int, cause: str | RowFailure) -> None:
        self.failures[row] = str(cause)
        self.rows.slots[row] = NONE

    def edits_of(self, row: int) -> RowEdits:
        return self.edits[row].of_row(row) if row in self.edits else RowEdits()

    def mask_sources(self, row: int) -> str:
        """What masks tokens in this row, as in "allowed_token_ids and bad_words". Empty if nothing does."""
        return " and ".join(masking.sources(self.layout.owners[row].plan, self.edits_of(row)))

    def row_errors(self, status: Array) -> dict[int, str]:
        """The cause for each row that has no token, given the kernel's `Status` of every row."""
        codes = status.tolist()
        if not any(codes):  # Status.OK is 0
            return {}
        return {row: self._cause(row, code) for row, code in enumerate(codes) if code != Status.OK}

    def _cause(self, row: int, status: int) -> str:
        if row in self.failures:
            return self.failures[row]
        if status == Status.NOT_FINITE:
            return "the logits hold NaN or plus infinity"
        if sources := self.mask_sources(row):
            return f"no token is left with a finite logit after the masks of {sources}"
        return "no token is left: every logit is minus infinity"
