"""A child process that holds sequences' matchers, and computes their masks."""

import weakref
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from logitsmith.kernels import bitmask
from logitsmith.params import limits
from logitsmith.processors.grammar.child.messages import Hints, MaskJob, MaskReply
from logitsmith.processors.grammar.process import Process

FULL_BYTES = 32 * 2**20
MAX_SURPLUS_BYTES = 512 * 2**20  # of all the full runners


class NextTokens(NamedTuple):
    """What a grammar allows at one point. Sequences share it."""

    mask: bitmask.Mask | None  # None if the last token did not fit
    may_end: bool


class Runner:
    """All that it holds can be made again from grammars and tokens, so its process may end at any time.

    A lexer grows with use and never shrinks. So a runner that is full gets no new sequence, and ends with its last one.
    """

    def __init__(self, process: Process, on_full: Callable[[], object] | None = None) -> None:
        self.process, self._on_full = process, on_full
        self.is_full = False
        self.surplus = 0  # bytes that a new process would not need for the same sequences
        self._needed: int | None = 0  # the growth that rebuilding them took; None until that is known
        self.ended: deque[int] = deque()  # sequences to forget; the garbage collector adds them, on any thread
        self.numbered: dict[int, NextTokens] = {}  # the masks that its process has sent, by the number that it gave
        self._loaded: set[int] = set()
        self._loaded_in = 0  # the start of the process that `_loaded` describes

    def load(self, grammars: dict[int, tuple[str, Hints | None]]) -> None:
        """Start the process if need be, and compile in it those of the grammars that it lacks."""
        self.process.start()
        if self._loaded_in != self.process.starts:
            self._loaded, self._loaded_in = set(), self.process.starts
        for grammar in grammars.keys() - self._loaded:
            growth = self.process.call(("load", limits.PREPARE_SECONDS, grammar, *grammars[grammar]))
            self._loaded.add(grammar)
            self._note(growth)

    def send(self, jobs: list[MaskJob]) -> None:
        ended = [self.ended.popleft() for _ in range(len(self.ended))]
        self.process.send(("masks", 0, ended, jobs))

    def receive(self) -> list[MaskReply]:
        """The next of the replies, in the order of their jobs."""
        replies: list[MaskReply] = self.process.receive()
        if growth := replies[-1][-1]:
            self._needed = growth if self._needed is None else self._needed
            self._note(growth)
        return replies

    def shrink(self) -> None:
        """End the process. The next step starts a new one, whose lexers hold only the states that are in use."""
        with self.process.lock:
            self.process.stop()
            self.surplus, self._needed = 0, None

    def _note(self, growth: int) -> None:
        self.surplus = 0 if self._needed is None else growth - self._needed
        if growth > FULL_BYTES and not self.is_full:
            self.is_full = True
            _full[id(self)] = self
            if self._on_full:
                self._on_full()


_full = weakref.WeakValueDictionary[int, Runner]()  # unlike a WeakSet, it can be listed while another thread adds to it


def shrink_largest() -> None:
    """Each sequence can keep a full runner alive, so a limit on one process would not bound them all."""
    runners = [runner for reference in _full.valuerefs() if (runner := reference())]
    while sum(runner.surplus for runner in runners) > MAX_SURPLUS_BYTES:
        max(runners, key=lambda runner: runner.surplus).shrink()
