"""From tokens to streamed text, in whole characters."""

import codecs
from collections.abc import Container, Sequence

from logitsmith.contracts import Vocabulary
from logitsmith.contracts.vocabulary import has_prefix_space


class Detokenizer:
    """Decodes the tokens' own bytes, so a token costs the same whatever came before it, even invalid UTF-8."""

    def __init__(self, token_bytes: Sequence[bytes], skipped: Container[int] = (), strip_space: bool = False) -> None:
        """With `strip_space`, a space at the very start is left out."""
        self._strip_space = strip_space
        self._token_bytes = token_bytes
        self._skipped = skipped
        self._pending = b""  # the start of a character; held here, and not by a decoder, so that a copy has its own

    def push(self, token_id: int) -> str:
        """The characters that this token completes."""
        if token_id in self._skipped:
            return ""
        data = self._token_bytes[token_id]
        if self._strip_space and data:
            data, self._strip_space = data.removeprefix(b" "), False
        data = self._pending + data
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._pending = data[used:]
        return text


def strips_space(params: object, vocabulary: Vocabulary) -> bool:
    """Whether the output's first space is not text. A host's own parameters have no such field."""
    return getattr(params, "strip_prefix_space", False) and has_prefix_space(vocabulary)
