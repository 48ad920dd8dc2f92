"""`banned_phrases`: masks every token that would complete a phrase in the output's text."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pydantic
from numpy.typing import NDArray

from logitsmith.contracts import Edits, History, Vocabulary
from logitsmith.contracts.vocabulary import has_prefix_space
from logitsmith.kernels import bitmask
from logitsmith.params import SamplingParams, limits
from logitsmith.processors.field_processor import FieldProcessor
from logitsmith.processors.phrases.token_index import TokenIndex, index_of
from logitsmith.processors.prefixes import any_starts_with, prefix_slice

_REPLACEMENT = "\ufffd"  # what an unfinished character becomes when other text follows it
_MOST_BEGUN = 3 * limits.MAX_PHRASE_LENGTH  # ends of one text that start a phrase; case folding can triple a length


class Ending(NamedTuple):
    """The end of the output's text, which alone decides the tokens that would complete a phrase."""

    begun: str = ""  # its longest end that is the start of a phrase
    pending: bytes = b""  # the bytes of an unfinished character
    before_prefix_space: bool = False  # there is no text yet, and a space that comes first will not be text


class Phrases:
    """Which tokens may follow a text. `hidden` tokens leave no text, so a phrase may span them."""

    def __init__(self, phrases: Iterable[str], index: TokenIndex, hidden: frozenset[int], strip_space: bool) -> None:
        self._index, self._hidden, self._size = index, hidden, len(index.texts)
        self._whole = frozenset(map(index.fold, phrases))
        self._phrases = sorted(self._whole)
        self._lengths = np.array(list(map(len, self._phrases)))
        self._alphabet = frozenset("".join(self._phrases))
        self._shown = ~bitmask.from_ids(list(hidden), self._size)
        clean = np.ones(self._size, np.bool_)  # the tokens with no whole phrase inside
        for phrase in self._phrases:
            clean[index.containing(phrase)] = False
        self._clean = bitmask.pack(clean) | ~self._shown
        # Worked out on demand: the phrases have too many prefixes to do this for them all, and few ever occur.
        self._finishers = lru_cache(maxsize=_MOST_BEGUN)(self._find_finishers)
        self._continuations = lru_cache(maxsize=256)(self._find_continuations)
        self._mid_character = lru_cache(maxsize=64)(self._allowed_mid_character)
        self.start = Ending(before_prefix_space=strip_space)
        self._first = self._allowed_first() if strip_space else self._clean

    def advance(self, ending: Ending, token: int) -> Ending:
        if token in self._hidden:
            return ending
        text, pending = self._index.read(ending.pending, token)
        if ending.before_prefix_space and not (text or pending):
            return ending
        text = text.removeprefix(" ") if ending.before_prefix_space else text
        return Ending(self._begun(ending.begun + text), pending)

    def allowed(self, ending: Ending) -> bitmask.Mask:
        if ending.before_prefix_space:
            return self._first
        return self._mid_character(ending) if ending.pending else self._allowed_after(ending.begun)

    def _allowed_first(self) -> bitmask.Mask:
        """A token may come first if the only phrases in it begin with its prefix space."""
        spaced = (self._index.starting_with(phrase) for phrase in self._phrases[prefix_slice(self._phrases, " ")])
        suspects = {token for tokens in spaced for token in tokens.tolist()}
        cleared = [token for token in suspects if not self._holds_a_phrase(self._index.texts[token][1:])]
        return self._clean | bitmask.from_ids(cleared, self._size)

    def _holds_a_phrase(self, text: str) -> bool:
        parts = (text[start:end] for end in range(len(text) + 1) for start in range(end))
        return not self._whole.isdisjoint(parts)

    def _allowed_after(self, begun: str) -> bitmask.Mask:
        mask = self._clean.copy()
        for words, kept in map(self._finishers, self._starts(begun)):
            if len(words):
                mask[words] &= kept
        return mask

    def _allowed_mid_character(self, ending: Ending) -> bitmask.Mask:
        """Most tokens turn the unfinished character into U+FFFD. The few that continue it are checked one by one."""
        allowed = bitmask.unpack(self._allowed_after(self._begun(ending.begun + _REPLACEMENT)), self._size)
        starts = list(self._starts(ending.begun))
        if self._completes(starts, _REPLACEMENT):
            allowed[:] = False
        allowed[self._index.continuing] = True
        for token, text in self._continuations(ending.pending):
            allowed[token] = not self._completes(starts, text)
        return bitmask.pack(allowed) | ~self._shown

    def _starts(self, text: str) -> Iterator[str]:
        """Each end of the text that is the start of a phrase, longest first."""
        return (end for start in range(len(text)) if any_starts_with(self._phrases, end := text[start:]))

    def _begun(self, text: str) -> str:
        return next(self._starts(text), "")

    def _completes(self, starts: list[str], text: str) -> bool:
        """Whether a phrase would end inside `text`, having begun there or with one of `starts`."""
        for head in (text[: length + 1] for length in range(len(text))):
            ends = (*(start + head for start in starts), *self._starts(head))
            if not self._whole.isdisjoint(ends):
                return True
        return False

    def _find_finishers(self, start: str) -> tuple[NDArray[np.intp], bitmask.Mask]:
        """The tokens that finish a phrase after `start`, as a sparse mask: indexes of 32-bit words, and their bits."""
        finishes = np.zeros(self._size, np.bool_)
        found = prefix_slice(self._phrases, start)
        missing = self._lengths[found] - len(start)
        for at in np.flatnonzero((missing > 0) & (missing <= self._index.longest)).tolist():
            finishes[self._index.starting_with(self._phrases[found.start + at][len(start) :])] = True
        banned = bitmask.pack(finishes) & self._shown
        words = np.flatnonzero(banned)
        return words, ~banned[words]

    def _find_continuations(self, pending: bytes) -> list[tuple[int, str]]:
        """The tokens that go on with a character, and their text, unless it has nothing in common with any phrase."""
        texts = ((token, self._index.read(pending, token)[0]) for token in self._index.continuing)
        return [(token, text) for token, text in texts if not self._alphabet.isdisjoint(text)]


