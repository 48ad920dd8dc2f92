"""`structured_outputs`: keeps the output inside a grammar."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import pydantic

from logitsmith.contracts import Edits, History, Vocabulary
from logitsmith.kernels import bitmask
from logitsmith.params import SamplingParams
from logitsmith.params.structured import StructuredOutputs
from logitsmith.processors.field_processor import GroupedProcessor
from logitsmith.processors.grammar.budget import budget_of
from logitsmith.processors.grammar.compiler import Grammar
from logitsmith.processors.grammar.masks import compute_masks
from logitsmith.processors.grammar.parser import Parser
from logitsmith.processors.grammar.preamble import Preamble, Progress
from logitsmith.processors.thinking.markers import MarkerConfig


class Compiled(NamedTuple):
    grammar: Grammar
    preamble: Preamble | None


class Structured(GroupedProcessor):
    """Masks every token that would leave the grammar, and every EOS and stop id until the grammar may end."""

    name = "structured_outputs"
    prepared: Compiled

    class Config(pydantic.BaseModel):
        language: StructuredOutputs
        stop_token_ids: tuple[int, ...]
        after_thinking: MarkerConfig | None

    @classmethod
    def config_from(cls, params: SamplingParams) -> dict[str, Any] | None:
        if params.structured_outputs is None:
            return None
        return {
            "language": params.structured_outputs,
            "stop_token_ids": params.stop_token_ids,
            "after_thinking": MarkerConfig.given_in(params) if params.structured_outputs_after_thinking else None,
        }

    @classmethod
    def prepare(cls, config: Config, vocabulary: Vocabulary) -> Compiled:
        grammar = Grammar(config.language, vocabulary, (*vocabulary.eos_token_ids, *config.stop_token_ids))
        preamble = Preamble(config.after_thinking, grammar, vocabulary) if config.after_thinking else None
        return Compiled(grammar, preamble)

    def __init__(self) -> None:
        grammar, self._preamble = self.prepared
        self.parser = Parser(grammar, budget_of(self.config, self.vocabulary.size))
        # The output is the thinking preamble, then the answer. This is the progress before each token of the preamble,
        # and after its last. None at the end means that the preamble is over.
        self._progress: list[Progress | None] = [self._preamble.begin(self.prompt_ids) if self._preamble else None]
        self._answered = 0  # tokens of the answer, which the parser holds

    def edit(self, history: History, edits: Edits) -> None:
        progress = self._progress[-1]
        if self._preamble is None or progress is None or self._answered:
            edits.allow_mask(self._allowed_in_answer())
        elif progress.place.inside or progress.opened:
            edits.allow_mask(self._preamble.allowed(progress))
        else:  # the model may think, or answer at once
            edits.allow_mask(self._preamble.allowed(progress) | self._allowed_in_answer())

    def _allowed_in_answer(self) -> bitmask.Mask:
        if self.parser.needs_mask:  # `before_edits` has not run, as when a step is explained
            compute_masks([self.parser], 1)
        return self.parser.allowed()

    def accept(self, token_id: int) -> None:
        progress = self._progress[-1]
        if self._preamble and progress and not self._answered:
            progress, answers = self._preamble.advance(progress, token_id)
            if not answers:
                self._progress.append(progress)
                return
        self.parser.push(token_id)
        self._answered += 1

    def rollback(self, count: int) -> None:
        answered = min(count, self._answered)
        self.parser.pop(answered)
        self._answered -= answered
        del self._progress[len(self._progress) - (count - answered) :]

    @classmethod
    def before_edits(cls, processors: Sequence[Self], batch_size: int) -> None:
        compute_masks([processor.parser for processor in processors], batch_size)
