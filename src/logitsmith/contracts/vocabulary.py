"""The tokens of a model."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property, wraps
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from logitsmith.contracts.readers import Reader, reader_for, unreadable
from logitsmith.contracts.tokenizers import ByteTokenizer
from logitsmith.params.errors import brief, first_line

# Texts that seldom share a token with what follows them. T5 reads a newline as a space, and has tokens such as "0.".
_LEADS = ("\n", "0", "🦜")
_Derived = TypeVar("_Derived")

EosIds = Iterable[int] | int | None  # the forms of `eos_token_id` in a transformers config


class Vocabulary:
    """The width of the logits, the EOS ids and, if there is one, the tokenizer."""

    def __init__(self, size: int, *, eos_token_ids: EosIds = (), tokenizer: Any = None) -> None:
        self.size = size
        self.eos_token_ids = eos_tuple(eos_token_ids)
        self.tokenizer = tokenizer
        if size < 1:
            raise ValueError(f"the vocabulary size must be at least 1, got {size}")
        if not all(0 <= token_id < size for token_id in self.eos_token_ids):
            raise ValueError(f"eos_token_ids must be in [0, {size}), got {list(self.eos_token_ids)}")

    def encode(self, text: str) -> list[int]:
        """The tokens of `text` in the middle of an output: with no special tokens, and no space put before it."""
        ids, wanted = self._encode_alone(text), text.encode()
        if self._spelling(ids) == b" " + wanted:  # SentencePiece starts every text with a space
            for lead in _LEADS:
                if self._spelling(rest := self._encode_alone(lead + text)[len(self._encode_alone(lead)) :]) == wanted:
                    return rest
        return ids

    def decode(self, token_ids: Sequence[int]) -> str:
        return reader_of(self).decode(token_ids)

    def preload(self) -> None:
        """Read the tokens and start the grammars' processes now, so that the first grammar need not wait for that."""
        from logitsmith.processors.grammar.pool import pool_of  # the one import that points up

        if self.tokenizer is not None:
            pool_of(self).preload()

    @cached_property
    def token_bytes(self) -> Sequence[bytes]:
        """Each token's own bytes, which need not be whole characters. Empty for ids that the tokenizer lacks."""
        return reader_of(self).token_bytes(self.size)

    @cached_property
    def special_token_ids(self) -> frozenset[int]:
        """The tokens that `skip_special_tokens` leaves out of the text."""
        special = () if self.tokenizer is None else reader_of(self).special_ids()
        return frozenset(token for token in special if token < self.size)

    def _encode_alone(self, text: str) -> list[int]:
        return reader_of(self).encode(text)

    def _spelling(self, token_ids: list[int]) -> bytes:
        return b"".join(self.token_bytes[token] for token in token_ids if token < self.size)


def eos_tuple(given: Any) -> tuple[int, ...]:
    """The distinct ids in any form of `EosIds`, or in an array."""
    ids = given.tolist() if hasattr(given, "tolist") else given
    ids = () if ids is None else [ids] if isinstance(ids, int) else ids
    if isinstance(ids, Iterable) and not isinstance(ids, str | bytes):
        with suppress(TypeError, ValueError):
            return tuple(dict.fromkeys(map(int, ids)))
    raise TypeError(f"eos_token_ids must be a token id or a list of them, got {brief(given)}")


def spelled(vocabulary: Vocabulary, token_ids: Iterable[int]) -> str:
    """The tokens' own text, which a tokenizer's `decode` may tidy."""
    return b"".join(vocabulary.token_bytes[token] for token in token_ids).decode(errors="replace")


def required_tokenizer(vocabulary: Vocabulary) -> Any:
    if vocabulary.tokenizer is None:
        raise ValueError("needs a tokenizer, and the sampler was given none")
    return vocabulary.tokenizer


def once_per_vocabulary(derive: Callable[[Vocabulary], _Derived]) -> Callable[[Vocabulary], _Derived]:
    """Keep the result for as long as the vocabulary lives, without adding a name to that public class."""
    results = weakref.WeakKeyDictionary[Vocabulary, _Derived]()

    @wraps(derive)
    def cached(vocabulary: Vocabulary) -> _Derived:
        if vocabulary not in results:
            results[vocabulary] = derive(vocabulary)
        return results[vocabulary]

    return cached


@once_per_vocabulary
def reader_of(vocabulary: Vocabulary) -> Reader:
    return reader_for(required_tokenizer(vocabulary))


@once_per_vocabulary
def has_prefix_space(vocabulary: Vocabulary) -> bool:
    """Whether the first token of a text has a space that is no part of the text, as in most SentencePiece models."""
    return vocabulary.tokenizer is not None and reader_of(vocabulary).has_prefix_space(vocabulary.token_bytes)


@once_per_vocabulary
def spaced_tokens(vocabulary: Vocabulary) -> NDArray[np.int64]:
    """The tokens whose first byte would be a prefix space at the start of a text, in order."""
    spellings = vocabulary.token_bytes if has_prefix_space(vocabulary) else ()
    spaced = {token for token, data in enumerate(spellings) if data.startswith(b" ")}
    return np.array(sorted(spaced - vocabulary.special_token_ids), np.int64)


@once_per_vocabulary
def known_tokens(vocabulary: Vocabulary) -> NDArray[np.bool_] | None:
    """Which ids the tokenizer has, or None if it has them all. Models pad their logits past the tokenizer."""
    if vocabulary.tokenizer is None:
        return None
    # Hosts often give an EOS no bytes, so a `ByteTokenizer` is taken to have those.
    eos = vocabulary.eos_token_ids if isinstance(vocabulary.tokenizer, ByteTokenizer) else ()
    reader = reader_of(vocabulary)
    try:
        ids = np.array([*reader.ids(), *eos], np.int64)
    except Exception as error:  # a model's own tokenizer code may raise anything
        raise unreadable(vocabulary.tokenizer, f"it does not list its tokens ({first_line(error)})") from error
    known = np.zeros(vocabulary.size, np.bool_)
    known[ids[ids < vocabulary.size]] = True
    return None if known.all() else known
