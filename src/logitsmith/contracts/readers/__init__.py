"""Reads each id's bytes from the tokenizers of other libraries. None of those libraries is imported."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

from logitsmith.contracts.readers.fast import FastReader
from logitsmith.contracts.readers.native import ByteReader, MistralReader, SentencePieceReader, TiktokenReader
from logitsmith.contracts.readers.reader import Reader, unreadable
from logitsmith.contracts.readers.slow import DecodingReader, SentencePieceWrapperReader, TiktokenWrapperReader
from logitsmith.contracts.tokenizers import ByteTokenizer

__all__ = ["MistralReader", "Reader", "reader_for", "unreadable"]

_DEPTH = 3  # transformers' wrapper holds Tekken as `tokenizer.instruct_tokenizer.tokenizer`
_TIKTOKEN = ("decode_single_token_bytes", "special_tokens_set")
_SENTENCEPIECE = ("id_to_piece", "is_byte", "is_control")
_MISTRAL = ("id_to_piece", "is_special", "n_words")


def reader_for(tokenizer: Any) -> Reader:
    """Raises `ValueError` for an object that is no tokenizer."""
    if isinstance(tokenizer, ByteTokenizer):
        return ByteReader(tokenizer)
    if FastReader.can_read(tokenizer):
        return FastReader(tokenizer)
    if _has(tokenizer, _TIKTOKEN):
        return TiktokenReader(tokenizer)
    if _has(tokenizer, _SENTENCEPIECE):
        return SentencePieceReader(tokenizer)
    parts = list(_parts(tokenizer))
    for part in parts:
        if _has(part, _MISTRAL):
            return MistralReader(part)
    if not _has(tokenizer, ("get_vocab",)):
        raise unreadable(tokenizer, "it does not come from transformers, tiktoken, sentencepiece or mistral-common")
    return next((reader for reader in _wrapper_readers(tokenizer, parts) if reader.fits()), DecodingReader(tokenizer))


def _wrapper_readers(tokenizer: Any, parts: list[Any]) -> Iterator[TiktokenWrapperReader | SentencePieceWrapperReader]:
    for part in parts:
        if _has(part, _TIKTOKEN):
            yield TiktokenWrapperReader(tokenizer, part)
        elif _has(part, _SENTENCEPIECE):
            yield SentencePieceWrapperReader(tokenizer, part)


def _parts(tokenizer: Any) -> Iterator[Any]:
    """The tokenizer and the objects that it holds, nearest first. Wrappers agree on no name for what they wrap."""
    level = [tokenizer]
    for _ in range(_DEPTH + 1):
        yield from level
        held = (value for part in level for value in getattr(part, "__dict__", {}).values())
        level = [value for value in held if hasattr(value, "__dict__") and not isinstance(value, type | ModuleType)]


def _has(candidate: Any, names: tuple[str, ...]) -> bool:
    return all(hasattr(candidate, name) for name in names)
