"""The grammars and matchers of one child process. Each public method is a command that the host can send."""

import importlib
import sys
import time
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import llguidance
from llguidance import LLMatcher

from logitsmith.processors.grammar.child import resources
from logitsmith.processors.grammar.child.look_ahead import LookAhead
from logitsmith.processors.grammar.child.messages import (
    NOTHING_FORCED,
    Compilation,
    Forced,
    Hints,
    MaskJob,
    MaskReply,
    Place,
)
from logitsmith.processors.grammar.child.walk import Walk
from logitsmith.processors.grammar.child.ways.finder import WayFinder, hints_for
from logitsmith.processors.grammar.child.ways.speller import Speller
from logitsmith.processors.grammar.source import json_source, lark_source, reason

# The copies of a matcher share one lexer, and a lexer that runs out of fuel or states breaks them all for good. So the
# limits on a step are lifted, and the process's own take their place. The limit on a row fails only one matcher; an
# object needs 4 items for each optional property, and past this many its tokens would overdraw their time anyway.
_LIMITS = llguidance.LLParserLimits(
    step_lexer_fuel=2**50, max_lexer_states=2**30, step_max_items=2**30, max_items_in_row=2500, verbose_errors=False
)
_TOKEN_BYTES = 512  # allowed for each token that a matcher holds, so that long outputs pass no limit; JSON needs 200
_MOST_FRAMES = 50_000  # the rewrites of a schema recurse for each `$ref` that leads on to another
_HOLD_SECONDS = 0.002  # of CPU time, after which the replies so far are sent
_LOOK_AHEAD_SECONDS = 0.05  # of CPU time in one command, after which no more forced text is looked for
MOST_NUMBERS, _NUMBERED_BYTES = 512, 2 * 2**20  # bounds on the masks that the host keeps for one process


class _Tokens(SimpleNamespace):
    def __call__(self, text: bytes) -> list[int]:
        return []  # llguidance tokenises only to force one spelling, which every grammar here turns off


