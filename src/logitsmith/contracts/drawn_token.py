"""What a processor is told of the token that a step drew, and what it may answer."""

import json
import math
from dataclasses import dataclass, field
from typing import Any

from logitsmith.contracts.records import Packed, pack
from logitsmith.params import limits
from logitsmith.params.errors import brief


@dataclass(slots=True, eq=False)
class DrawnToken:
    """The argument of `Processor.observe_token`. Logprobs and the entropy are in nats."""

    token_id: int
    sampled_logprob: float  # under the distribution that it was drawn from
    note: Any = None  # what this processor's `edit` or `apply` noted in this step
    logprob_before_apply: float | None = None  # under the logits that this dense processor's `apply` was given

    # Of the model's own distribution, unless the class has turned `observes_raw` off.
    logprob: float = math.nan
    entropy: float = math.nan
    log_z: float = math.nan
    top: dict[int, float] | None = None  # the `observed_top` likeliest tokens' logprobs, likeliest first

    _record: Packed = field(default=None, init=False, repr=False)
    _stop_reason: str | None = field(default=None, init=False, repr=False)

    def keep(self, record: Any) -> None:
        """Store JSON data beside this token, for `history.records`. A later call replaces it."""
        self._record = pack(record)

    def stop(self, reason: str) -> None:
        """End the sequence after this token, unless the output is still shorter than `min_tokens`."""
        if not isinstance(reason, str) or not 0 < len(reason) <= limits.MAX_PHRASE_LENGTH or not reason.isprintable():
            allowed = f"1 to {limits.MAX_PHRASE_LENGTH:,} printable characters"
            raise ValueError(f"the reason to stop must be {allowed}, got {brief(reason)}")
        self._stop_reason = reason


def keep_unchecked(token: DrawnToken, record: list[int]) -> None:
    """As `keep`, for a built-in that bounds its records itself."""
    token._record = json.dumps(record, separators=(",", ":"))  # noqa: SLF001


def answer_of(token: DrawnToken) -> tuple[Packed, str | None]:
    """The record that the processor kept, and its reason to stop. Not a method, as processors have no use for it."""
    return token._record, token._stop_reason  # noqa: SLF001
