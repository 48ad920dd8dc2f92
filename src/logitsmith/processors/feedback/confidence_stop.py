"""`confidence_stop`: ends a sequence once the model has been unsure for a while (DeepConf, arXiv 2508.15260)."""

from statistics import fmean
from typing import Any

from logitsmith.contracts import DrawnToken, History
from logitsmith.params import SamplingParams
from logitsmith.params.controls import ConfidenceWindow
from logitsmith.processors.field_processor import FieldProcessor


class ConfidenceStop(FieldProcessor):
    """Its record is the token's confidence. A token that no step drew has none, and a window with one is not full."""

    name = "confidence_stop"
    Config = ConfidenceWindow

    @classmethod
    def config_from(cls, params: SamplingParams) -> dict[str, Any] | None:
        return None if params.confidence_stop is None else dict(params.confidence_stop)

    def __init__(self) -> None:
        self.observed_top = self.config.top

    def observe_token(self, history: History, token: DrawnToken) -> None:
        assert token.top is not None
        confidence = -fmean(token.top.values())
        token.keep(confidence)
        if (start := len(history.output_ids) + 1 - self.config.window) >= 0:
            window = [*history.records[start:], confidence]
            if None not in window and fmean(window) < self.config.threshold:
                token.stop("low_confidence")
