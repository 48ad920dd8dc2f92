"""`no_repeat_ngram_size`: no run of that many tokens occurs twice."""

import importlib
from typing import Any

import pydantic

from logitsmith.contracts import Edits, History, Vocabulary
from logitsmith.kernels import bitmask
from logitsmith.params import SamplingParams, limits
from logitsmith.params.errors import refusal
from logitsmith.processors.field_processor import FieldProcessor


class NoRepeatNgram(FieldProcessor):
    """Masks each token that would complete an n-gram which the prompt and output already hold, within the window."""

    name = "no_repeat_ngram_size"

    class Config(pydantic.BaseModel):
        size: int = pydantic.Field(ge=1, le=limits.MAX_COUNT)
        window: int = pydantic.Field(limits.MAX_COUNT, ge=1, le=limits.MAX_COUNT)
        exempt_ids: tuple[pydantic.NonNegativeInt, ...] = ()

    @classmethod
    def config_from(cls, params: SamplingParams) -> dict[str, Any] | None:
        window = limits.MAX_COUNT if params.no_repeat_ngram_window is None else params.no_repeat_ngram_window
        if not 0 < params.no_repeat_ngram_size <= window:
            return None
        importlib.import_module("logitsmith.kernels.repeats")  # may compile, which must not count against a deadline
        return {"size": params.no_repeat_ngram_size, "window": window, "exempt_ids": params.no_repeat_ngram_exempt_ids}

    @classmethod
    def prepare(cls, config: Config, vocabulary: Vocabulary) -> bitmask.Mask:
        if (largest := max(config.exempt_ids, default=0)) >= vocabulary.size:
            raise refusal("no_repeat_ngram_exempt_ids", largest, f"must be token ids from 0 to {vocabulary.size - 1}")
        return bitmask.from_ids(list(config.exempt_ids), vocabulary.size)

    def __init__(self) -> None:
        from logitsmith.kernels.repeats import RepeatIndex

        stem = self._stem = self.config.size - 1
        self._index = RepeatIndex(
            self.prompt_ids, shortest=stem, longest=stem, window=self.config.window, spared=self.prepared
        )

    def edit(self, history: History, edits: Edits) -> None:
        tokens, _ = self._index.extensions(self._stem)
        if tokens:
            edits.ban(tokens)

    def accept(self, token_id: int) -> None:
        self._index.append(token_id)

    def rollback(self, count: int) -> None:
        self._index.truncate(self._index.length - count)