class Matchers:
    _tokenizer: llguidance.LLTokenizer
    _walk: Walk
    _look_ahead: LookAhead
    _speller: Speller
    _special_ids: set[int]
    _eos_token: int

    def __init__(self) -> None:
        self._starts: dict[int, LLMatcher] = {}  # by grammar
        self._finders: dict[int, WayFinder] = {}  # by grammar, for those that must finish in a budget
        self._sequences: dict[int, tuple[LLMatcher, list[int]]] = {}  # a matcher, and the tokens that it holds
        # By grammar and mask. Most masks come again and again, as inside a string or before a key.
        self._numbers: dict[tuple[int, bytes], int] = {}
        self._first_peak = self._first_address_space = 0
        self._token_bytes = 0  # allowed for the most tokens that the matchers have held at once

    def start_measuring(self) -> None:
        self._first_peak, self._first_address_space = resources.peak_bytes(), resources.address_space()
        self._limit_memory()

    def _limit_memory(self) -> None:
        if self._first_address_space:
            resources.limit_address_space(self._first_address_space + resources.MEMORY_BYTES + self._token_bytes)

    def _growth(self) -> int:
        return resources.peak_bytes() - self._first_peak - self._token_bytes

    def _make_room(self, new_tokens: int) -> None:
        needed = _TOKEN_BYTES * (new_tokens + sum(len(held) for _, held in self._sequences.values()))
        if needed > self._token_bytes:
            self._token_bytes = needed
            self._limit_memory()

    def read_vocabulary(self, tokens: list[bytes], special_token_ids: list[int], eos_token_id: int) -> None:
        source = _Tokens(
            tokens=tokens, special_token_ids=special_token_ids, eos_token_id=eos_token_id, bos_token_id=None
        )
        try:
            self._tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(source))
        except BaseException as error:  # a Rust panic, as for a token of over a kilobyte
            raise ValueError(f"llguidance cannot read this vocabulary: {error}") from None
        sys.setrecursionlimit(_MOST_FRAMES)
        self._special_ids = set(special_token_ids) - {eos_token_id}
        self._walk = Walk(tokens, set(special_token_ids), eos_token_id)
        self._look_ahead = LookAhead(tokens, set(special_token_ids))
        self._speller, self._eos_token = Speller(tokens[:eos_token_id], self._special_ids), eos_token_id
        self.start_measuring()

    def load_validator(self) -> None:
        """Only the processes that check values import jsonschema, which takes longer than most grammars do."""
        importlib.import_module("logitsmith.processors.grammar.child.validator")
        self.start_measuring()

    def validate(self, schema_text: str, text: str) -> tuple[str | None, float]:
        """Why the text does not fit the schema, if it does not, and the CPU seconds spent."""
        from logitsmith.processors.grammar.child.validator import violation

        began = time.thread_time()
        return violation(schema_text, text), time.thread_time() - began

    def lower_priority(self) -> None:
        resources.lower_priority()

    def compile(self, grammar: int, language: dict[str, Any]) -> Compilation:
        """Translate and compile a grammar that has not been tried before. It replaces the last such grammar."""
        self._starts.clear()
        source = SimpleNamespace(**language)
        if source.json_schema is not None and not source.finish_in_budget:  # a way to finish might repeat an item
            return self._compilation(grammar, *json_source(source.json_schema, source.lenient))
        try:
            return self._compilation(grammar, lark_source(source, self._special_ids))
        except ValueError as error:
            if source.grammar is None or "panic: called `Option::unwrap()`" not in str(error):
                raise
        return self._compilation(grammar, lark_source(source, self._special_ids, opaque_classes=True))

    def _compilation(self, grammar: int, lark: str, places: list[Place] | None = None) -> Compilation:
        began = time.thread_time()
        first_mask = self._compile(grammar, lark)
        return Compilation(lark, places or [], first_mask, time.thread_time() - began)

    def walk(self, grammar: int, mask_seconds: float) -> int:
        """Raise if the grammar is sure to fail in its first tokens. Returns the bytes that the process has grown by."""
        self._walk.check(self._starts[grammar], mask_seconds)
        return self._growth()

    def first_forced(self, grammar: int, first_mask: bytes) -> Forced:
        """It passes no limit after `walk`, which has computed the same masks."""
        deadline = time.thread_time() + _LOOK_AHEAD_SECONDS
        return self._look_ahead.forced(self._starts[grammar], first_mask, deadline) or NOTHING_FORCED

    def first_way(self, grammar: int, lark: str, endings: frozenset[int]) -> tuple[Hints, list[int]]:
        """The grammar's hints, and the fewest tokens found that make a whole text of it."""
        hints = hints_for(lark, endings, self._speller, self._eos_token, self._start_of_pattern)
        way = WayFinder(hints, self._speller, self._eos_token).first_way(self._starts[grammar])
        if way is None:
            raise ValueError("cannot be used with finish_in_budget, since no short way to finish an output was found")
        return hints, way

    def load(self, grammar: int, lark: str, hints: Hints | None) -> int:
        """Compile a grammar unless this process has it. Returns the bytes that the process has grown by."""
        if grammar not in self._starts:
            self._compile(grammar, lark)
        if hints:
            self._finders[grammar] = WayFinder(hints, self._speller, self._eos_token)
        return self._growth()

    def _start_of_pattern(self, pattern: str) -> LLMatcher:
        language = SimpleNamespace(regex=pattern)
        return self._start_of(lark_source(language, self._special_ids))

    def _start_of(self, lark: str) -> LLMatcher:
        return LLMatcher(self._tokenizer, lark, log_level=0, limits=_LIMITS)

    def _compile(self, grammar: int, lark: str) -> bytes:
        """Returns the first mask."""
        start = self._start_of(lark)
        first_mask = start.compute_bitmask()  # some faults show only now
        if faults := [start.get_error()] if start.is_error() else start.get_grammar_warnings():
            raise ValueError(f"cannot be enforced: {reason(faults[0])}")
        self._starts[grammar] = start
        return first_mask

    def masks(self, mark: memoryview | None, ended: list[int], jobs: list[MaskJob]) -> Iterator[list[MaskReply]]:
        """One reply for each job. They go in batches, since waking the host costs about as much as a mask.

        If the process ends, `mark` tells the host which sequence it was working on. With none, each reply goes alone.
        """
        for sequence in ended:
            self._sequences.pop(sequence, None)
        self._make_room(sum(len(job[3]) for job in jobs))
        replies: list[MaskReply] = []
        unsent_seconds, look_ahead_left = 0.0, _LOOK_AHEAD_SECONDS
        for sequence, grammar, kept, tokens, seconds, look_ahead_seconds, way_job in jobs:
            if mark is not None:
                mark[0] = sequence
            resources.limit_time(seconds)
            began = time.thread_time()
            matcher, held = self._rewound(sequence, grammar, kept)
            held += tokens[: matcher.try_consume_tokens(tokens)] if tokens else ()
            mask = matcher.compute_bitmask() if len(held) == kept + len(tokens) and not way_job else b""
            ways = self._finders[grammar].ways(matcher, *way_job) if way_job else None
            number, new_mask = self._numbered(grammar, mask)
            error, is_last = matcher.get_error(), sequence == jobs[-1][0]
            spent, ahead = time.thread_time() - began, None
            if look_ahead_seconds and not error:
                resources.limit_time(look_ahead_seconds)
                ahead = self._forced(grammar, matcher, mask, look_ahead_left)
                look_ahead_left -= ahead[1]
            growth = self._growth() if is_last else 0
            replies.append((len(held), number, new_mask, error and reason(error), spent, ahead, ways, growth))
            unsent_seconds += spent
            if mark is None or is_last or error or unsent_seconds > _HOLD_SECONDS:
                yield replies
                replies, unsent_seconds = [], 0.0
            if error and self._has_broken(grammar):
                raise SystemExit

    def _forced(self, grammar: int, matcher: LLMatcher, mask: bytes, seconds: float) -> tuple[Forced, float]:
        """The forced text, as far as it is found in about `seconds`, and the CPU time that it took."""
        began = time.thread_time()
        forced = self._look_ahead.forced(matcher, mask, began + seconds)
        if forced is None and self._has_broken(grammar):
            raise SystemExit
        return forced or NOTHING_FORCED, time.thread_time() - began

    def _numbered(self, grammar: int, mask: bytes) -> tuple[int, bytes | None]:
        """The mask's number, and the mask itself if the host has not had it under that number."""
        if (number := self._numbers.get((grammar, mask))) is not None:
            return number, None
        if len(self._numbers) * len(mask) > _NUMBERED_BYTES or len(self._numbers) >= MOST_NUMBERS:
            self._numbers.clear()
        number = self._numbers[grammar, mask] = len(self._numbers)
        return number, mask

    def _rewound(self, sequence: int, grammar: int, kept: int) -> tuple[LLMatcher, list[int]]:
        """The sequence's matcher, holding its first `kept` tokens."""
        matcher, held = self._sequences.get(sequence) or (None, [])
        excess = len(held) - kept
        del held[kept:]
        # Lark's stop= and max_tokens= cannot roll back.
        if matcher is None or matcher.is_error() or (excess and not matcher.rollback(excess)):
            matcher = self._starts[grammar].deep_copy()
            matcher.try_consume_tokens(held)
            self._sequences[sequence] = matcher, held
        return matcher, held

    def _has_broken(self, grammar: int) -> bool:
        """Whether a matcher's error has spread through the shared lexer, as a Rust panic does."""
        probe = self._starts[grammar].deep_copy()
        probe.compute_bitmask()
        return probe.is_error()
