"""What is known of transformers' own processors. They go by name here, so that transformers need not be imported."""

import inspect
from typing import Any

_NEEDS_MODEL = "it runs a model"
_NEEDS_PAIRS = "it needs a second row of scores, from an unconditional prompt"
_NEEDS_CHANNELS = "it needs a row of scores for each audio channel"
_REFUSED = {
    "ClassifierFreeGuidanceLogitsProcessor": _NEEDS_PAIRS,
    "DiaClassifierFreeGuidanceLogitsProcessor": _NEEDS_PAIRS,
    "DiaEOSChannelFilterLogitsProcessor": _NEEDS_CHANNELS,
    "DiaEOSDelayPatternLogitsProcessor": _NEEDS_CHANNELS,
    "HiggsAudioV2DelayPatternLogitsProcessor": _NEEDS_CHANNELS,
    "Molmo3GroundingLogitsProcessor": "it reads state that the model writes",
    "UnbatchedClassifierFreeGuidanceLogitsProcessor": _NEEDS_MODEL,
    "WhisperNoSpeechDetection": _NEEDS_MODEL,
}
_SYNTH_ID = "SynthIDTextWatermarkLogitsProcessor"
_TRUNCATING = {f"{rule}LogitsWarper" for rule in ("TopH", "TopK", "TopP", "MinP", "Typical", "Epsilon", "Eta")}
_AFTER_TEMPERATURE = {*_TRUNCATING, "WatermarkLogitsProcessor", _SYNTH_ID, "LogitNormalization"}
# These never read the ids, and use only the last axis of the scores.
_ANY_SHAPE = {
    *(f"{rule}LogitsWarper" for rule in ("Temperature", "TopK", "MinP", "Epsilon", "Eta")),
    *("InfNanRemoveLogitsProcessor", "LogitNormalization", "SuppressTokensLogitsProcessor"),
    "VibeVoiceTokenConstraintProcessor",
}
# What these store in a call never changes a later result: a cache, or a generator that each call seeds again.
_STATELESS = {
    *_TRUNCATING,
    *_ANY_SHAPE,
    *(f"{rule}LogitsProcessor" for rule in ("MinLength", "MinNewTokensLength", "ForcedBOSToken", "ForcedEOSToken")),
    *(f"{rule}LogitsProcessor" for rule in ("RepetitionPenalty", "NoRepeatNGram", "SequenceBias", "NoBadWords")),
    *("SuppressTokensAtBeginLogitsProcessor", "ExponentialDecayLengthPenalty", "WatermarkLogitsProcessor"),
}
# The arguments by which a request could make a step slow or large, as constraints for `pydantic.Field`.
_BOUNDS: dict[str, dict[str, dict[str, int]]] = {
    _SYNTH_ID: {
        "ngram_len": {"ge": 1, "le": 64},
        "keys": {"min_length": 1, "max_length": 64},
        "sampling_table_size": {"ge": 1, "le": 2**20},
        "context_history_size": {"ge": 0, "le": 2**14},
    }
}


def is_from_transformers(target: Any) -> bool:
    """Whether it is a `LogitsProcessor` or a `LogitsProcessorList`, as a class or an instance."""
    return not _lineage(target).isdisjoint({"LogitsProcessor", "LogitsProcessorList"})


def known_obstacle(target: Any) -> str | None:
    """Why it cannot run on one sequence's ids and scores, if its class says so."""
    if _own_name(_class_of(target)) == "LogitsProcessor":
        return "it is only the base class"
    return next((cause for name, cause in _REFUSED.items() if name in _lineage(target)), None)


def runs_after_temperature(target: Any) -> bool:
    """Whether `generate` puts it after the temperature. Raises TypeError for a list that has both kinds."""
    if isinstance(target, list):
        if len(kinds := set(map(runs_after_temperature, target))) > 1:
            raise TypeError(
                "some of its members run before the temperature and some after: split it, or give after_truncation"
            )
        return any(kinds)
    return not _lineage(target).isdisjoint(_AFTER_TEMPERATURE)


def only_warps(target: Any) -> bool:
    """Whether it runs after the temperature, and has no say in which token greedy decoding takes."""
    if isinstance(target, list):
        return all(map(only_warps, target))
    return not _lineage(target).isdisjoint({*_TRUNCATING, "LogitNormalization"})


def bounds(target: Any) -> dict[str, dict[str, int]]:
    return next((found for name, found in _BOUNDS.items() if name in _lineage(target)), {})


def takes_any_shape(target: Any) -> bool:
    return _own_name(defines_call(target)) in _ANY_SHAPE


def has_own_call(target: Any) -> bool:
    """Whether its `__call__` is transformers' code, and not a subclass's or that of a list of any processors."""
    return _own_name(defines_call(target)) not in (None, "LogitsProcessorList")


def is_stateless(target: Any) -> bool:
    """False for a subclass, which may add state of its own."""
    if isinstance(target, list):
        return _own_name(type(target)) is not None and all(map(is_stateless, target))
    return inspect.isfunction(target) or _own_name(_class_of(target)) in _STATELESS


def has_state_from_ids_alone(target: Any) -> bool:
    """Whether its state is the same for any scores, even for a vocabulary of one token. False for a subclass."""
    return _own_name(_class_of(target)) == _SYNTH_ID


def _class_of(target: Any) -> type:
    return target if isinstance(target, type) else type(target)


def defines_call(target: Any) -> type | None:
    """The class that gives it, or its instances, their `__call__`."""
    return next((base for base in _class_of(target).__mro__ if "__call__" in vars(base)), None)


def _own_name(cls: type | None) -> str | None:
    return cls.__name__ if cls and cls.__module__.startswith("transformers.") else None


def _lineage(target: Any) -> set[str | None]:
    return set(map(_own_name, _class_of(target).__mro__))