class BannedPhrases(FieldProcessor):
    """Keeps phrases out of the output's text, however it is tokenised. The prompt's text does not count."""

    name = "banned_phrases"
    prepared: Phrases

    class Config(pydantic.BaseModel):
        phrases: tuple[str, ...]
        ignore_case: bool
        hide_special: bool
        hide_eos: bool
        strip_prefix_space: bool

    @classmethod
    def config_from(cls, params: SamplingParams) -> dict[str, Any] | None:
        if not params.banned_phrases:
            return None
        return {
            "phrases": params.banned_phrases,
            "ignore_case": params.banned_phrases_ignore_case,
            "hide_special": params.skip_special_tokens,
            "hide_eos": not (params.ignore_eos or params.include_stop_str_in_output),
            "strip_prefix_space": params.strip_prefix_space,
        }

    @classmethod
    def prepare(cls, config: Config, vocabulary: Vocabulary) -> Phrases:
        index = index_of(vocabulary, config.ignore_case)
        hidden = vocabulary.special_token_ids if config.hide_special else frozenset[int]()
        hidden = hidden.union(vocabulary.eos_token_ids if config.hide_eos else ())
        return Phrases(config.phrases, index, hidden, config.strip_prefix_space and has_prefix_space(vocabulary))

    def __init__(self) -> None:
        self._endings = [self.prepared.start]  # before each output token, and after the last

    def edit(self, history: History, edits: Edits) -> None:
        edits.allow_mask(self.prepared.allowed(self._endings[-1]))

    def accept(self, token_id: int) -> None:
        self._endings.append(self.prepared.advance(self._endings[-1], token_id))

    def rollback(self, count: int) -> None:
        del self._endings[len(self._endings) - count :]
