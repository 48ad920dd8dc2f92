"""The ways in which vocabularies write bytes as text."""

import re

SPACE = "▁"  # SentencePiece's
_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level vocabularies write a visible Latin-1 byte as itself, and the other bytes, in order, from U+0100 up.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = dict(enumerate(sorted(set(range(0x100)) - set(_VISIBLE)), start=0x100))


def lone_byte(piece: str) -> bytes:
    """The byte of a piece such as `<0x0A>`. Empty for any other piece."""
    return bytes.fromhex(match[1]) if (match := _BYTE_PIECE.fullmatch(piece)) else b""


def byte_level(piece: str) -> bytes:
    try:
        return piece.translate(_BYTE_OF).encode("latin-1")
    except UnicodeEncodeError:
        return piece.encode()


def sentence_piece(piece: str, *, is_byte: bool) -> bytes:
    return lone_byte(piece) if is_byte else piece.replace(SPACE, " ").encode()
