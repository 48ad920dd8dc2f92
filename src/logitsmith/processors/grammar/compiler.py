"""Compiles a grammar in a process that serves nobody else, and decides where its sequences will run."""

import contextlib
import itertools
import sys
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from logitsmith.contracts import Vocabulary
from logitsmith.kernels import bitmask
from logitsmith.params import limits
from logitsmith.params.structured import StructuredOutputs
from logitsmith.processors.grammar import process as processes
from logitsmith.processors.grammar.budget import MASK_SECONDS
from logitsmith.processors.grammar.child.messages import Compilation, Forced, Hints
from logitsmith.processors.grammar.child.resources import MEMORY_BYTES
from logitsmith.processors.grammar.pool import pool_of
from logitsmith.processors.grammar.process import Ended, Process
from logitsmith.processors.grammar.runner import NextTokens, Runner
from logitsmith.processors.work import TooSlow, current_work

SMALL_SECONDS = 0.02  # a step may have to wait while a small grammar is compiled again
SMALL_BYTES = 16 * 2**20
SEQUENCES_PER_TURN = 16  # a small grammar then moves on to the next runner, so that many rows are masked in parallel
_WALK_SECONDS = 2.0
_PLACE_BYTES = 200  # for a place, and for each of its members
_PROCESS_BYTES = 8 * 2**20  # the pages that a process copies from its origin, and the system's tables for it

_new_ids = itertools.count()


class Grammar:
    """Shared by all sequences that ask for one language. `endings` are the EOS and stop ids.

    A small grammar is compiled once more, in runners that it shares with others. A large one keeps the process that
    compiled it, and its runner is a copy of that. So either can get a new runner in milliseconds.
    """

    def __init__(self, language: StructuredOutputs, vocabulary: Vocabulary, endings: Iterable[int]) -> None:
        self.id, self.size = next(_new_ids), vocabulary.size
        self.endings = frozenset(token for token in endings if token < self.size)
        self.only_endings = bitmask.from_ids(list(self.endings), self.size)
        self.no_endings = ~self.only_endings & bitmask.pack(np.ones(self.size, np.bool_))
        self._pool = pool_of(vocabulary)
        self._own_process: Process | None = None
        self._runner: weakref.ref[Runner] | None = None  # its sequences keep it alive
        self._placed = 0  # how many sequences that runner has been given

        # A slow grammar gets a new process, since that leaves the cores to the step and cannot regain its priority.
        is_slow = current_work().has_proved_slow
        process = self._pool.new_process() if is_slow else self._pool.take_spare()
        if is_slow:
            _call(process, "lower_priority", limits.PREPARE_SECONDS)
        (lark, self.places, self.first_mask, seconds), growth = self._try(language, process)
        self.first_tokens = self.next_tokens(self.first_mask)
        self.first_forced: Forced = _call(process, "first_forced", _WALK_SECONDS, self.id, self.first_mask)
        hints: Hints | None = None
        self.first_way: list[int] = []  # a whole text in few tokens, if the language is to finish in a budget
        if language.finish_in_budget:
            hints, self.first_way = _call(process, "first_way", limits.PREPARE_SECONDS, self.id, lark, self.endings)
        self.source = lark, hints  # all that a runner needs
        self.nbytes = sys.getsizeof(lark) + 4 * len(self.first_mask) + 2 * sys.getsizeof(self.endings)
        self.nbytes += sum(_PLACE_BYTES * (1 + len(place.items) + len(place.properties)) for place in self.places)
        if seconds <= SMALL_SECONDS and growth <= SMALL_BYTES:
            if not is_slow:
                self._pool.put_back(process)
            self._load_now()
        else:
            self.nbytes += growth + _PROCESS_BYTES
            self._pool.count_large(self, self.nbytes)
            self._own_process = process
        self._only_runner = Runner(process) if self._own_process and not processes.CAN_FORK else None

    def next_tokens(self, mask: bytes) -> NextTokens:
        """llguidance's mask, with our endings in place of its own."""
        if not mask:
            return NextTokens(None, may_end=False)
        raw = np.frombuffer(mask, np.int32)
        may_end, text = bitmask.allows(raw, self.size), raw[: len(self.no_endings)] & self.no_endings
        return NextTokens(bitmask.frozen(text | self.only_endings if may_end else text), may_end)

    def runner(self) -> Runner:
        """Where a new sequence goes."""
        runner = self._runner() if self._runner else None
        if runner is None or runner.is_full or (self._placed >= SEQUENCES_PER_TURN and not self._own_process):
            if self._own_process:
                runner = self._only_runner or Runner(Process(self._own_process))
            else:
                runner = self._pool.shared_runner()
            self._runner, self._placed = weakref.ref(runner), 0
        self._placed += 1
        return runner

    def _load_now(self) -> None:
        """Spare the first step the wait."""
        runner = self.runner()
        with runner.process.lock, contextlib.suppress(Ended):  # that step would then start the process again
            runner.load({self.id: self.source})

    def _try(self, language: StructuredOutputs, process: Process) -> tuple[Compilation, int]:
        """What compiling gave, and the bytes that the process has grown by."""
        compilation = _call(process, "compile", limits.PREPARE_SECONDS, self.id, vars(language))
        return compilation, _call(process, "walk", _WALK_SECONDS, self.id, MASK_SECONDS)


def _call(process: Process, command: str, seconds: float, *arguments: Any) -> Any:
    work = current_work()
    limit = min(seconds, work.trial_seconds or seconds)
    try:
        process.start()
        with work.waiting(process.kill):
            return process.call((command, limit, *arguments))
    except Ended as ended:
        if work.trial_seconds:
            raise TooSlow from None
        if ended.was_timed_out(limit):
            raise ValueError(f"is too complex: preparing it takes over {limit:g} s") from None
        raise ValueError(f"is too complex: preparing it takes over {MEMORY_BYTES >> 20} MiB of memory") from None
