"""Reads each token's own bytes from a tokenizer. Decoding one token at a time would lose spaces and half characters."""

import json
import re
from collections.abc import Callable
from typing import Any

_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level vocabularies write a visible Latin-1 byte as itself, and the other bytes, in order, from U+0100 up.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = dict(enumerate(sorted(set(range(0x100)) - set(_VISIBLE)), start=0x100))


def read_token_bytes(tokenizer: Any, size: int) -> list[bytes]:
    """The bytes of ids 0 to `size` - 1, as they read inside a text. Empty for ids that the tokenizer lacks."""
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
