"""Tokenizers that state each id's bytes or piece themselves: ours, tiktoken's, SentencePiece's and Mistral's."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property

from logitsmith.contracts.readers import pieces
from logitsmith.contracts.readers.reader import Reader


class _NativeReader(Reader):
    """These libraries' own `decode` cannot be trusted to keep special tokens, or to skip ids that they lack."""

    def decode(self, token_ids: Sequence[int]) -> str:
        data = b"".join(self.spell(token) for token in token_ids if token in self._known)
        return data.removeprefix(b" " if self._adds_a_space else b"").decode(errors="replace")

    def has_prefix_space(self, token_bytes: Sequence[bytes]) -> bool:
        return self._adds_a_space

    @cached_property
    def _known(self) -> frozenset[int]:
        return frozenset(self.ids())

    @cached_property
    def _adds_a_space(self) -> bool:
        return b"".join(map(self.spell, self.encode("a"))).startswith(b" ")


class ByteReader(_NativeReader):
    def ids(self) -> Iterable[int]:
        spelled = (token for token, spelling in enumerate(self.tokenizer.token_bytes) if spelling)
        return [*spelled, *self.special_ids()]

    def spell(self, token: int) -> bytes:
        return bytes(self.tokenizer.token_bytes[token])

    def special_ids(self) -> Iterable[int]:
        return frozenset(self.tokenizer.special_token_ids)

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text))

    def decode(self, token_ids: Sequence[int]) -> str:
        spellings = self.tokenizer.token_bytes
        return b"".join(spellings[token] for token in token_ids if token < len(spellings)).decode(errors="replace")

    def has_prefix_space(self, token_bytes: Sequence[bytes]) -> bool:
        with suppress(ValueError):  # it was given no `encode`
            return self._adds_a_space
        return False


class TiktokenReader(_NativeReader):
    """A tiktoken `Encoding`. Its ids may have gaps."""

    def ids(self) -> Iterable[int]:
        return [token for token in range(self.tokenizer.n_vocab) if self.spell(token)]

    def spell(self, token: int) -> bytes:
        try:
            return bytes(self.tokenizer.decode_single_token_bytes(token))
        except KeyError:
            return b""

    def special_ids(self) -> Iterable[int]:
        return [token for text in self.tokenizer.special_tokens_set for token in self.encode(text)]

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, allowed_special="all"))


class _ControlTokenReader(_NativeReader):
    """For a library that would encode a special token's text as ordinary text."""

    def encode_ordinary(self, text: str) -> list[int]:
        raise NotImplementedError

    def encode(self, text: str) -> list[int]:
        special, tokens = self._special_by_text, []
        for part in filter(None, self._special_pattern.split(text) if special else [text]):
            tokens += [special[part]] if part in special else self.encode_ordinary(part)
        return tokens

    @cached_property
    def _special_by_text(self) -> dict[str, int]:
        return {self.spell(token).decode(): token for token in self.special_ids()}

    @cached_property
    def _special_pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self._special_by_text, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first))})")


class SentencePieceReader(_ControlTokenReader):
    """A `SentencePieceProcessor`."""

    def ids(self) -> Iterable[int]:
        return range(self.tokenizer.get_piece_size())

    def spell(self, token: int) -> bytes:
        token = int(token)
        return pieces.sentence_piece(self.tokenizer.id_to_piece(token), is_byte=self.tokenizer.is_byte(token))

    def special_ids(self) -> Iterable[int]:
        return [token for token in self.ids() if self.tokenizer.is_control(token) or self.tokenizer.is_unknown(token)]

    def encode_ordinary(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, out_type=int, add_bos=False, add_eos=False))


class MistralReader(_ControlTokenReader):
    """The Tekken or SentencePiece tokenizer of mistral-common. Its wrappers' `get_vocab` loses half characters."""

    def ids(self) -> Iterable[int]:
        return range(self.tokenizer.n_words)

    def spell(self, token: int) -> bytes:
        token = int(token)
        if self.tokenizer.is_special(token):
            return bytes(self.tokenizer.id_to_piece(token).encode())
        if hasattr(self.tokenizer, "id_to_byte_piece"):
            return bytes(self.tokenizer.id_to_byte_piece(token))
        piece = self.tokenizer.id_to_piece(token)
        return pieces.lone_byte(piece) or pieces.sentence_piece(piece, is_byte=False)

    def special_ids(self) -> Iterable[int]:
        return {*filter(self.tokenizer.is_special, self.ids()), self.tokenizer.unk_id}

    def encode_ordinary(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, bos=False, eos=False))
