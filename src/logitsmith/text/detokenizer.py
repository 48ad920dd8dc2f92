"""From tokens to streamed text, in whole characters."""

import codecs
from collections.abc import Container, Sequence


class Detokenizer:
    """Decodes the tokens' own bytes, so a token costs the same whatever came before it, even invalid UTF-8."""

    def __init__(self, token_bytes: Sequence[bytes], skipped: Container[int] = ()) -> None:
        self._token_bytes = token_bytes
        self._skipped = skipped
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, token_id: int) -> str:
        """The characters that this token completes."""
        return "" if token_id in self._skipped else self._utf8.decode(self._token_bytes[token_id])
