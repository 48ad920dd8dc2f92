"""Parameters, checked against a vocabulary and turned into what the kernels read."""

import math
import operator
import struct
from array import array
from collections.abc import Collection
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from logitsmith.contracts import Vocabulary
from logitsmith.kernels import bitmask
from logitsmith.kernels.layout import ENTRY, EXEMPT, NONE, SLOT, STOPS, Mode
from logitsmith.params import InvalidRequest, SamplingParams
from logitsmith.params.errors import refusal
from logitsmith.processors.phrases.bad_words import BadWords, Endings
from logitsmith.registry.registry import Use

_TOKEN_FIELDS = (
    "allowed_token_ids",
    "logit_bias",
    "stop_token_ids",
    "penalty_exempt_ids",
    "no_repeat_ngram_exempt_ids",
)
_SHORT = 4096
_NO_ENTRIES = np.zeros(0, ENTRY)
_SLOT_NAMES = SLOT.names or ()
_SLOT_VALUES = operator.itemgetter(*_SLOT_NAMES)
_SLOT_PACKER = struct.Struct("".join("d" if SLOT[name].kind == "f" else "q" for name in _SLOT_NAMES))
_BLANK_SLOT = dict.fromkeys(_SLOT_NAMES, 0)


@dataclass(slots=True)
class Plan:
    """All that sequences with the same parameters share."""

    settings: NDArray[np.void]  # one SLOT record
    entries: NDArray[np.void]  # ENTRY records, with no token tallied yet
    mask: bitmask.Mask | None  # allowed_token_ids, less the ids that the tokenizer lacks
    bans: dict[int, str]  # each token that is always banned, and the field that bans it
    stops: frozenset[int]  # what min_tokens masks
    uses: list[Use]
    prepared: dict[int, Future[Any]] = field(default_factory=dict)  # by index in `uses`


def make_plan(params: SamplingParams, vocabulary: Vocabulary, uses: list[Use]) -> Plan:
    for name in _TOKEN_FIELDS:
        if given := getattr(params, name):
            token_array(list(given), vocabulary.size, name)
    words = _bad_words(params, vocabulary)
    bans = {word[0]: source for word, source in words.items() if len(word) == 1}
    if len(bans) < len(words):
        uses = [Use(BadWords, Endings(word for word in words if len(word) > 1)), *uses]
    stops = frozenset((*vocabulary.eos_token_ids, *params.stop_token_ids) if params.min_tokens else ())
    mask = _mask(params, vocabulary, bans)
    return Plan(_settings(params, vocabulary.size), _entries(params, bans, stops), mask, bans, stops, uses)


def token_array(token_ids: Any, vocab_size: int, name: str) -> "array[int]":
    """Token ids in any ordinary form as an array, or a refusal that names the field."""
    if type(token_ids) in (list, tuple) and (packed := _packed(token_ids, vocab_size)) is not None:
        return packed
    allowed = f"must be token ids from 0 to {vocab_size - 1}"
    try:
        ids = np.asarray(token_ids.cpu() if hasattr(token_ids, "cpu") else token_ids)
    except ValueError:
        raise refusal(name, token_ids, allowed) from None
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise refusal(name, token_ids, allowed)
    if ids.size and not (ids.min() >= 0 and ids.max() < vocab_size):
        raise refusal(name, int(ids[(ids < 0) | (ids >= vocab_size)][0]), allowed)
    return array("i", ids.astype(np.int32).tobytes())


def _packed(token_ids: Any, vocab_size: int) -> "array[int] | None":
    """A short list of good ids, which Python converts before NumPy could start."""
    if len(token_ids) > _SHORT or (token_ids and type(token_ids[0]) is not int):
        return None
    try:
        ids = array("I", token_ids)
    except (OverflowError, TypeError):
        return None
    return array("i", ids.tobytes()) if max(token_ids, default=0) < vocab_size else None


