"""What we read of a tokenizer: one of transformers or tokenizers, or a host's own as a `ByteTokenizer`."""

import json
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level vocabularies write a visible Latin-1 byte as itself, and the other bytes, in order, from U+0100 up.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = dict(enumerate(sorted(set(range(0x100)) - set(_VISIBLE)), start=0x100))


class ByteTokenizer:
    """A tokenizer given as each id's bytes, for a host that has no transformers tokenizer.

    `encode` turns text into ids and adds no BOS; without it, parameters that need it are refused. An id with no bytes
    is masked, unless it is special or an EOS.
    """

    def __init__(
        self,
        token_bytes: Iterable[bytes],
        *,
        encode: Callable[[str], Iterable[int]] | None = None,
        special_token_ids: Iterable[int] = (),
    ) -> None:
        if isinstance(token_bytes, Mapping):  # its order need not be that of the ids
            raise TypeError("token_bytes must be a list in order of id, got a mapping")
        self.token_bytes = tuple(token_bytes)
        self.special_token_ids = frozenset(map(operator.index, special_token_ids))
        self._encode = encode
        for token, spelling in enumerate(self.token_bytes):
            if not isinstance(spelling, bytes):
                raise TypeError(f"token_bytes must hold bytes for each id, got {type(spelling).__name__} for {token}")
        if not any(self.token_bytes):
            raise ValueError("token_bytes must hold the bytes of at least one token")
        if outside := [token for token in self.special_token_ids if not 0 <= token < len(self.token_bytes)]:
            raise ValueError(f"special_token_ids must be in [0, {len(self.token_bytes)}), got {min(outside)}")
        if encode is not None and not callable(encode):
            raise TypeError(f"encode must be a function from text to token ids, got {type(encode).__name__}")

    def encode(self, text: str) -> list[int]:
        if self._encode is None:
            raise ValueError("needs a tokenizer that can encode, and the ByteTokenizer was given no `encode`")
        return list(map(operator.index, self._encode(text)))


def encode_text(tokenizer: Any, text: str) -> list[int]:
    """The tokens of a whole text, with no BOS or EOS added."""
    if isinstance(tokenizer, ByteTokenizer):
        return tokenizer.encode(text)
    encoded = tokenizer.encode(text, add_special_tokens=False)
    return list(getattr(encoded, "ids", encoded))


def decode_tokens(tokenizer: Any, token_ids: Sequence[int]) -> str:
    """The text of these tokens, special ones included."""
    if isinstance(tokenizer, ByteTokenizer):
        spellings = tokenizer.token_bytes
        return b"".join(spellings[token] for token in token_ids if token < len(spellings)).decode(errors="replace")
    return str(tokenizer.decode(list(token_ids), skip_special_tokens=False))


def all_ids(tokenizer: Any, eos_token_ids: Iterable[int] = ()) -> Iterable[int]:
    """The ids that the tokenizer has. Hosts often give an EOS no bytes, so a `ByteTokenizer` is taken to have those."""
    if isinstance(tokenizer, ByteTokenizer):
        spelled = (token for token, spelling in enumerate(tokenizer.token_bytes) if spelling)
        return [*spelled, *tokenizer.special_token_ids, *eos_token_ids]
    return list(tokenizer.get_vocab().values())


def special_ids(tokenizer: Any) -> Iterable[int]:
    if isinstance(tokenizer, ByteTokenizer):
        return tokenizer.special_token_ids
    flagged = [token for token, added in added_tokens(tokenizer).items() if added.special]
    return [*flagged, *getattr(tokenizer, "all_special_ids", ())]


def read_token_bytes(tokenizer: Any, size: int) -> list[bytes]:
    """The bytes of ids 0 to `size` - 1, as they read inside a text. Empty for ids that the tokenizer lacks.

    They come from the vocabulary's pieces, since decoding one token at a time would lose spaces and half characters.
    """
    if isinstance(tokenizer, ByteTokenizer):
        return [*tokenizer.token_bytes[:size], *[b""] * (size - len(tokenizer.token_bytes))]
    spell, spelled = _speller(tokenizer), [b""] * size
    for piece, token in tokenizer.get_vocab().items():
        if token < size:
            spelled[token] = spell(piece, token)
    return spelled


def added_tokens(tokenizer: Any) -> dict[int, Any]:
    """The `AddedToken` of each id that was added on top of the tokenizer's model."""
    if hasattr(tokenizer, "get_added_tokens_decoder"):
        return dict(tokenizer.get_added_tokens_decoder())
    return dict(getattr(tokenizer, "added_tokens_decoder", {}))


def _speller(tokenizer: Any) -> Callable[[str, int], bytes]:
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not hasattr(backend, "to_str"):
        return lambda piece, token: _guess(piece, tokenizer.decode([token], skip_special_tokens=False))
    if (decoder := backend.decoder) is None:
        return lambda piece, _: piece.encode()
    steps = _step_types(json.loads(decoder.__getstate__()))
    if "ByteLevel" in steps:
        added = added_tokens(tokenizer)
        return lambda piece, token: piece.encode() if token in added else _byte_level(piece)

    # Decoders treat the first and last tokens specially, so each piece is decoded between two others.
    after = decoder.decode(["a", "a"])[1:]
    return lambda piece, _: (
        ("ByteFallback" in steps and _lone_byte(piece))
        or decoder.decode(["a", piece, "a"])[1:].removesuffix(after).encode()
    )


def _step_types(decoder: dict[str, Any]) -> set[str]:
    return {decoder["type"]}.union(*map(_step_types, decoder.get("decoders", ())))


def _guess(piece: str, decoded: str) -> bytes:
    """For a tokenizer that does not describe its decoder: mend what decoding a token alone gets wrong."""
    if "\ufffd" in decoded and "\ufffd" not in piece:
        return _lone_byte(piece) or _byte_level(piece)
    return (piece.replace("▁", " ") if "▁" in piece and "▁" not in decoded else decoded).encode()


def _lone_byte(piece: str) -> bytes:
    return bytes.fromhex(match[1]) if (match := _BYTE_PIECE.fullmatch(piece)) else b""


def _byte_level(piece: str) -> bytes:
    try:
        return piece.translate(_BYTE_OF).encode("latin-1")
    except UnicodeEncodeError:
        return piece.encode()
