"""Tokenizers written in Python with transformers' interface, as in a model's own code.

Such a wrapper may renumber or rewrite what it wraps, so each reading is tried on sample texts before it is trusted.
"""

from collections.abc import Iterable, Sequence, Sized
from contextlib import suppress
from functools import cached_property
from typing import Any

from logitsmith.contracts.readers import pieces
from logitsmith.contracts.readers.native import TiktokenReader
from logitsmith.contracts.readers.reader import Reader

_SAMPLES = ("It is hot, so tea is served at 10.", "a\nb\tc  d", "naïve 日本語 🦜")
_REPLACEMENT = "\ufffd"


class _SlowReader(Reader):
    def ids(self) -> Iterable[int]:
        return self._pieces.keys()

    def fits(self) -> bool:
        """Whether the tokens of each sample spell it, or else spell what the tokenizer decodes them to."""
        with suppress(Exception):
            return self._misread_sample() is None
        return False

    def _misread_sample(self) -> str | None:
        special = set(self.special_ids())
        for sample in _SAMPLES:
            tokens = [token for token in self._encoded(sample) if token not in special]
            spelled = b"".join(map(self.spell, tokens)).decode(errors="replace").strip()
            if spelled != sample and (_REPLACEMENT in spelled or spelled != self._exact_text(tokens).strip()):
                return sample
        return None

    def _encoded(self, text: str) -> list[int]:
        """Empty if there is no `encode`, or a small vocabulary has no token at all for some of the text."""
        with suppress(LookupError, ValueError):
            return self.encode(text)
        return []

    def _exact_text(self, token_ids: list[int]) -> str:
        """`decode`, without the clean-up that takes the space from before punctuation."""
        cleans_up = getattr(self.tokenizer, "clean_up_tokenization_spaces", False)
        options = {"clean_up_tokenization_spaces": False} if cleans_up else {}
        return str(self.tokenizer.decode(token_ids, skip_special_tokens=False, **options))

    @cached_property
    def _pieces(self) -> dict[int, Any]:
        """Each id's piece. It is None for one that `get_vocab` leaves out, as when several read as U+FFFD."""
        listed = {token: piece for piece, token in self.tokenizer.get_vocab().items()}
        listed |= {token: str(added) for token, added in self._added.items()}
        count = max(max(listed, default=0), len(self.tokenizer) if isinstance(self.tokenizer, Sized) else 0)
        texts = {token: self._text_if_any(token) for token in range(count) if token not in listed}
        no_token = {None, "", str(getattr(self.tokenizer, "unk_token", ""))}
        # An id that has no text is a gap, unless `encode` gives such ids: then decoding drops parts of characters.
        if texts and any(texts.get(token) == "" for sample in _SAMPLES for token in self._encoded(sample)):
            no_token.remove("")
        return listed | {token: None for token, text in texts.items() if text not in no_token}

    def _text_if_any(self, token: int) -> str | None:
        with suppress(Exception):  # tokenizers share no way to say that they lack an id
            return self._exact_text([token])
        return None


class TiktokenWrapperReader(_SlowReader):
    """A wrapper that keeps the ids of its tiktoken `Encoding`, as Qwen's, GLM's and Kimi's do."""

    def __init__(self, tokenizer: Any, encoding: Any) -> None:
        super().__init__(tokenizer)
        self._inner = TiktokenReader(encoding)

    def ids(self) -> Iterable[int]:
        return {*self._inner.ids(), *self._added}

    def spell(self, token: int) -> bytes:
        return str(self._added[token]).encode() if token in self._added else self._inner.spell(token)

    def special_ids(self) -> Iterable[int]:
        return {*super().special_ids(), *(token for token in self._inner.special_ids() if token not in self._added)}


class SentencePieceWrapperReader(_SlowReader):
    """The ids are the wrapper's, since many shift the model's. Its `decode` often leaves byte pieces as they are."""

    def __init__(self, tokenizer: Any, model: Any) -> None:
        super().__init__(tokenizer)
        self._model = model

    def spell(self, token: int) -> bytes:
        piece = self._pieces[token] or self.tokenizer.convert_ids_to_tokens([token])[0]
        if getattr(self._added.get(token), "special", False):
            return bytes(piece.encode())
        return pieces.sentence_piece(piece, is_byte=self._model.is_byte(self._model.piece_to_id(piece)))

    def special_ids(self) -> Iterable[int]:
        controls = filter(self._model.is_control, range(self._model.get_piece_size()))
        texts = set(map(self._model.id_to_piece, controls))
        return {*super().special_ids(), *(token for token, piece in self._pieces.items() if piece in texts)}

    def has_prefix_space(self, token_bytes: Sequence[bytes]) -> bool:
        return b"".join(map(self.spell, self.encode("a"))).startswith(b" ")


class DecodingReader(_SlowReader):
    """Any other tokenizer. A token is decoded between two others, which keeps its spaces."""

    def _read(self, size: int) -> list[bytes]:
        if sample := self._misread_sample():
            raise ValueError(f"its tokens for {sample!r}, read one by one, do not spell that text")
        return super()._read(size)

    def spell(self, token: int) -> bytes:
        piece = self._pieces[token]
        if token in self._added:
            return str(piece).encode()
        if isinstance(piece, bytes):
            return piece
        if piece is not None and self._has_byte_pieces and (byte := pieces.lone_byte(piece)):
            return byte
        text = self._text_between(token)
        # Half a character is replaced or dropped by decoding, so it can only come from the piece.
        data = pieces.byte_level(piece or "")
        if not _is_utf8(data) and text in (data.decode(errors="replace"), data.decode(errors="ignore")):
            return bytes(piece.encode()) if self._encoded(piece) == [token] else data  # the first is an added token
        if _REPLACEMENT in text and data != text.encode():
            raise ValueError(f"token {token} is part of a character, and it does not say which part")
        return text.encode()

    def _text_between(self, token: int) -> str:
        anchor, before, after = self._frame
        text = self._exact_text([anchor, token, anchor])
        if not (text.startswith(before) and text.endswith(after)):
            raise ValueError(f"the text of token {token} depends on its neighbours")
        return text[len(before) : len(text) - len(after)]

    @cached_property
    def _frame(self) -> tuple[int, str, str]:
        """A token, and the text that it gives before and after another."""
        anchor = (self._encoded("a") or [max(self._pieces.keys() - self.special_ids())])[-1]
        one, two = self._exact_text([anchor]), self._exact_text([anchor, anchor])
        # A space belongs to the word that follows it, unless pieces mark where a word ends or goes on.
        if self._marks_words(anchor):
            with suppress(ValueError):
                cut = two.rindex(one.strip())
                return anchor, two[:cut], two[cut:]
        return anchor, one, two[len(one) :]

    def _marks_words(self, anchor: int) -> bool:
        """A mark is not text. Vocabularies that have seen diffs or XML also have ordinary pieces that end so."""
        return any(
            isinstance(piece, str) and piece.endswith(mark) and mark not in self._exact_text([token, anchor])
            for mark in ("</w>", "@@")
            for token, piece in self._pieces.items()
        )

    @cached_property
    def _has_byte_pieces(self) -> bool:
        return {f"<0x{byte:02X}>" for byte in range(0x80, 0xC0)} <= set(self._pieces.values())


def _is_utf8(data: bytes) -> bool:
    return data.decode(errors="ignore").encode() == data
