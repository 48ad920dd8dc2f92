"""One sequence's place in a grammar."""

import itertools

from logitsmith.kernels import bitmask
from logitsmith.processors.grammar.budget import MASK_SECONDS, REPLAY_SECONDS, Budget
from logitsmith.processors.grammar.child.messages import NOTHING_FORCED, Forced, MaskJob, MaskReply, Way, WayJob
from logitsmith.processors.grammar.compiler import Grammar
from logitsmith.processors.grammar.runner import NextTokens, Runner

_new_ids = itertools.count()


class Parser:
    """Keeps the tokens. Its matcher is in a runner, and catches up with them when `compute_masks` asks for a mask.

    A token that does not fit is only kept, and `allowed` raises until it is taken back. So a rejected draft costs no
    replay of the history. Endings never reach the matcher, which could not roll them back.
    """

    def __init__(self, grammar: Grammar, budget: Budget) -> None:
        self.grammar, self.budget = grammar, budget
        self.id = next(_new_ids)
        self._runner: Runner | None = None
        self._text: list[int] = []  # the tokens before the first ending
        self._rest: list[int] = []  # that ending, and what follows it
        self._held = 0  # how many tokens of `_text` the matcher holds
        self._held_in = 0  # the start of the runner's process in which it does
        self._seconds = 0.0  # spent on this sequence so far
        self.was_slow = False  # whether its last mask took more than its share of the budget
        self._is_rebuilding = False  # whether the job under way repeats work that was lost with a process
        self._next: NextTokens | None = grammar.first_tokens  # after `_text`, if that is known
        self._error = ""  # the matcher's, after `_text`
        self._failure: str | None = None  # a limit that it has passed, for good
        self._forced: Forced | None = grammar.first_forced  # it came with `_next`, or is None
        self._is_early = False  # whether its mask is for `forced`, and no step has used it yet
        self.job_looks_ahead = False  # whether the job under way does, even if the budget has run out since
        self._way_job: WayJob | None = None  # asked, and not yet answered
        self._ways: dict[int, Way] = {}  # the answer, until it is taken

    def __del__(self) -> None:
        if self._runner:
            self._runner.ended.append(self.id)

    def push(self, token: int) -> None:
        self._way_job, self._ways = None, {}  # which an interrupt may have left
        if self._is_early:
            self._drop_early_failure()
        if self._rest or token in self.grammar.endings:
            self._rest.append(token)
        else:
            self._text.append(token)
            self._next = None

    def pop(self, count: int) -> None:
        self._way_job, self._ways = None, {}
        if self._is_early:
            self._drop_early_failure()
        from_text = count - len(self._rest)
        del self._rest[max(-from_text, 0) :]
        if from_text > 0:
            del self._text[-from_text:]
            self._held = min(self._held, len(self._text))
            self._next, self._error = None if self._text else self.grammar.first_tokens, ""
            self._forced = self.grammar.first_forced

    def _drop_early_failure(self) -> None:
        """No step needed that mask, so a limit that it passed does not count."""
        self._is_early, self._failure = False, None

    def want_forced(self) -> None:
        """Have the next `compute_masks` find the forced text along with the mask, unless that text is known."""
        if self._failure or self._rest or not self.budget.may_look_ahead:
            return
        if self._next is None or (self._forced is None and not self._error):
            self._next, self._is_early = None, True

    def want_ways(self, job: WayJob) -> None:
        """Have the next `compute_masks` find them. Call it only after `allowed`, and before the next token."""
        self._way_job = job

    def take_ways(self) -> dict[int, Way]:
        ways, self._ways = self._ways, {}
        return ways

    @property
    def has_ended(self) -> bool:
        return bool(self._rest)

    @property
    def looks_ahead(self) -> bool:
        return self._is_early and self.budget.may_look_ahead

    @property
    def forced(self) -> Forced:
        if self._next is None or self._failure or self._rest:
            return NOTHING_FORCED
        return self._forced or NOTHING_FORCED

    @property
    def needs_mask(self) -> bool:
        return (self._next is None or self._way_job is not None) and self._failure is None

    def allowed(self) -> bitmask.Mask:
        """The tokens that may come next. Call it only when no mask is needed."""
        grammar, self._is_early = self.grammar, False
        if self._failure or self._error:
            raise ValueError(f"the grammar cannot go on: {self._failure or self._error}")
        assert self._next is not None
        mask, may_end = self._next
        if mask is None:
            raise ValueError(f"the grammar does not allow token {self._text[self._held]}")
        if not self._rest:
            return mask
        if may_end and grammar.endings.issuperset(self._rest):  # the caller goes on past the end, as with ignore_eos
            return grammar.only_endings
        wrong = next(token for token in self._rest if not may_end or token not in grammar.endings)
        raise ValueError(f"the grammar does not allow token {wrong}")

    @property
    def is_at_possible_end(self) -> bool:
        """Whether an ending could come next, and none has yet. Call it only after `allowed`."""
        return self._next is not None and self._next.may_end and not self._rest

    @property
    def runner(self) -> Runner:
        self._runner = self._runner or self.grammar.runner()
        return self._runner

    def job(self) -> MaskJob:
        """What to ask of the runner, whose process must be running."""
        starts = self.runner.process.starts
        if self._held_in != starts:
            self._is_rebuilding |= self._held > 0
            self._held, self._held_in = 0, starts
        self.job_looks_ahead = self.looks_ahead
        look_ahead_seconds = MASK_SECONDS if self.job_looks_ahead else 0
        tokens = self._text[self._held :]
        ways = self._way_job and (self._way_job, self.budget.way_seconds)
        return self.id, self.grammar.id, self._held, tokens, self.time_limit, look_ahead_seconds, ways

    @property
    def time_limit(self) -> float:
        """A matcher that another's fault has cost its process gets the time to catch up again."""
        again = self._seconds if self._is_rebuilding else 0
        return MASK_SECONDS + REPLAY_SECONDS * (len(self._text) - self._held) + again

    def take(self, reply: MaskReply) -> None:
        held, number, mask, error, seconds, ahead, ways, _ = reply
        numbered = self.runner.numbered
        if mask is not None:
            numbered[number] = self.grammar.next_tokens(mask)
        if not self._is_rebuilding:
            self._seconds += seconds
            charge = self.budget.charge if ways is None else self.budget.charge_ways
            self.was_slow = charge(seconds, len(self._text) - self._held)
        if ways is None:
            self._next, self._forced = numbered[number], None
        else:
            self._ways, self._way_job = ways, None
        if ahead:
            self._forced = ahead[0]
            self.budget.charge_look_ahead(ahead[1])
        self._held, self._error, self._is_rebuilding = held, error, False

    def fail(self, cause: str) -> None:
        self._failure = self._failure or cause
