"""Each token's bytes, read once for a tokenizer. transformers' `decode` makes a new `Vocabulary` for every call."""

import weakref
from collections.abc import Sequence, Sized
from contextlib import suppress
from typing import Any

from logitsmith.contracts import Vocabulary

_by_vocabulary = weakref.WeakKeyDictionary[Vocabulary, Sequence[bytes]]()
_by_tokenizer = weakref.WeakKeyDictionary[Any, tuple[tuple[int, int], Sequence[bytes]]]()


def spellings(vocabulary: Vocabulary) -> Sequence[bytes]:
    """`vocabulary.token_bytes`, from an earlier vocabulary if that had the same tokenizer with as many tokens."""
    if vocabulary not in _by_vocabulary:
        _by_vocabulary[vocabulary] = _shared(vocabulary)
    return _by_vocabulary[vocabulary]


def _shared(vocabulary: Vocabulary) -> Sequence[bytes]:
    tokenizer = vocabulary.tokenizer
    if isinstance(tokenizer, Sized):  # without a length, nothing would show that tokens were added
        with suppress(TypeError):  # it cannot be hashed, or weakly referred to
            shape, known = (vocabulary.size, len(tokenizer)), _by_tokenizer.get(tokenizer)
            if known is None or known[0] != shape:
                known = _by_tokenizer[tokenizer] = shape, vocabulary.token_bytes
            return known[1]
    return vocabulary.token_bytes
