"""`finish_in_budget`: a structured output that is complete within `max_tokens`.

To find a way to finish after every token of the vocabulary would take many steps' time. So the sampler makes a trial
draw, and only that token is looked at. If no way fits after it, another is drawn from among some that do have one.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from logitsmith.contracts import DrawnToken, Edits, History
from logitsmith.params import InvalidRequest, SamplingParams
from logitsmith.params.errors import refusal
from logitsmith.params.finishing import STOP_REASON, check_finishing, finishes_in_budget
from logitsmith.processors.grammar.child.messages import Way
from logitsmith.processors.grammar.known_way import KnownWay
from logitsmith.processors.grammar.masks import compute_masks
from logitsmith.processors.grammar.preamble import Progress
from logitsmith.processors.grammar.processor import Structured


class Finishing(Structured):
    """What a trial finds holds only until the next trial or token, so the sequence's state is still its records."""

    observes_raw = False

    @classmethod
    def config_from(cls, params: SamplingParams) -> dict[str, Any] | None:
        if not finishes_in_budget(params):
            return None
        check_finishing(params)  # again, since an engine may have filled fields in without the checks
        return cls._config_of(params)

    def __init__(self) -> None:
        super().__init__()
        self._known = KnownWay(self.parser.grammar.first_way)
        self._left = 0  # tokens, with the next one
        self._ways: dict[int, Way] = {}  # after each token that has passed this step's trial
        self._asked: dict[int, int] = {}  # the tokens that the parser has been asked about, by its own ids for them
        self._is_replacing = False  # whether the trial's token has failed

    def edit(self, history: History, edits: Edits) -> None:
        super().edit(history, edits)
        if (max_tokens := history.params.max_tokens) is None:
            raise InvalidRequest("max_tokens: is required with structured_outputs.finish_in_budget", "max_tokens")
        if not self._length and max_tokens < (least := self._least_tokens()):
            raise refusal("max_tokens", max_tokens, f"must be at least {least} to finish this structured output")
        self._known.read(history)
        self._left = max_tokens - self._length
        if self._is_replacing:
            if not self._ways:
                raise ValueError(f"no way was found to finish the value in the {self._left} tokens that are left")
            edits.allow(list(self._ways))

    def observe_token(self, history: History, token: DrawnToken) -> None:
        if not self._is_guarding:
            return
        if self.has_failed(token.token_id):  # it has had no trial, since another processor is not repeatable
            self.try_drawn(token.token_id)
            complete_trials([self], None)
        if self.has_failed(token.token_id):
            raise ValueError("no way to finish the value fits after the token, which differs from its trial draw")
        way, is_over = self._ways[token.token_id]
        has_replaced = self._known.has_replaced or self._is_replacing
        self._known.write(token, way, has_replaced)
        if token.token_id in self.parser.grammar.endings:
            if has_replaced:
                token.stop(STOP_REASON)
        elif self._left == 1 or (has_replaced and is_over):
            self._check_whole_schema(history, token.token_id)
            token.stop(STOP_REASON)

    def accept(self, token_id: int) -> None:
        super().accept(token_id)
        self.begin_trial()

    def rollback(self, count: int) -> None:
        super().rollback(count)
        self._known.forget()
        self.begin_trial()

    def begin_trial(self) -> None:
        self._ways, self._is_replacing = {}, False

    def try_drawn(self, token_id: int) -> None:
        """Call it after `edit`, and then `complete_trials`."""
        self._ask([token_id], is_drawn=True)

    def has_failed(self, token_id: int) -> bool:
        return self._is_guarding and token_id not in self._ways

    def try_others(self, token_ids: list[int]) -> None:
        """After `complete_trials`, `edit` allows those of them that have a way, and the known way's first token."""
        self._is_replacing = True
        self._ask([*token_ids, *self._sure_tokens()], is_drawn=False)

    def take_ways(self) -> None:
        for parsed, way in self.parser.take_ways().items():
            # The parser adds a token of its own, which as the output's first could lose its space.
            if self._after(token := self._asked.get(parsed, parsed))[1] == parsed:
                self._ways[token] = way

    def replace_with(self, token_id: int) -> None:
        """From now on `edit` allows only this one of the others."""
        self._ways = {token_id: self._ways[token_id]}

    @property
    def _is_guarding(self) -> bool:
        """A caller may go on past an ending or the limit, as for the rows of drafts."""
        return self._left > 0 and not self.parser.has_ended

    def _ask(self, tokens: Iterable[int], *, is_drawn: bool) -> None:
        """Settle the tokens that the parser has no part in, and leave the others for it."""
        self._asked = {}
        for token in tokens if self._is_guarding else ():
            progress, parsed = self._after(token)
            if parsed is None:
                if len(self._closing(progress)) + len(self._known.tokens) < self._left:
                    self._ways[token] = self._known.tokens, False
            elif parsed in self.parser.grammar.endings:
                self._ways[token] = [], True
            else:
                self._asked[parsed] = token
        if self._asked or (self._is_replacing and not self._closing(self._progress[-1])):
            self.parser.want_ways((self._known.tokens, self._left, list(self._asked), is_drawn))

    def _sure_tokens(self) -> list[int]:
        """Those outside the grammar's text that may start the known way, or end the output."""
        if closing := self._closing(self._progress[-1]):
            return closing[:1]
        endings = self.parser.grammar.endings if self.parser.is_at_possible_end else ()
        return [*endings, *self._needed_space()]

    def _closing(self, progress: Progress | None) -> list[int]:
        return self._preamble.closing(progress) if self._preamble and progress and not self._answered else []

    def _needed_space(self) -> list[int]:
        """A space to strip, if the text itself starts with one."""
        first = self.parser.grammar.first_way[:1]
        return self._prefix_space.before(first[0]) if self._prefix_space and first and not self._length else []

    def _least_tokens(self) -> int:
        return len(self._closing(self._progress[-1]) + self._needed_space() + self.parser.grammar.first_way)

    def _check_whole_schema(self, history: History, token_id: int) -> None:
        """No `edit` follows the token that stops a sequence."""
        if violation := self._violation([*history.output_ids[self._length - self._answered :], token_id]):
            raise ValueError(violation)


def complete_trials(processors: Sequence[Finishing], batch_size: int | None) -> None:
    """The runners answer for all rows at once, as they do for masks."""
    compute_masks([processor.parser for processor in processors], batch_size, for_ways=True)
    for processor in processors:
        processor.take_ways()
