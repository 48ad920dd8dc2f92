"""Follows a new grammar a short way, to refuse one that would be admitted only to fail."""

import time
from functools import cached_property

from llguidance import LLMatcher

from logitsmith.processors.grammar.source import reason

_CHOICES = 3  # how many forks in the text a path goes through
LONGEST = 64  # bytes in a path
_MOST_MASKS = 300
_FIRST_TRIED = b'{["'  # what opens a JSON value that has parts


class Walk:
    """A depth-first search, a byte at a time, for one path that goes on."""

    def __init__(self, tokens: list[bytes], special: set[int], eos_token: int) -> None:
        byte_tokens = {data[0]: token for token, data in enumerate(tokens) if len(data) == 1 and token not in special}
        order = sorted(byte_tokens, key=lambda byte: (byte not in _FIRST_TRIED, not 32 < byte < 127, -byte))
        self._tokens = [byte_tokens[byte] for byte in order]
        self._spellings, self._special, self._bytes, self._eos_token = tokens, special, bytes(order), eos_token

    @cached_property
    def _untried(self) -> list[int]:
        """The tokens that no path of single bytes stands for."""
        return [*self._special, *(token for token, data in enumerate(self._spellings) if data.strip(self._bytes))]

    def check(self, start: LLMatcher, mask_seconds: float) -> None:
        """Raises ValueError if the search passes a limit, or if every path is a dead end."""
        self._masks_left, self._mask_seconds = _MOST_MASKS, mask_seconds
        if not self._goes_on(start, start.compute_bitmask(), _CHOICES, LONGEST):
            raise ValueError("cannot be enforced: no text fits it")

    def _goes_on(self, matcher: LLMatcher, mask: bytes, choices: int, length: int) -> bool:
        tokens = [token for token in self._tokens if _allows(mask, token)]
        if not (choices and length) or _allows(mask, self._eos_token):
            return True
        for token in tokens:
            if not self._masks_left:
                return True
            after = matcher.deep_copy()
            next_mask = self._mask_after(after, token)
            if next_mask and self._goes_on(after, next_mask, choices - (len(tokens) > 1), length - 1):
                return True
        return any(_allows(mask, token) for token in self._untried)

    def _mask_after(self, matcher: LLMatcher, token: int) -> bytes | None:
        """None at a dead end."""
        self._masks_left -= 1
        began = time.thread_time()
        matcher.try_consume_tokens([token])
        mask = matcher.compute_bitmask()
        if time.thread_time() - began > self._mask_seconds:
            raise ValueError(f"cannot be enforced: one of its first tokens takes over {self._mask_seconds:g} s")
        if not matcher.is_error():
            return mask
        if matcher.get_error().startswith("NoExtension"):
            return None
        raise ValueError(f"cannot be enforced: {reason(matcher.get_error())}")


def _allows(mask: bytes, token: int) -> bool:
    return bool(mask[token // 8] >> token % 8 & 1)
