"""`search`: keeps beside each token the numbers that a search weighs it by."""

from typing import Any

import pydantic

from logitsmith.contracts import DrawnToken, History
from logitsmith.contracts.detail import IMPOSSIBLE
from logitsmith.params import SamplingParams
from logitsmith.params.controls import CONFIDENCE_TOP
from logitsmith.params.search import Beam, BestOf
from logitsmith.processors.feedback.confidence_stop import confidence_at
from logitsmith.processors.field_processor import FieldProcessor


class SearchTerms(FieldProcessor):
    """Its record is `[log p, log q, entropy, confidence]`, as in `search.paths.Token`. Beams draw no tokens."""

    name = "search"

    class Config(pydantic.BaseModel):
        with_confidence: bool  # it takes another pass over the logits

    @classmethod
    def config_from(cls, params: SamplingParams) -> dict[str, Any] | None:
        if params.search is None or isinstance(params.search, Beam):
            return None
        return {"with_confidence": isinstance(params.search, BestOf) and params.search.score == "confidence"}

    def __init__(self) -> None:
        self.observed_top = min(CONFIDENCE_TOP, self.vocabulary.size) if self.config.with_confidence else 0

    def observe_token(self, history: History, token: DrawnToken) -> None:
        confidence = confidence_at(token, self.observed_top) if self.observed_top else 0.0
        token.keep([max(token.logprob, IMPOSSIBLE), token.sampled_logprob, token.entropy, confidence])
