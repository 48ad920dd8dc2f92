"""A model's tokens, read from its GGUF file through llama.cpp."""

import ctypes
from typing import Any

import llama_cpp

from logitsmith.contracts import ByteTokenizer

# The kinds of token that llama.cpp leaves out of a text.
_SPECIAL = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN


def vocabulary_options(llama: Any) -> dict[str, Any]:
    """The arguments of `Sampler` that describe the model's tokens."""
    vocab, tokens = llama_cpp.llama_model_get_vocab(llama.model), range(llama.n_vocab())
    encoder = llama.tokenizer_  # not the `Llama`, which frees its model only once nothing refers to it
    tokenizer = ByteTokenizer(
        [_token_bytes(vocab, token) for token in tokens],
        encode=lambda text: encoder.tokenize(text.encode(), add_bos=False, special=True),
        special_token_ids=[token for token in tokens if llama_cpp.llama_vocab_get_attr(vocab, token) & _SPECIAL],
    )
    # `token_eos` is only one of the tokens at which llama.cpp stops.
    eos_token_ids = [token for token in tokens if llama_cpp.llama_vocab_is_eog(vocab, token)]
    return {"vocab_size": len(tokens), "tokenizer": tokenizer, "eos_token_ids": eos_token_ids}


def _token_bytes(vocab: Any, token: int, size: int = 64) -> bytes:
    """`Llama.detokenize` would give nothing for a token of more than 32 bytes."""
    buffer = ctypes.create_string_buffer(size)
    length = llama_cpp.llama_token_to_piece(vocab, token, buffer, size, 0, True)
    return buffer.raw[:length] if length >= 0 else _token_bytes(vocab, token, size=-length)
