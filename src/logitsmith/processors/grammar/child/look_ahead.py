"""Finds the text that a grammar forces next.

llguidance's `compute_ff_bytes` has no bound, and takes seconds for `a{1000000}`. Its `compute_ff_tokens` gives nothing
for a grammar that allows every spelling, as all of ours do.
"""

import time

from llguidance import LLMatcher

from logitsmith.processors.grammar.child.messages import NOTHING_FORCED, Forced
from logitsmith.processors.grammar.child.walk import LONGEST


class LookAhead:
    """Follows a copy of a matcher a byte at a time. Masks are Python integers here, with bit t for token t."""

    def __init__(self, tokens: list[bytes], special: set[int]) -> None:
        self._spellings, self._special = tokens, special
        byte_tokens = {data: token for token, data in enumerate(tokens) if len(data) == 1 and token not in special}
        self._starts = sum(1 << token for token in {*byte_tokens.values(), *special})  # one for each way to go on

    def forced(self, matcher: LLMatcher, mask: bytes, deadline: float) -> Forced | None:
        """`mask` is the matcher's, and `deadline` is in the thread's CPU time. None if the copy ran into an error."""
        text, allowed = b"", int.from_bytes(mask, "little")
        masks: list[int] = []  # before each byte of the text
        while len(text) < LONGEST and (token := self._only_byte(allowed)) is not None and time.thread_time() < deadline:
            matcher = matcher if text else matcher.deep_copy()
            text += self._spellings[token]
            masks.append(allowed)
            matcher.try_consume_tokens([token])
            allowed = int.from_bytes(matcher.compute_bitmask(), "little")
            if matcher.is_error():
                return None
        if not text:
            return NOTHING_FORCED
        crossings = (start for start, each in enumerate(masks) if self._has_longer(each, len(text) - start))
        return text, next(crossings, len(text))

    def _only_byte(self, allowed: int) -> int | None:
        starts = allowed & self._starts
        token = starts.bit_length() - 1
        return token if starts and starts == 1 << token and token not in self._special else None

    def _has_longer(self, allowed: int, length: int) -> bool:
        """Whether a token of over `length` bytes is allowed. The others are prefixes of the forced text, and so few."""
        while allowed:
            token = allowed.bit_length() - 1
            if len(self._spellings[token]) > length:
                return True
            allowed ^= 1 << token
        return False
