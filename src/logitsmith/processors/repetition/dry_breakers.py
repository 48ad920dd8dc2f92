"""DRY's sequence breakers, found in the text however it is tokenised."""

import re
import weakref
from collections.abc import Sequence

from logitsmith.contracts import Vocabulary
from logitsmith.kernels import bitmask
from logitsmith.processors.work import paced

DEFAULT_BREAKERS = ("\n", ":", '"', "*")


class Breakers:
    """Some strings, and the tokens of a vocabulary in which one of them can end."""

    def __init__(self, strings: Sequence[str], vocabulary: Vocabulary) -> None:
        self._strings = [string.encode() for string in strings]
        self._spellings = vocabulary.token_bytes if strings else ()
        pattern = re.compile(b"|".join(map(re.escape, self._strings)))
        self._containing = {token for token, data in enumerate(paced(self._spellings)) if pattern.search(data)}
        inner = {byte for string in self._strings for byte in string[1:]}
        continuers = {token for token, data in enumerate(paced(self._spellings)) if data and data[0] in inner}

        self.containing = bitmask.from_ids(list(self._containing), vocabulary.size)  # tokens that hold a whole breaker
        self.possible_ends = self._containing | continuers
        self.span = max(map(len, self._strings), default=1)  # the most tokens that one breaker can cover

    def ends(self, tokens: Sequence[int]) -> bool:
        """Whether a breaker ends in the last of these tokens."""
        if tokens[-1] in self._containing:
            return True
        before = b"".join([self._spellings[token] for token in tokens[:-1]])
        text = before + self._spellings[tokens[-1]]
        return any(text.find(string, max(len(before) - len(string) + 1, 0)) >= 0 for string in self._strings)

    def last_break(self, tokens: Sequence[int]) -> int:
        """How many of the tokens there are up to the end of their last breaker; 0 if they hold none."""
        text = b"".join([self._spellings[token] for token in tokens]) if self._strings else b""
        ends = [start + len(string) for string in self._strings if (start := text.rfind(string)) >= 0]
        if not ends:
            return 0
        count, after = len(tokens), len(text) - max(ends)
        while (after := after - len(self._spellings[tokens[count - 1]])) >= 0:
            count -= 1
        return count


_in_use = weakref.WeakValueDictionary[tuple[tuple[str, ...], Vocabulary], Breakers]()


def shared_breakers(strings: tuple[str, ...], vocabulary: Vocabulary) -> Breakers:
    """Building `Breakers` reads the whole vocabulary, so all requests with the same strings share one."""
    return _in_use.get((strings, vocabulary)) or _in_use.setdefault(
        (strings, vocabulary), Breakers(strings, vocabulary)
    )
