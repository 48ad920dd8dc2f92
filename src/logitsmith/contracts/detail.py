"""The record of one token."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True)
class TokenDetail:
    """What is known of one token. A value that the request did not ask for is None."""

    token_id: int

    # With `logprobs`, in the request's `logprobs_mode`.
    logprob: float | None = None
    rank: int | None = None  # 1 is the likeliest
    top: dict[int, float] | None = None  # token id to logprob, likeliest first

    # With `stats`, all of the raw logits.
    logit: float | None = None
    entropy: float | None = None  # nats
    log_z: float | None = None
    log_z_temperature: float | None = None

    notes: dict[str, Any] = field(default_factory=dict)  # processor name to its note
