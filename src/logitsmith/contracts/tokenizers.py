"""`ByteTokenizer`: a host's own tokenizer, as each id's bytes."""

import operator
from collections.abc import Callable, Iterable, Mapping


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
        special_token_ids: Iterable[int] | int = (),
    ) -> None:
        if isinstance(token_bytes, Mapping):  # its order need not be that of the ids
            raise TypeError("token_bytes must be a list in order of id, got a mapping")
        self.token_bytes = tuple(token_bytes)
        special = special_token_ids if isinstance(special_token_ids, Iterable) else [special_token_ids]
        self.special_token_ids = frozenset(map(operator.index, special))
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
