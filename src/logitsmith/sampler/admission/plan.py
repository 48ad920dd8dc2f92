"""Parameters, checked against a vocabulary and turned into what the kernels read."""

import math
import operator
import struct
from array import array
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from logitsmith.contracts import Vocabulary
from logitsmith.contracts.processor import overrides
from logitsmith.contracts.vocabulary import known_tokens
from logitsmith.kernels import bitmask
from logitsmith.kernels.layout import ENTRY, EXEMPT, NONE, SLOT, STOPS, Mode
from logitsmith.params import InvalidRequest, SamplingParams
from logitsmith.params.errors import refusal
from logitsmith.params.hosted import why_not_raw
from logitsmith.params.turns import give_way, slices
from logitsmith.processors.field_processor import GroupedProcessor
from logitsmith.processors.phrases.bad_words import BadWords, Endings
from logitsmith.registry.registry import Use
from logitsmith.sampler.arguments import token_array
from logitsmith.sampler.failures import refusal_by
from logitsmith.sampler.observers.explained import Explained
from logitsmith.telemetry.target import Target

_TOKEN_FIELDS = (
    "allowed_token_ids",
    "logit_bias",
    "stop_token_ids",
    "penalty_exempt_ids",
    "no_repeat_ngram_exempt_ids",
)
_LEAST_MASS = 1e-30  # the kernels need some mass for top-p to reach, and the likeliest token has this much
_NO_ENTRIES = np.zeros(0, ENTRY)
_SLOT_NAMES = SLOT.names or ()
_SLOT_VALUES = operator.itemgetter(*_SLOT_NAMES)
_SLOT_PACKER = struct.Struct("".join("d" if SLOT[name].kind == "f" else "q" for name in _SLOT_NAMES))
_BLANK_SLOT = dict.fromkeys(_SLOT_NAMES, 0)


@dataclass(slots=True)
class Plan:
    """All that sequences with the same parameters share."""

    vocabulary: Vocabulary
    settings: NDArray[np.void]  # one SLOT record
    entries: NDArray[np.void]  # ENTRY records, with no token tallied yet
    mask: bitmask.Mask | None  # allowed_token_ids, less the ids that the tokenizer lacks
    bans: dict[int, str]  # each token that is always banned, and the field that bans it
    stops: frozenset[int]  # what min_tokens masks
    logprobs: int  # how many of the likeliest tokens are reported, or NONE
    penalty_window: int  # how many recent tokens the penalties count; 0 if they count all, or there are none
    log_target: Target | None  # where telemetry goes, if the request is logged
    is_explained: bool
    has_grouped_processor: bool
    observers: list[str]  # the names of the processors that observe tokens
    uses: list[Use]  # each processor that is on, with its config
    prepared: dict[int, Future[Any]] = field(default_factory=dict)  # by index in `uses`
    _ends: frozenset[int] | None = None

    def ends(self, params: SamplingParams) -> frozenset[int]:
        """The tokens that end an output. Only `verify` asks, and a request may list many, so admission skips them."""
        if self._ends is None:
            eos_token_ids = () if params.ignore_eos else self.vocabulary.eos_token_ids
            self._ends = frozenset((*eos_token_ids, *(params.stop_token_ids or ())))
        return self._ends

    def entries_after(self, prompt: "array[int]", output: "array[int]") -> NDArray[np.void]:
        """`entries`, with the tokens that the penalties count tallied in."""
        if not self.settings["penalised"]:
            return self.entries
        tokens = np.frombuffer(prompt + output, np.int32)[-self.penalty_window :]
        return _tallied(self.entries, tokens, min(len(output), len(tokens)))


def make_plan(params: SamplingParams, vocabulary: Vocabulary, uses: list[Use], log_target: Target | None) -> Plan:
    ids = {name: _distinct(given, vocabulary, name) for name in _TOKEN_FIELDS if (given := getattr(params, name))}
    words = _bad_words(params, vocabulary)
    bans = {word[0]: source for word, source in words.items() if len(word) == 1}
    if len(bans) < len(words):
        uses = [Use(BadWords, Endings(word for word in words if len(word) > 1)), *uses]
    stops = frozenset((*vocabulary.eos_token_ids, *ids.get("stop_token_ids", ())) if params.min_tokens else ())
    observers = _observers(uses, params) if uses else []
    settings = _settings(
        params, vocabulary.size, stats=params.stats or log_target is not None, observed=bool(observers)
    )
    return Plan(
        vocabulary=vocabulary,
        settings=settings,
        entries=_entries(params.logit_bias or {}, bans, stops, ids.get("penalty_exempt_ids", [])),
        mask=_mask(ids.get("allowed_token_ids"), vocabulary, bans),
        bans=bans,
        stops=stops,
        logprobs=int(settings["logprobs"]),
        penalty_window=max(params.penalty_last_n, 0) if settings["penalised"] else 0,
        log_target=log_target,
        is_explained=isinstance(params, Explained),
        has_grouped_processor=any(issubclass(use.processor, GroupedProcessor) for use in uses),
        observers=observers,
        uses=uses,
    )


