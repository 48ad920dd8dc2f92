"""Bit masks over a vocabulary, laid out as llguidance and vLLM do: bit t % 32 of int32 word t // 32 allows t."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Mask = NDArray[np.int32]


def words(vocab_size: int) -> int:
    return -(-vocab_size // 32)


def pack(allowed: NDArray[np.bool_]) -> Mask:
    mask = np.zeros(words(len(allowed)), np.int32)
    packed = np.packbits(allowed, bitorder="little")
    mask.view(np.uint8)[: len(packed)] = packed
    return mask


def unpack(mask: Mask, vocab_size: int) -> NDArray[np.bool_]:
    """The last axis, as one flag for each token."""
    return np.unpackbits(mask.view(np.uint8), axis=-1, count=vocab_size, bitorder="little").view(np.bool_)


def from_ids(token_ids: ArrayLike, vocab_size: int) -> Mask:
    allowed = np.zeros(vocab_size, np.bool_)
    allowed[np.asarray(token_ids, np.int64)] = True
    return pack(allowed)


def only(token_id: int, vocab_size: int) -> Mask:
    mask = np.zeros(words(vocab_size), np.int32)
    mask.view(np.uint8)[token_id >> 3] = 1 << (token_id & 7)
    return mask


def frozen(mask: Mask) -> Mask:
    """A copy that nothing can change, and so needs no further copy."""
    return np.frombuffer(mask.tobytes(), np.int32)


def is_frozen(mask: NDArray[Any]) -> bool:
    """The flag alone would not tell, since a read-only array may be a view of one that is not."""
    base: object = mask.base
    return type(base) is bytes and not mask.flags.writeable


def allows(mask: Mask, token_id: int) -> bool:
    return bool(int(mask[token_id >> 5]) >> (token_id & 31) & 1)
