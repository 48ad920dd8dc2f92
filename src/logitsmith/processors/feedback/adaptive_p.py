"""`adaptive_target`: adaptive-p, which favours the tokens whose probability is near a target."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from logitsmith.contracts import DenseProcessor, DenseRow, DrawnToken, History
from logitsmith.contracts.processor import survivors_of
from logitsmith.params import SamplingParams
from logitsmith.processors.field_processor import FieldProcessor

_WIDTH, _PEAK_LOGIT, _SHARPNESS = 0.3, 5.0, 10.0  # the shape of the curve, as in llama.cpp


class AdaptiveP(FieldProcessor, DenseProcessor):
    """Its record is the moving average of the drawn tokens' probabilities. It aims to offset that average's error."""

    name = "adaptive_target"
    observes_raw = False
    after_truncation = True

    @classmethod
    def config_from(cls, params: SamplingParams) -> dict[str, Any] | None:
        return {} if params.adaptive_target >= 0 else None

    @classmethod
    def apply(cls, logits: torch.Tensor, rows: Sequence[DenseRow]) -> None:
        for row, owner in zip(logits, rows, strict=True):
            history, left = owner.history, survivors_of(owner)
            aim = min(max(2 * history.params.adaptive_target - _average(history), 0.0), 1.0)
            distance = row[left].softmax(0).sub_(aim).abs_().div_(_WIDTH)
            row[left] = _PEAK_LOGIT - _SHARPNESS * distance.square() / (1 + distance)  # a masked token stays masked

    def observe_token(self, history: History, token: DrawnToken) -> None:
        assert token.logprob_before_apply is not None
        decay = history.params.adaptive_decay
        token.keep(decay * _average(history) + (1 - decay) * math.exp(token.logprob_before_apply))


def _average(history: History) -> float:
    average: float | None = history.last_record
    return history.params.adaptive_target if average is None else average
