"""A tokenizer of the tokenizers library, bare or inside transformers' wrapper."""

import copy
import json
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

from logitsmith.contracts.readers import pieces
from logitsmith.contracts.readers.reader import Reader


class FastReader(Reader):
    """Bytes come from the vocabulary's pieces, since decoding a token alone loses spaces and half characters."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer)
        self._backend = _backend_of(tokenizer)
        self._decoding = _step_types(self._backend.decoder)

    @staticmethod
    def can_read(tokenizer: Any) -> bool:
        backend = _backend_of(tokenizer)
        return hasattr(backend, "to_str") and (backend.decoder is None or bool(_step_types(backend.decoder)))

    def ids(self) -> Iterable[int]:
        # `get_vocab` has only one id of a piece that occurs twice.
        listed = set(self._backend.get_vocab().values())
        unlisted = set(range(self._backend.get_vocab_size(with_added_tokens=False))) - listed
        return listed.union(token for token in unlisted if self._backend.id_to_token(token) is not None)

    def spell(self, token: int) -> bytes:
        return self._spell_piece(self._backend.id_to_token(token), token)

    def encode(self, text: str) -> list[int]:
        # A tokenizer.json may ask for padding and truncation, which only transformers' wrapper turns off.
        if self.tokenizer is self._backend and (self._backend.padding or self._backend.truncation):
            return list(self._plain_backend.encode(text, add_special_tokens=False).ids)
        return super().encode(text)

    @cached_property
    def _plain_backend(self) -> Any:
        backend = copy.deepcopy(self._backend)
        backend.no_padding()
        backend.no_truncation()
        return backend

    def has_prefix_space(self, token_bytes: Sequence[bytes]) -> bool:
        if self._backend.decoder is None:
            return "Metaspace" in self._encoding and self._starts_texts_with_a_space()
        drops_it = super().has_prefix_space(token_bytes)
        return drops_it or ("ByteLevel" not in self._decoding and self._starts_texts_with_a_space())

    def _starts_texts_with_a_space(self) -> bool:
        normalizer, pre_tokenizer = self._backend.normalizer, self._backend.pre_tokenizer
        text = normalizer.normalize_str("a") if normalizer else "a"
        words = pre_tokenizer.pre_tokenize_str(text) if pre_tokenizer else [(text, None)]
        return any(word.startswith(pieces.SPACE) for word, _ in words)

    @cached_property
    def _encoding(self) -> set[str]:
        return _step_types(self._backend.pre_tokenizer)

    @cached_property
    def _spell_piece(self) -> Callable[[str, int], bytes]:
        decoder = self._backend.decoder
        steps = self._encoding if decoder is None else self._decoding
        if "ByteLevel" in steps:
            word_end = getattr(self._backend.model, "end_of_word_suffix", None)  # stands for a space, as in CLIP
            return lambda piece, token: (
                piece.encode()
                if token in self._added
                else pieces.byte_level(piece.replace(word_end, " ") if word_end else piece)
            )
        has_bytes = "ByteFallback" in steps or getattr(self._backend.model, "byte_fallback", False)
        # Decoders treat the first and last tokens specially, so each piece is decoded between two others.
        after = "" if decoder is None else decoder.decode(["a", "a"])[1:]

        def spell(piece: str, _: int) -> bytes:
            if has_bytes and (byte := pieces.lone_byte(piece)):
                return byte
            if decoder is None:
                return pieces.sentence_piece(piece, is_byte=False) if "Metaspace" in steps else piece.encode()
            return bytes(decoder.decode(["a", piece, "a"])[1:].removesuffix(after).encode())

        return spell


def _backend_of(tokenizer: Any) -> Any:
    return getattr(tokenizer, "backend_tokenizer", tokenizer)


def _step_types(component: Any) -> set[str]:
    """The steps of a decoder or pre-tokenizer. Empty if there is none, or it is written in Python."""
    try:
        steps = [json.loads(component.__getstate__())]
    except Exception:  # tokenizers raises no narrower class
        return set()
    for step in steps:
        steps += step.get("decoders") or step.get("pretokenizers") or ()
    return {step["type"] for step in steps}
