"""`confidence_stop`: ends a sequence once the model has been unsure for a while (DeepConf, arXiv 2508.15260)."""

from typing import Any

import numpy as np

from logitsmith.contracts import DrawnToken, History
from logitsmith.contracts.detail import IMPOSSIBLE
from logitsmith.params import SamplingParams
from logitsmith.params.controls import ConfidenceWindow
from logitsmith.processors.field_processor import FieldProcessor


def confidence_at(token: DrawnToken, top: int) -> float:
    """Minus the mean of the `top` largest raw logprobs at the token's position."""
    assert token.top is not None
    possible = [logprob for logprob in token.top.values() if logprob > IMPOSSIBLE]
    return -(sum(possible) + IMPOSSIBLE * (top - len(possible))) / top


class ConfidenceStop(FieldProcessor):
    """Its record is the token's confidence. A token that no step drew has none, and a window with one is not full."""

    name = "confidence_stop"
    Config = ConfidenceWindow

    @classmethod
    def config_from(cls, params: SamplingParams) -> dict[str, Any] | None:
        return None if params.confidence_stop is None else dict(params.confidence_stop)

    def __init__(self) -> None:
        self.observed_top = min(self.config.top, self.vocabulary.size)

    def observe_token(self, history: History, token: DrawnToken) -> None:
        confidence = confidence_at(token, self.observed_top)
        token.keep(confidence)
        if (start := len(history.output_ids) + 1 - self.config.window) >= 0:
            earlier = np.asarray(history.records, float)[start:].sum()  # NaN if a record is missing
            if (earlier + confidence) / self.config.window < self.config.threshold:
                token.stop("low_confidence")
