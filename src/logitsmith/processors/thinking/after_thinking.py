"""`after_thinking`: other temperature and truncation parameters for the answer than for the thinking."""

from typing import Any

import pydantic

from logitsmith.contracts import Edits, History, Vocabulary
from logitsmith.params import SamplingParams
from logitsmith.processors.field_processor import FieldProcessor
from logitsmith.processors.thinking.markers import MarkerConfig, Markers


class AfterThinking(FieldProcessor):
    """Acts wherever the output is outside a thinking block and one has ended, if only in the prompt's last turn."""

    name = "after_thinking"
    prepared: Markers

    class Config(pydantic.BaseModel):
        markers: MarkerConfig

    @classmethod
    def config_from(cls, params: SamplingParams) -> dict[str, Any] | None:
        if params.after_thinking is None or not params.after_thinking.given():
            return None
        return {"markers": MarkerConfig.given_in(params)}

    @classmethod
    def prepare(cls, config: Config, vocabulary: Vocabulary) -> Markers:
        return Markers(config.markers, vocabulary)

    def __init__(self) -> None:
        place, _ = self.prepared.after_prompt(self.prompt_ids)
        # Before each output token, and after the last: the place, and whether any block has ended.
        self._states = [(place, self.prepared.ends_in_prompt(self.prompt_ids))]

    def edit(self, history: History, edits: Edits) -> None:
        place, has_ended = self._states[-1]
        if has_ended and not place.inside and history.params.after_thinking:
            edits.set(**history.params.after_thinking.given())

    def accept(self, token_id: int) -> None:
        place, has_ended = self._states[-1]
        place, ends_now = self.prepared.advance(place, token_id)
        self._states.append((place, has_ended or ends_now))

    def rollback(self, count: int) -> None:
        del self._states[len(self._states) - count :]
