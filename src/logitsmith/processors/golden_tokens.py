"""Golden-token injection: keep a run on an expected sequence, and report where it needed help."""

import functools
import math
from collections.abc import Sequence
from typing import Annotated, Any, Self

import pydantic
import torch

from logitsmith.contracts import DenseProcessor, DenseRow
from logitsmith.params import limits
from logitsmith.params.bulk import Items
from logitsmith.params.types import NUMERIC, NonNegative, TokenIds

_Logprobs = Annotated[tuple[Annotated[float, NUMERIC], ...], Items(most=limits.MAX_TOKEN_LIST)]


class GoldenTokens(DenseProcessor):
    """Force the expected token wherever it is not the likeliest, to compare one back end with another.

    It stops for good once the output has left the expected sequence. Its notes say where either happened.
    """

    name = "golden_token_injector"

    class Config(pydantic.BaseModel, frozen=True, allow_inf_nan=False):
        expected_token_ids: TokenIds = pydantic.Field(description="The reference run's output.")
        expected_logprobs: _Logprobs | None = pydantic.Field(None, description="The reference's logprob of each token.")
        error_threshold: NonNegative | None = pydantic.Field(
            None, description="Inject only if the token's probability is this close to the reference's."
        )
        label: str | None = pydantic.Field(None, max_length=limits.MAX_PHRASE_LENGTH, description="Copied into notes.")

        @pydantic.model_validator(mode="after")
        def _a_logprob_for_each_token(self) -> Self:
            if self.expected_logprobs is not None and len(self.expected_logprobs) < len(self.expected_token_ids):
                raise ValueError("must have as many expected_logprobs as expected_token_ids")
            return self

        @functools.cached_property
        def largest_id(self) -> int:
            """Found once, since all of a request's choices share the config."""
            return max(self.expected_token_ids, default=0)

    config: Config

    def __init__(self) -> None:
        if (largest := self.config.largest_id) >= self.vocabulary.size:
            raise ValueError(f"expected_token_ids must be from 0 to {self.vocabulary.size - 1}, got {largest}")
        self._position = 0
        self._matched = 0  # the length of the output's prefix that is as expected

    @property
    def _expected(self) -> int | None:
        """The next token, while the output is on the expected sequence."""
        on_track = self._matched == self._position < len(self.config.expected_token_ids)
        return self.config.expected_token_ids[self._position] if on_track else None

    def accept(self, token_id: int) -> None:
        if token_id == self._expected:
            self._matched += 1
        elif self._expected is not None:
            self._report("left", token_id=token_id)
        self._position += 1

    def rollback(self, count: int) -> None:
        self._position -= count
        self._matched = min(self._matched, self._position)

    @classmethod
    def apply(cls, logits: torch.Tensor, rows: Sequence[DenseRow]) -> None:
        for values, (processor, _) in zip(logits, rows, strict=True):
            processor.inject(values)

    def inject(self, logits: torch.Tensor) -> None:
        expected = self._expected
        if expected is None or (logit := float(logits[expected])) == -math.inf:
            return
        # NumPy's argmax is vectorised and torch's is not. Both give the lowest id of a tie.
        likeliest = int(logits.numpy().argmax() if logits.is_cpu else logits.argmax())
        if likeliest == expected:
            return
        probability, reference = float(logits.log_softmax(0)[expected].exp()), self._expected_probability()
        threshold = self.config.error_threshold
        if reference is None or threshold is None or abs(probability - reference) <= threshold:
            logits.fill_(-math.inf)[expected] = logit
            self._report("injected", likeliest_token_id=likeliest, probability=probability)

    def _expected_probability(self) -> float | None:
        logprobs = self.config.expected_logprobs
        return None if logprobs is None else math.exp(min(logprobs[self._position], 0))

    def _report(self, event: str, **details: Any) -> None:
        details |= {"expected_probability": self._expected_probability(), "label": self.config.label}
        known = {name: value for name, value in details.items() if value is not None}
        self.note({"event": event, "position": self._position, "expected_token_id": self._expected, **known})
