"""What a search may write next, and in which order it tries that."""

import string
from collections import defaultdict
from itertools import compress, islice

from llguidance import LLMatcher

from logitsmith.processors.grammar.child.messages import Hints
from logitsmith.processors.grammar.child.ways.speller import Speller

Move = tuple[int, ...]  # tokens: mostly one, of one byte
Options = tuple[Move, ...]  # best first. They are all that can be seen of a matcher's state.

_CLOSERS = "}])"
_OPENERS = "[{(<"
_CHARACTERS = string.digits + string.ascii_letters + string.punctuation + " \n\t"
# Among few characters the parser is between values, and among many it is inside one. A 0 seldom meets a minimum.
_ORDER_AMONG_FEW = _CLOSERS + '10",:;>' + "23456789tf" + "".join(each for each in _CHARACTERS if each not in _OPENERS)
_ORDER_AMONG_MANY = '"a@.0A' + string.punctuation
_ORDER_IN_FREE_TEXT = '".a'  # dots fill a string that is too short, and say nothing
MANY, _FREE_TEXT = 26, 90  # characters
_MOST_FROM_MASK = 16
_MOST_CACHED = 512


class Moves:
    """Those of one grammar."""

    def __init__(self, hints: Hints, speller: Speller) -> None:
        self._speller, self.endings = speller, hints.endings
        self._characters = {each: move for each in _CHARACTERS if (move := self._spelled(each.encode()))}
        self._special = [(token,) for token in hints.special_ids if token not in self.endings]
        self._probes = [list(move) for move in (*self._characters.values(), *self._special)]
        self._words: dict[Move, list[Move]] = defaultdict(list)  # by the move that writes their first character
        for word in hints.words:
            if (move := self._spelled(word)) and (first := self._spelled(word[:1])):
                self._words[first].append(move)
        self.examples = [move for text in hints.examples if (move := self._spelled(text))]
        self.closers = {self._characters.get(each) for each in _CLOSERS + '"'}
        self._ordered: dict[bytes, Options] = {}  # by which probes a matcher allows

    def options(self, matcher: LLMatcher) -> Options:
        """A mask can take a millisecond, and asking for each character takes a fortieth of that."""
        allowed = bytes(map(matcher.validate_tokens, self._probes))
        if (options := self._ordered.get(allowed)) is None:
            if len(self._ordered) >= _MOST_CACHED:
                self._ordered.clear()
            options = self._ordered[allowed] = self._in_order(allowed)
        if len(options) >= MANY:
            return options
        words = [word for first in options for word in self._words.get(first, ()) if allows(matcher, word)]
        closers = [move for move in options[:1] if move in self.closers and move != self._characters.get('"')]
        return (*closers, *words, *options[len(closers) :]) or self._from_mask(matcher)

    def characters_in(self, move: Move) -> int:
        return len(self._speller.text(move).decode(errors="ignore"))

    def _in_order(self, allowed: bytes) -> Options:
        characters = dict.fromkeys(compress(self._characters, allowed))
        order = _ORDER_AMONG_FEW
        if len(characters) >= MANY:
            order = _ORDER_AMONG_MANY if len(characters) < _FREE_TEXT else _ORDER_IN_FREE_TEXT
        ordered = dict.fromkeys(each for each in (*order, *characters) if each in characters)
        special = compress(self._special, allowed[len(self._characters) :])
        return *special, *(self._characters[each] for each in ordered)

    def _from_mask(self, matcher: LLMatcher) -> Options:
        """For text that is not ASCII, or that this vocabulary has only in longer tokens."""
        mask = matcher.deep_copy().compute_bitmask()  # a dead end would leave the matcher itself in error
        tokens = (8 * at + bit for at, byte in enumerate(mask) if byte for bit in range(8) if byte >> bit & 1)
        usable = (token for token in tokens if token < len(self._speller.tokens) and token not in self.endings)
        return tuple((token,) for token in islice(usable, _MOST_FROM_MASK))

    def _spelled(self, text: bytes) -> Move:
        return tuple(self._speller.spell(text, self.endings) or ())


def allows(matcher: LLMatcher, move: Move) -> bool:
    return matcher.validate_tokens(list(move)) == len(move)


def after(matcher: LLMatcher, tokens: list[int]) -> LLMatcher | None:
    """A copy that has taken the tokens, unless one does not fit. Not every grammar's matcher can roll back."""
    copy = matcher.deep_copy()
    return copy if not tokens or copy.try_consume_tokens(tokens) == len(tokens) else None
