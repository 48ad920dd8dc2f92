"""What is read of every tokenizer."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from logitsmith.params.errors import first_line


def unreadable(tokenizer: Any, reason: str) -> ValueError:
    name = type(tokenizer).__name__
    return ValueError(f"cannot read the tokenizer {name}: {reason}. A ByteTokenizer can give each id's bytes instead")


class Reader:
    """One kind of tokenizer. The defaults are for the interface of transformers."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._fault: str | None = None  # kept, since reading can take seconds and every request may ask

    def ids(self) -> Iterable[int]:
        """The ids that the tokenizer has."""
        raise NotImplementedError

    def spell(self, token: int) -> bytes:
        """The bytes of one of `ids`, as they read inside a text."""
        raise NotImplementedError

    def token_bytes(self, size: int) -> list[bytes]:
        """The bytes of ids 0 to `size` - 1, or `ValueError`. Empty for ids that the tokenizer lacks."""
        if self._fault is None:
            try:
                return self._read(size)
            except Exception as error:  # a model's own tokenizer code may raise anything
                self._fault = first_line(error)
        raise unreadable(self.tokenizer, self._fault)

    def _read(self, size: int) -> list[bytes]:
        spelled = [b""] * size
        for token in self.ids():
            if token < size:
                spelled[token] = self.spell(token)
        return spelled

    def added_tokens(self) -> Mapping[int, Any]:
        """The `AddedToken` of each id that was added on top of the tokenizer's model."""
        if hasattr(self.tokenizer, "get_added_tokens_decoder"):
            return dict(self.tokenizer.get_added_tokens_decoder())
        added = getattr(self.tokenizer, "added_tokens_decoder", None)
        return added if isinstance(added, Mapping) else {}

    @cached_property
    def _added(self) -> Mapping[int, Any]:
        return self.added_tokens()

    def special_ids(self) -> Iterable[int]:
        flagged = [token for token, added in self._added.items() if getattr(added, "special", False)]
        return [token for token in (*flagged, *getattr(self.tokenizer, "all_special_ids", ())) if token is not None]

    def encode(self, text: str) -> list[int]:
        """The tokens of a whole text, with no BOS or EOS added. A special token's text gives that token."""
        if not hasattr(self.tokenizer, "encode"):
            raise unreadable(self.tokenizer, "it has no `encode`")
        encoded = self.tokenizer.encode(text, add_special_tokens=False)
        return list(getattr(encoded, "ids", encoded))

    def decode(self, token_ids: Sequence[int]) -> str:
        """The text of these tokens, special ones included."""
        return str(self.tokenizer.decode(list(token_ids), skip_special_tokens=False))

    def has_prefix_space(self, token_bytes: Sequence[bytes]) -> bool:
        """Whether decoding drops the space of a text's first token."""
        words = (token for token, data in enumerate(token_bytes) if data.startswith(b" ") and data[1:].isalpha())
        word = next(words, None)
        return word is not None and not self.decode([word]).startswith(" ")