def tallied(entries: NDArray[np.void], tokens: NDArray[np.int32], outputs: int) -> NDArray[np.void]:
    """`entries` with `tokens` counted in, of which the last `outputs` are output."""
    distinct, where = np.unique(np.concatenate([entries["token"], tokens]), return_inverse=True)
    merged = np.zeros(len(distinct), ENTRY)
    merged["token"] = distinct
    merged["seen"] = np.bincount(where[len(entries) :], minlength=len(distinct))
    merged["count"] = np.bincount(where[len(where) - outputs :], minlength=len(distinct))
    if not len(entries):
        return merged
    fixed = where[: len(entries)]
    merged["bias"][fixed], merged["flags"][fixed] = entries["bias"], entries["flags"]
    exempt = fixed[entries["flags"] & EXEMPT != 0]
    merged["seen"][exempt] = merged["count"][exempt] = 0
    return merged


def _settings(params: SamplingParams, vocab_size: int) -> NDArray[np.void]:
    penalties = (params.repetition_penalty, params.frequency_penalty, params.presence_penalty)
    discourages = params.repetition_penalty >= 1 and params.frequency_penalty >= 0 and params.presence_penalty >= 0
    values = {
        **_BLANK_SLOT,
        **vars(params),
        "penalised": penalties != (1, 0, 0) and params.penalty_last_n != 0,
        "lift": max([0.0, *(params.logit_bias or {}).values()]) if discourages else math.inf,
        "top_k": params.top_k if 0 < params.top_k < vocab_size else 0,
        "logprobs": NONE if params.logprobs is None else min(params.logprobs, vocab_size),
        "logprobs_mode": Mode[params.logprobs_mode.upper()],
    }
    return np.ndarray((), SLOT, _SLOT_PACKER.pack(*_SLOT_VALUES(values)))


def _entries(params: SamplingParams, bans: Collection[int], stops: Collection[int]) -> NDArray[np.void]:
    biases, exempt = params.logit_bias or {}, params.penalty_exempt_ids
    if not (biases or bans or stops or exempt):
        return _NO_ENTRIES
    tokens = np.array(sorted({*biases, *bans, *stops, *exempt}), np.int32)
    entries = np.zeros(len(tokens), ENTRY)
    entries["token"] = tokens
    changes = ((biases, "bias", [*biases.values()]), (bans, "bias", -np.inf), (stops, "flags", STOPS))
    for group, column, value in changes:
        if group:
            entries[column][tokens.searchsorted(np.fromiter(group, np.int32))] = value
    if exempt:
        entries["flags"][tokens.searchsorted(exempt)] |= EXEMPT
    return entries


def _bad_words(params: SamplingParams, vocabulary: Vocabulary) -> dict[tuple[int, ...], str]:
    words = dict.fromkeys(params.bad_words_ids, "bad_words_ids")
    if words:
        token_array([max(word) for word in words], vocabulary.size, "bad_words_ids")
    for text in params.bad_words:
        try:
            bare = text.lstrip(" ") or text
            spellings = [tuple(vocabulary.encode(spelling)) for spelling in {text, bare, " " + bare}]
        except ValueError as error:
            raise refusal("bad_words", text, str(error)) from None
        if not any(spellings):
            raise refusal("bad_words", text, "must hold words that the tokenizer can spell")
        words.update((word, "bad_words") for word in spellings if word and max(word) < vocabulary.size)
    return words


def _mask(params: SamplingParams, vocabulary: Vocabulary, bans: dict[int, str]) -> bitmask.Mask | None:
    """The request's own mask, if it needs one. Refuses parameters that leave no token."""
    if params.allowed_token_ids is None and not bans:
        return None
    allowed = np.ones(vocabulary.size, np.bool_)
    if params.allowed_token_ids is not None:
        allowed[:] = False
        allowed[list(params.allowed_token_ids)] = True
    if vocabulary._known is not None:
        allowed &= vocabulary._known
    mask = None if params.allowed_token_ids is None else bitmask.pack(allowed)
    if not allowed.any():
        raise refusal("allowed_token_ids", params.allowed_token_ids, "must hold a token that the tokenizer has")
    allowed[list(bans)] = False
    if not allowed.any():
        sources = ["allowed_token_ids"] * (mask is not None) + sorted(set(bans.values()))
        raise InvalidRequest(f"{' and '.join(sources)}: must leave at least one token, but none is left", sources[0])
    return mask
