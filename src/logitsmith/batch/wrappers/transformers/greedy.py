"""Greedy requests after truncation. There our row has one token left, but `generate` gives a watermark all of them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from logitsmith.batch.wrappers.wrapper import Wrapper
from logitsmith.contracts import DenseRow, Edits, History
from logitsmith.params import SamplingParams
from logitsmith.params.controls import StepSettings

if TYPE_CHECKING:
    import torch

_DEFAULTS = {name: SamplingParams.model_fields[name].default for name in StepSettings.model_fields}


class SeesWholeGreedyRow(Wrapper):
    """Turns off the temperature and truncation of a greedy request, and keeps only the likeliest token afterwards."""

    def edit(self, history: History, edits: Edits) -> None:
        if _is_greedy(history.params):
            edits.set(**_DEFAULTS)

    @classmethod
    def apply(cls, logits: torch.Tensor, rows: Sequence[DenseRow]) -> None:
        for index, row in enumerate(rows):
            values = logits[index]
            masked = values.isneginf() if _is_greedy(row.history.params) else None
            super().apply(values[None], [row])
            if masked is not None:
                largest, token = values.masked_fill_(masked, -math.inf).max(0)
                values.fill_(-math.inf)[token] = largest


class SkipsGreedyRow(Wrapper):
    """As `generate` leaves out its warpers when it does not sample. The row is whole if a watermark follows."""

    @classmethod
    def apply(cls, logits: torch.Tensor, rows: Sequence[DenseRow]) -> None:
        for index, row in enumerate(rows):
            if not _is_greedy(row.history.params):
                super().apply(logits[index : index + 1], [row])


def _is_greedy(params: SamplingParams) -> bool:
    """False too if another rule decides how the row is drawn, as a temperature of 1 would then change that rule."""
    has_other_rule = params.after_thinking is not None or params.mirostat or params.adaptive_target >= 0
    return params.temperature == 0 and not has_other_rule
