"""One sequence's repeat index: it owns the arrays, and keeps them in step with the tokens."""

import random
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from logitsmith.kernels import bitmask
from logitsmith.kernels.repeats import trees

_SLACK = 256  # the least room to grow, and how far a windowed index can roll back without being rebuilt


class RepeatIndex:
    """Says which tokens would extend a repeat, and how long that repeat is, without reading the whole sequence.

    Token t extends a repeat of length L if the last L tokens and then t have occurred within the last `window` tokens.
    Repeats under `shortest` and tokens in `spared` are left out, and a repeat over `longest` counts as that long.
    """

    _base: int  # the kernels see the tokens from here on, and count positions from here
    _indexed: int  # how many of those they have taken in
    _full: int  # the length at which the arrays run out
    _arrays: tuple[NDArray[Any], ...]

    def __init__(self, tokens: ArrayLike, *, shortest: int, longest: int, window: int, spared: bitmask.Mask) -> None:
        salt = random.SystemRandom().randrange(2**30 + 1, 2**31, 2)
        self._rule = np.array([(shortest, longest, salt, pow(salt, shortest, 2**32))], trees.RULE)
        self._longest, self._window, self._spared = longest, window, spared
        self._tokens = np.array(tokens, np.int32)
        self.length = len(self._tokens)
        self._reset()

    def append(self, token: int) -> None:
        if self.length == self._full:
            self._reset()
        self._tokens[self.length] = token
        self.length += 1

    def truncate(self, length: int) -> None:
        """Keep only the first `length` tokens."""
        self.length = length
        if max(length - self._window, 0) < self._base:
            self._reset()
        elif (end := length - self._base) < self._indexed:
            trees.retract(*self._arrays, self._indexed, end)
            self._indexed = end

    def last(self, count: int) -> list[int]:
        return list(self._tokens[max(self.length - count, 0) : self.length].tolist())

    def extensions(self, limit: int) -> tuple[list[int], list[int]]:
        """The tokens that would extend a repeat, and the longest that each extends, counted up to `limit`."""
        end = self.length - self._base
        start, limit = max(end - self._window, 0), min(limit, self._longest)
        written = trees.search(*self._arrays, self._spared, self._found, self._indexed, start, end, limit)
        self._indexed = end
        found = self._found[:written].tolist()
        return found[::2], found[1::2]

    def _reset(self) -> None:
        """Start an empty index of what the window can reach, with room to grow. The next search fills it."""
        self._base = max(self.length - self._window - _SLACK, 0)
        self._indexed = 0
        self._full = self.length + (self.length - self._base) // 2 + _SLACK
        if self._full > len(self._tokens):
            self._tokens = np.resize(self._tokens, max(self._full, 2 * self.length))
        size = self._full - self._base
        nodes, children = np.zeros(size + 1, trees.NODE), np.empty(2 * size, np.int32)
        buckets = np.full(2 * size, trees.NOWHERE, np.int32).view(trees.BUCKET)
        self._arrays = (self._rule, self._tokens[self._base :], nodes, children, buckets)
        self._found = np.empty(2 * size, np.int32)
