"""A child process that holds sequences' matchers, and computes their masks."""

from collections import deque
from collections.abc import Callable

from logitsmith.params import limits
from logitsmith.processors.grammar.child.messages import MaskJob, MaskReply
from logitsmith.processors.grammar.process import Process

FULL_BYTES = 32 * 2**20


class Runner:
    """All that it holds can be made again from grammars and tokens, so its process may end at any time.

    A lexer grows with use and never shrinks. So a runner that is full gets no new sequence, and ends with its last one.
    """

    def __init__(self, process: Process, on_full: Callable[[], object] | None = None) -> None:
        self.process, self._on_full = process, on_full
        self.is_full = False
        self.ended: deque[int] = deque()  # sequences to forget; the garbage collector adds them, on any thread
        self._loaded: set[int] = set()
        self._loaded_in = 0  # the start of the process that `_loaded` describes

    def load(self, grammars: dict[int, str]) -> None:
        """Start the process if need be, and compile in it those of the grammars that it lacks."""
        self.process.start()
        if self._loaded_in != self.process.starts:
            self._loaded, self._loaded_in = set(), self.process.starts
        for grammar in grammars.keys() - self._loaded:
            growth = self.process.call(("load", limits.PREPARE_SECONDS, grammar, grammars[grammar]))
            self._loaded.add(grammar)
            self._note(growth)

    def send(self, jobs: list[MaskJob]) -> None:
        ended = [self.ended.popleft() for _ in range(len(self.ended))]
        self.process.send(("masks", 0, ended, jobs))

    def receive(self) -> MaskReply:
        reply: MaskReply = self.process.receive()
        self._note(reply[-1])
        return reply

    def _note(self, growth: int) -> None:
        if growth > FULL_BYTES and not self.is_full:
            self.is_full = True
            if self._on_full:
                self._on_full()
