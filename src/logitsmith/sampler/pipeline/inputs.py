"""All that the kernel is given for one step beside the logits, and what the processors said on the way."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import torch

from logitsmith.kernels.backend import Array, Rows
from logitsmith.kernels.layout import NONE, Stage, Status
from logitsmith.kernels.survivors import SavedRow
from logitsmith.sampler.failures import NO_TOKEN_LEFT, RowFailure
from logitsmith.sampler.instance import Notes
from logitsmith.sampler.observations import Observation
from logitsmith.sampler.pipeline import masking
from logitsmith.sampler.pipeline.edits import RowEdits, StepEdits
from logitsmith.sampler.pipeline.layout import RowLayout

_EMPTY: Mapping[Any, Any] = MappingProxyType({})


class DenseResult(NamedTuple):
    """One row as a dense or batch processor left it, kept for explain."""

    stage: Stage
    name: str
    logits: torch.Tensor


def not_finite_after(processor: str) -> str:
    return f"processor {processor!r} gave a logit of NaN or plus infinity"


class StepInputs:
    """The phases of a step fill this in. All its dicts are by row."""

    # Few steps have these, so a step that does replaces them and the others spend nothing.
    dense_inputs: Mapping[tuple[int, str], SavedRow] = _EMPTY  # what each observing dense processor was given
    last_dense: Mapping[int, str] = _EMPTY  # the name of the last dense or batch processor that had the row
    observed: Mapping[int, Observation] = _EMPTY
    sampling_masks: Mapping[int, Any] = _EMPTY  # packed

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

    def merge(self, other: "StepInputs") -> None:
        """Take what the processors said in another pass, over other rows of the same step."""
        self.failures |= other.failures
        self.notes |= other.notes
        self.edits |= other.edits
        self.last_dense = {**self.last_dense, **other.last_dense}
        self.sampling_masks = {**self.sampling_masks, **other.sampling_masks}

    def drop_logits(self) -> None:
        """Let go of the dense processors' rows, once the kernel has read them."""
        self.rows.processed, self.dense_inputs = None, _EMPTY

    def edits_of(self, row: int) -> RowEdits:
        return self.edits[row].of_row(row) if row in self.edits else RowEdits()

    def stops(self) -> dict[int, str]:
        """The reason, for each row whose token a processor has made the last."""
        return {row: each.stop[1] for row, each in sorted(self.observed.items()) if each.stop}

    def rows_only_we_can_draw(self) -> list[int]:
        """A host's own draw would not be observed, and would not follow what processors have set for the step."""
        with_settings = (row for row, edits in self.edits.items() if row in edits.settings)
        return sorted(row for row in {*self.layout.observed_rows, *with_settings} if self.rows.slots[row] != NONE)

    def mask_sources(self, row: int) -> str:
        """What masks tokens in this row, as in "allowed_token_ids and bad_words". Empty if nothing does."""
        return " and ".join(masking.sources(self.layout.owners[row].plan, self.edits_of(row)))

    def row_errors(self, status: Array) -> dict[int, str]:
        """The cause for each row that has no token, given the kernel's `Status` of every row."""
        codes = status.tolist()
        if not any(codes):  # Status.OK is 0
            return {}
        return {row: self.cause(row, code) for row, code in enumerate(codes) if code != Status.OK}

    def cause(self, row: int, status: int) -> str:
        if row in self.failures:
            return self.failures[row]
        if name := self.last_dense.get(row):  # it was given finite logits, with a token left
            if status == Status.NOT_FINITE:
                return not_finite_after(name)
            cause, masks = f"{NO_TOKEN_LEFT} after processor {name!r}", self.mask_sources(row)
            return f"{cause} and {masks}" if masks else cause
        if status == Status.NOT_FINITE:
            return "the logits hold NaN or plus infinity"
        if sources := self.mask_sources(row):
            return f"{NO_TOKEN_LEFT} with a finite logit after the masks of {sources}"
        return f"{NO_TOKEN_LEFT}: every logit is minus infinity"


def inputs_for(layout: RowLayout, rows: list[int]) -> StepInputs:
    """Every other row is skipped, so the kernel takes these from where they lie in the caller's logits."""
    inputs, index = StepInputs(layout), np.array(rows, np.int64)
    inputs.rows.slots.fill(NONE)
    inputs.rows.slots[index] = layout.slots[index]
    inputs.failures = {row: cause for row, cause in inputs.failures.items() if row in rows}
    return inputs
