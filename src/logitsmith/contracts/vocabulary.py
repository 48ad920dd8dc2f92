"""The tokens of a model."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from logitsmith.contracts.token_bytes import added_tokens, read_token_bytes

_LEADS = ("\n", "0")  # texts that seldom share a token with what follows them


class Vocabulary:
    """The width of the logits, the EOS ids and, if there is one, the tokenizer (of transformers or tokenizers)."""

    def __init__(self, size: int, *, eos_token_ids: Iterable[int] = (), tokenizer: Any = None) -> None:
        self.size = size
        self.eos_token_ids = tuple(dict.fromkeys(int(token_id) for token_id in eos_token_ids))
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
        return str(self._required_tokenizer().decode(list(token_ids), skip_special_tokens=False))

    def preload(self) -> None:
        """Build now what the first grammar would otherwise build, stalling other threads for about half a second."""
        if self.tokenizer is not None:
            _ = self._guidance

    @cached_property
    def token_bytes(self) -> Sequence[bytes]:
        """Each token's own bytes, which need not be whole characters. Empty for ids that the tokenizer lacks."""
        return read_token_bytes(self._required_tokenizer(), self.size)

    @cached_property
    def special_token_ids(self) -> frozenset[int]:
        """The tokens that `skip_special_tokens` leaves out of the text."""
        flagged = [token for token, added in added_tokens(self.tokenizer).items() if added.special]
        return frozenset(
            token for token in (*flagged, *getattr(self.tokenizer, "all_special_ids", ())) if token < self.size
        )

    @cached_property
    def _known(self) -> NDArray[np.bool_] | None:
        """Which ids the tokenizer has, or None if it has them all. Models pad their logits past the tokenizer."""
        if self.tokenizer is None:
            return None
        ids = np.fromiter(self.tokenizer.get_vocab().values(), np.int64)
        known = np.zeros(self.size, np.bool_)
        known[ids[ids < self.size]] = True
        return None if known.all() else known

    @cached_property
    def _guidance(self) -> Any:
        """llguidance's form of the vocabulary. Its EOS is an extra id, `size`, allowed where a grammar may end."""
        import llguidance

        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(_GuidanceSource(self)))

    def _encode_alone(self, text: str) -> list[int]:
        encoded = self._required_tokenizer().encode(text, add_special_tokens=False)
        return list(getattr(encoded, "ids", encoded))

    def _spelling(self, token_ids: list[int]) -> bytes:
        return b"".join(self.token_bytes[token] for token in token_ids if token < self.size)

    def _required_tokenizer(self) -> Any:
        if self.tokenizer is None:
            raise ValueError("needs a tokenizer, and the sampler was given none")
        return self.tokenizer


class _GuidanceSource:
    """What llguidance reads of a tokenizer. It gets `token_bytes`, so a grammar sees the very text that is returned."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.tokens = [*vocabulary.token_bytes, b"<|grammar_end|>"]
        self.eos_token_id = vocabulary.size
        # As in llguidance's own reading, added tags such as <think> are not text, and a Lark grammar can name them.
        added = (token for token in added_tokens(vocabulary.tokenizer) if token < vocabulary.size)
        tags = [token for token in added if self.tokens[token].startswith(b"<") and self.tokens[token].endswith(b">")]
        self.special_token_ids = sorted({*tags, *vocabulary.special_token_ids, self.eos_token_id})

    def __call__(self, text: bytes) -> list[int]:
        return []  # llguidance tokenises only to force one spelling, which every grammar here turns off
