"""The record of one token."""

import struct
from dataclasses import dataclass, field, fields
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

LOGPROB_BYTES = 12  # of one entry in a packed `top`: a float64 and an int32
_TOP_ENTRY = np.dtype([("logprob", "f8"), ("token_id", "i4")])
_TOP_READER = struct.Struct("=di")
IMPOSSIBLE = -9999.0  # for a logprob of minus infinity, which JSON lacks; it is OpenAI's stand-in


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

    sampling_mask: list[int] | None = None  # with `return_sampling_mask`: the ids that could be drawn, in order


class _Unfrozen:
    """A `TokenDetail` while it is being filled. A frozen dataclass sets each field through a call, which is slow."""

    __slots__ = vars(TokenDetail)["__slots__"]


def new_detail(token_id: int, values: list[Any], top: Any, notes: dict[str, Any], sampling_mask: Any) -> TokenDetail:
    """As the class would make it, but faster. `values` are the numbers after `token_id`, in order."""
    new: Any = _Unfrozen()
    new.token_id, new.top, new.notes, new.sampling_mask = token_id, top, notes, sampling_mask
    new.logprob, new.rank, new.logit, new.entropy, new.log_z, new.log_z_temperature = values
    new.__class__ = TokenDetail
    detail: TokenDetail = new
    return detail


def packed_top(token_ids: ArrayLike, logprobs: ArrayLike) -> Any:
    """A value for `TokenDetail.top` that becomes a dict when it is first read. A dict takes 100 bytes an entry."""
    entries = np.empty(np.shape(token_ids), _TOP_ENTRY)
    entries["token_id"], entries["logprob"] = token_ids, logprobs
    return entries.tobytes()


def packed_tops(token_ids: NDArray[np.int64], logprobs: NDArray[np.float64]) -> list[Any]:
    """`packed_top` of each row, without the padding of negative ids at its end."""
    packed, width = packed_top(token_ids, logprobs), token_ids.shape[1] * LOGPROB_BYTES
    counts = (token_ids >= 0).sum(1).tolist()
    return [packed[row * width : row * width + count * LOGPROB_BYTES] for row, count in enumerate(counts)]


def peek_top(detail: TokenDetail) -> dict[int, float]:
    """`detail.top`, or an empty dict, for a reader that needs it once: the detail stays packed."""
    top = _TOP_SLOT.__get__(detail)
    return _unpacked(top) if isinstance(top, bytes) else top or {}


def packed_mask(token_ids: ArrayLike) -> Any:
    """A value for `TokenDetail.sampling_mask` that becomes a list when first read. A list takes 40 bytes an id."""
    return np.asarray(token_ids, np.int32).tobytes()


def peek_mask(detail: TokenDetail) -> NDArray[np.int32] | None:
    """`detail.sampling_mask` as an array, for a reader that needs it once: the detail stays packed."""
    mask = _MASK_SLOT.__get__(detail)
    if mask is None:
        return None
    return np.frombuffer(mask, np.int32) if isinstance(mask, bytes) else np.array(mask, np.int32)


def _unpacked(top: bytes) -> dict[int, float]:
    return {token_id: logprob for logprob, token_id in _TOP_READER.iter_unpack(top)}


def _read_top(detail: TokenDetail) -> Any:
    if isinstance(top := _TOP_SLOT.__get__(detail), bytes):
        _TOP_SLOT.__set__(detail, top := _unpacked(top))
    return top


def _read_mask(detail: TokenDetail) -> Any:
    mask = _MASK_SLOT.__get__(detail)
    if isinstance(mask, bytes):
        _MASK_SLOT.__set__(detail, mask := np.frombuffer(mask, np.int32).tolist())
    return mask


def _set_state(detail: TokenDetail, values: list[Any]) -> None:
    """A pickle from an earlier release lacks the fields that were added since, which are None by default."""
    for each, value in zip_longest(fields(detail), values):
        object.__setattr__(detail, each.name, value)


# Each property goes over its field's slot, so that it is still a dataclass field to `asdict`, `replace` and pickle.
_TOP_SLOT, _MASK_SLOT = vars(TokenDetail)["top"], vars(TokenDetail)["sampling_mask"]
TokenDetail.sampling_mask = property(_read_mask, _MASK_SLOT.__set__)  # type: ignore[assignment,misc]
TokenDetail.__setstate__ = _set_state  # type: ignore[attr-defined]
TokenDetail.top = property(_read_top, _TOP_SLOT.__set__)  # type: ignore[assignment,misc]