def _observers(uses: list[Use], params: SamplingParams) -> list[str]:
    names = [use.processor.name for use in uses]
    if len(set(names)) < len(names):  # notes and records go by name
        twice = next(name for name in names if names.count(name) > 1)
        raise InvalidRequest(f"{twice}: must not be set together with the processor of the same name", twice)
    observers = [use.processor for use in uses if overrides(use.processor, "observe_token")]
    for observer in observers:
        if observer.observes_raw and (reason := why_not_raw(params)):
            raise refusal_by(observer, ValueError(reason))
    return [observer.name for observer in observers]


def _distinct(given: Collection[int], vocabulary: Vocabulary, name: str) -> list[int]:
    """A field's token ids, checked and each given once. So no later work is longer than the vocabulary."""
    distinct: dict[int, None] = {}
    for part in slices(tuple(given)):
        token_array(part, vocabulary.size, name)
        distinct.update(dict.fromkeys(part))
    return list(distinct)


def _tallied(entries: NDArray[np.void], tokens: NDArray[np.int32], outputs: int) -> NDArray[np.void]:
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


def _settings(params: SamplingParams, vocab_size: int, *, stats: bool, observed: bool) -> NDArray[np.void]:
    penalties = (params.repetition_penalty, params.frequency_penalty, params.presence_penalty)
    discourages = params.repetition_penalty >= 1 and params.frequency_penalty >= 0 and params.presence_penalty >= 0
    values = {
        **_BLANK_SLOT,
        **vars(params),
        "stats": stats,
        "observed": observed,
        "penalised": penalties != (1, 0, 0) and params.penalty_last_n != 0,
        "lift": max([0.0, *(params.logit_bias or {}).values()]) if discourages else math.inf,
        **slot_settings({"top_k": params.top_k, "top_p": params.top_p}, vocab_size),
        "logprobs": NONE if params.logprobs is None else min(params.logprobs, vocab_size),
        "logprobs_mode": Mode[params.logprobs_mode.upper()],
    }
    return np.ndarray((), SLOT, _SLOT_PACKER.pack(*_SLOT_VALUES(values)))


def slot_settings(given: Mapping[str, Any], vocab_size: int) -> dict[str, Any]:
    """Temperature and truncation parameters as a slot holds them."""
    settings = dict(given)
    if not 0 <= settings.get("top_k", 0) < vocab_size:
        settings["top_k"] = 0
    if settings.get("top_p", 1) < _LEAST_MASS:
        settings["top_p"] = _LEAST_MASS
    return settings


def _entries(
    biases: dict[int, float], bans: Collection[int], stops: Collection[int], exempt: Sequence[int]
) -> NDArray[np.void]:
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
    words: dict[tuple[int, ...], str] = {}
    for word in params.bad_words_ids:
        give_way()
        token_array([max(word)], vocabulary.size, "bad_words_ids")
        words[word] = "bad_words_ids"
    shared: dict[int, int] = {}  # a tokenizer makes a new integer object, of 32 bytes, for each use of an id
    for text in params.bad_words:
        give_way()
        try:
            bare = text.lstrip(" ") or text
            encoded = [vocabulary.encode(spelling) for spelling in {text, bare, " " + bare}]
        except ValueError as error:
            raise refusal("bad_words", text, str(error)) from None
        spellings = [tuple(map(shared.setdefault, ids, ids)) for ids in encoded]
        if not any(spellings):
            raise refusal("bad_words", text, "must hold words that the tokenizer can spell")
        words.update((word, "bad_words") for word in spellings if word and max(word) < vocabulary.size)
    return words


def _mask(allowed_ids: list[int] | None, vocabulary: Vocabulary, bans: dict[int, str]) -> bitmask.Mask | None:
    """The request's own mask, if it needs one. Refuses parameters that leave no token."""
    if allowed_ids is None and not bans:
        return None
    allowed = np.ones(vocabulary.size, np.bool_)
    if allowed_ids is not None:
        allowed[:] = False
        allowed[allowed_ids] = True
    if (known := known_tokens(vocabulary)) is not None:
        allowed &= known
    mask = None if allowed_ids is None else bitmask.pack(allowed)
    if not allowed.any():
        raise refusal("allowed_token_ids", allowed_ids, "must hold a token that the tokenizer has")
    allowed[list(bans)] = False
    if not allowed.any():
        sources = sorted(set(bans.values()))
        if mask is not None:
            sources.insert(0, "allowed_token_ids")
        raise InvalidRequest(f"{' and '.join(sources)}: must allow at least one token", sources[0])
    return mask
