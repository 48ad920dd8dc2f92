"""`structured_outputs`: keeps the output inside a grammar."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import pydantic

from logitsmith.contracts import Edits, History, Vocabulary
from logitsmith.contracts.vocabulary import has_prefix_space
from logitsmith.kernels import bitmask
from logitsmith.params import SamplingParams
from logitsmith.params.finishing import finishes_in_budget
from logitsmith.params.structured import StructuredOutputs
from logitsmith.processors.field_processor import GroupedProcessor
from logitsmith.processors.grammar.budget import budget_of
from logitsmith.processors.grammar.compiler import Grammar
from logitsmith.processors.grammar.masks import compute_masks
from logitsmith.processors.grammar.parser import Parser
from logitsmith.processors.grammar.preamble import Preamble, Progress
from logitsmith.processors.grammar.prefix_space import PrefixSpace
from logitsmith.processors.grammar.repeats import Repeats, repeat_tokens
from logitsmith.processors.grammar.spelling import spell
from logitsmith.processors.grammar.validation import WholeSchema
from logitsmith.processors.thinking.markers import MarkerConfig


class Compiled(NamedTuple):
    grammar: Grammar
    preamble: Preamble | None
    prefix_space: PrefixSpace | None
    whole_schema: WholeSchema | None  # of a lenient request, whose grammar may allow more


class Structured(GroupedProcessor):
    """Masks every token that would leave the grammar, and every EOS and stop id until the grammar may end."""

    name = "structured_outputs"
    prepared: Compiled

    class Config(pydantic.BaseModel):
        language: StructuredOutputs
        stop_token_ids: tuple[int, ...]
        after_thinking: MarkerConfig | None
        strip_prefix_space: bool
        is_search: bool

    @classmethod
    def config_from(cls, params: SamplingParams) -> dict[str, Any] | None:
        return cls._config_of(params) if params.structured_outputs and not finishes_in_budget(params) else None

    @staticmethod
    def _config_of(params: SamplingParams) -> dict[str, Any]:
        return {
            "language": params.structured_outputs,
            "stop_token_ids": params.stop_token_ids,
            "after_thinking": MarkerConfig.given_in(params) if params.structured_outputs_after_thinking else None,
            "strip_prefix_space": params.strip_prefix_space,
            "is_search": params.search is not None,
        }

    @classmethod
    def prepare(cls, config: Config, vocabulary: Vocabulary) -> Compiled:
        grammar = Grammar(config.language, vocabulary, (*vocabulary.eos_token_ids, *config.stop_token_ids))
        preamble = Preamble(config.after_thinking, grammar, vocabulary) if config.after_thinking else None
        if grammar.places:
            repeat_tokens(vocabulary)  # now, and not in a step
        schema = config.language.json_schema if config.language.lenient else None
        whole_schema = None if schema is None else WholeSchema(schema, vocabulary)
        if not (config.strip_prefix_space and has_prefix_space(vocabulary)):
            return Compiled(grammar, preamble, None, whole_schema)
        opener = preamble.opener if preamble else None
        prefix_space = PrefixSpace(vocabulary, grammar.first_mask, grammar.endings, opener)
        return Compiled(grammar, preamble, prefix_space, whole_schema)

    def __init__(self) -> None:
        grammar, self._preamble, prefix_space, self._whole_schema = self.prepared
        self.parser = Parser(grammar, budget_of(self.config, self.vocabulary.size, is_search=self.config.is_search))
        # The output is the thinking preamble, then the answer. This is the progress before each token of the preamble,
        # and after its last. None at the end means that the preamble is over.
        self._progress: list[Progress | None] = [self._preamble.begin(self.prompt_ids) if self._preamble else None]
        self._answered = 0  # tokens of the answer, which the parser holds
        self._prefix_space = None if (start := self._progress[0]) and start.place.inside else prefix_space
        self._repeats: Repeats | None = None  # it reads the answer when a mask is next needed
        self._length = 0  # of the output, which may start with a prefix space that counts as part of the preamble

    def edit(self, history: History, edits: Edits) -> None:
        if self._prefix_space and self._length:
            self._prefix_space.check(history.output_ids[0])
        mask = self._allowed(history)
        edits.allow_mask(self._prefix_space.first_mask(mask) if self._prefix_space and not self._length else mask)

    def _allowed(self, history: History) -> bitmask.Mask:
        progress = self._progress[-1]
        if self._preamble is None or progress is None or self._answered:
            return self._checked(self._allowed_in_answer(history), history)
        if progress.place.inside or progress.opened:
            return self._preamble.allowed(progress)
        return self._preamble.allowed(progress) | self._allowed_in_answer(history)  # to think, or to answer at once

    def _allowed_in_answer(self, history: History) -> bitmask.Mask:
        if self.parser.needs_mask:  # `before_edits` has not run, as when a step is explained
            compute_masks([self.parser], None)
        mask = self.parser.allowed()
        return mask & self._without_repeats(history) if self.parser.grammar.places else mask

    def _without_repeats(self, history: History) -> bitmask.Mask:
        self._repeats = repeats = self._repeats or Repeats(self.parser.grammar.places, self.vocabulary)
        repeats.read(history.output_ids[self._length - self._answered + repeats.length :])
        return repeats.allowed()

    def _checked(self, mask: bitmask.Mask, history: History) -> bitmask.Mask:
        """Let a value end only if it fits the whole schema. Some hosts never report the ending, so this comes first."""
        if self._whole_schema is None or not self.parser.is_at_possible_end:
            return mask
        if (violation := self._violation(history.output_ids[self._length - self._answered :])) is None:
            return mask
        going_on = mask & self.parser.grammar.no_endings  # a bare number may yet get more digits
        if not going_on.any():
            raise ValueError(violation)
        return going_on

    def _violation(self, answer: list[int]) -> str | None:
        cause = self._whole_schema and self._whole_schema.violation(self.vocabulary, answer, self.parser.budget)
        return f"the value does not fit its schema: {cause}" if cause else None

    def accept(self, token_id: int) -> None:
        progress, parsed = self._after(token_id)
        self._length += 1
        if parsed is None:
            self._progress.append(progress)
        else:
            self.parser.push(parsed)
            self._answered += 1

    def _after(self, token_id: int) -> tuple[Progress | None, int | None]:
        """The preamble's progress after one more token, and the parser's id for that token if it is the answer's."""
        first, progress = None if self._length else self._prefix_space, self._progress[-1]
        if first and first.is_blank(token_id):
            return progress, None
        if self._preamble and progress and not self._answered:
            progress, answers = self._preamble.advance(progress, first.for_preamble(token_id) if first else token_id)
            if not answers:
                return progress, None
        return None, first.for_parser(token_id) if first else token_id

    def rollback(self, count: int) -> None:
        self._length -= count
        answered = min(count, self._answered)
        self.parser.pop(answered)
        self._answered -= answered
        if self._repeats and self._repeats.length > self._answered:
            self._repeats = None
        del self._progress[len(self._progress) - (count - answered) :]

    @classmethod
    def before_edits(cls, processors: Sequence[Self], batch_size: int) -> None:
        compute_masks([processor.parser for processor in processors], batch_size)

    @classmethod
    def forced_tokens(cls, processors: Sequence[Self], batch_size: int) -> list[list[int]]:
        """What each grammar forces next. The text comes with the mask of the coming step, which then reuses that."""
        for processor in processors:
            if processor.is_answering:
                processor.parser.want_forced()
        # Those that need no mask go too, since a request's allowance depends on whether it fills the batch.
        parsers = [each.parser for each in processors if each.parser.looks_ahead or not each.parser.needs_mask]
        compute_masks(parsers, batch_size)
        return [
            spell(each.parser.forced, each.vocabulary, each.parser.grammar.endings) if each.is_answering else []
            for each in processors
        ]

    @property
    def is_answering(self) -> bool:
        """Whether the parser alone decides the next token: neither thinking nor a prefix space may come."""
        return bool(self._answered) or (self._progress[-1] is None and not (self._prefix_space and not self._length))
