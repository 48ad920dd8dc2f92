"""The record of one token."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

LOGPROB_BYTES = 12  # of one entry in a packed `top`: a float64 and an int32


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


def packed_top(token_ids: ArrayLike, logprobs: ArrayLike) -> Any:
    """A value for `TokenDetail.top` that becomes a dict when it is first read. A dict takes 100 bytes an entry."""
    return np.asarray(logprobs, np.float64).tobytes() + np.asarray(token_ids, np.int32).tobytes()


def peek_top(detail: TokenDetail) -> dict[int, float]:
    """`detail.top`, or an empty dict, for a reader that needs it once: the detail stays packed."""
    top = _TOP_SLOT.__get__(detail)
    return _unpacked(top) if isinstance(top, bytes) else top or {}


def _unpacked(top: bytes) -> dict[int, float]:
    count = len(top) // LOGPROB_BYTES
    token_ids, logprobs = np.frombuffer(top, np.int32, offset=8 * count), np.frombuffer(top, np.float64, count)
    return dict(zip(token_ids.tolist(), logprobs.tolist(), strict=True))


def _read_top(detail: TokenDetail) -> Any:
    if isinstance(top := _TOP_SLOT.__get__(detail), bytes):
        _TOP_SLOT.__set__(detail, top := _unpacked(top))
    return top


# The property goes over the field's slot, so that `top` is still a dataclass field to `asdict`, `replace` and pickle.
_TOP_SLOT = vars(TokenDetail)["top"]
TokenDetail.top = property(_read_top, _TOP_SLOT.__set__)  # type: ignore[assignment,misc]
