"""`dry_multiplier`: the "don't repeat yourself" penalty, which grows with the length of a verbatim repeat."""

import functools
import importlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pydantic
from pydantic import Field

from logitsmith.contracts import Edits, History, Vocabulary
from logitsmith.params import SamplingParams, limits
from logitsmith.params.errors import refusal
from logitsmith.params.types import Phrase
from logitsmith.processors.field_processor import FieldProcessor
from logitsmith.processors.repetition.dry_breakers import DEFAULT_BREAKERS, Breakers, shared_breakers

_LOG_LARGEST = math.log(float(np.finfo(np.float32).max))


class Dry(FieldProcessor):
    """A token that would extend a repeat of length L >= allowed_length loses multiplier * base ** (L - allowed_length).

    The penalty stops growing at the largest float32. A repeat starts after the token in which the last sequence breaker
    ends, and a token that holds a whole breaker is never penalised.
    """

    name = "dry_multiplier"

    class Config(pydantic.BaseModel):
        multiplier: float = Field(gt=0, allow_inf_nan=False)
        base: float = Field(1.75, ge=1, allow_inf_nan=False)
        allowed_length: int = Field(2, ge=1, le=limits.MAX_COUNT)
        window: int = Field(limits.MAX_COUNT, ge=1, le=limits.MAX_COUNT)
        breakers: tuple[Phrase, ...] | None = None

    @classmethod
    def config_from(cls, params: SamplingParams) -> dict[str, Any] | None:
        window = limits.MAX_COUNT if params.dry_penalty_last_n == -1 else params.dry_penalty_last_n
        if params.dry_multiplier == 0 or window <= params.dry_allowed_length:
            return None
        importlib.import_module("logitsmith.kernels.repeats")  # may compile, which must not count against a deadline
        return {
            "breakers": params.dry_sequence_breakers,
            "multiplier": params.dry_multiplier,
            "base": params.dry_base,
            "allowed_length": params.dry_allowed_length,
            "window": window,
        }

    @classmethod
    def prepare(cls, config: Config, vocabulary: Vocabulary) -> Breakers:
        if config.breakers and vocabulary.tokenizer is None:
            raise refusal("dry_sequence_breakers", config.breakers, "needs a tokenizer, and the sampler was given none")
        default = () if vocabulary.tokenizer is None else DEFAULT_BREAKERS
        return shared_breakers(default if config.breakers is None else config.breakers, vocabulary)

    def __init__(self) -> None:
        from logitsmith.kernels.repeats import RepeatIndex

        config, breakers, prompt = self.config, self.prepared, self.prompt_ids
        self._bias = _bias_by_length(config.multiplier, config.base, config.allowed_length)
        longest = min(config.allowed_length + _steps_to_largest(config.multiplier, config.base), config.window)
        self._index = RepeatIndex(
            prompt, shortest=config.allowed_length, longest=longest, window=config.window, spared=breakers.containing
        )
        unreachable = max(len(prompt) - longest - breakers.span, 0)
        # The length of the sequence at each break. A repeat starts at or after the last.
        self._breaks = [unreachable + breakers.last_break(prompt[unreachable:])]

    def edit(self, history: History, edits: Edits) -> None:
        tokens, lengths = self._index.extensions(self._index.length - self._breaks[-1])
        if tokens:
            edits.bias(tokens, list(map(self._bias, lengths)))

    def accept(self, token_id: int) -> None:
        index, breakers = self._index, self.prepared
        index.append(token_id)
        if token_id in breakers.possible_ends and breakers.ends(index.last(breakers.span)):
            self._breaks.append(index.length)

    def rollback(self, count: int) -> None:
        self._index.truncate(self._index.length - count)
        while self._breaks[-1] > self._index.length:
            self._breaks.pop()


@functools.lru_cache(64)
def _bias_by_length(multiplier: float, base: float, allowed_length: int) -> Callable[[int], float]:
    @functools.lru_cache(256)
    def bias(length: int) -> float:
        return -math.exp(min(math.log(multiplier) + math.log(base) * (length - allowed_length), _LOG_LARGEST))

    return bias


def _steps_to_largest(multiplier: float, base: float) -> int:
    """How many tokens past the allowed length the penalty goes on growing. Longer repeats need not be measured."""
    return math.ceil(max(_LOG_LARGEST - math.log(multiplier), 0) / math.log(base)) if base > 1 else 0
