"""Logprobs in the three shapes that clients read: OpenAI's two, and vLLM's `prompt_logprobs`.

The lists that hold top logprobs are iterators, which `runtime/json_writer.py` writes one token at a time.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from logitsmith.contracts import TokenDetail
from logitsmith.contracts.detail import IMPOSSIBLE, peek_top


class Logprobs:
    def __init__(self, token_bytes: Sequence[bytes], *, as_ids: bool) -> None:
        self._bytes = token_bytes
        self._as_ids = as_ids

    def name(self, token_id: int) -> str:
        """The token's text. Part of a character is spelled out, as in `bytes:\\xe2\\x82`."""
        own = self._bytes[token_id]
        if self._as_ids or not own:
            return _id_name(token_id)
        try:
            return own.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in own)

    def for_completion(
        self, token_ids: Sequence[int], details: Sequence[TokenDetail | None], offsets: list[int], count: int
    ) -> dict[str, Any]:
        return {
            "tokens": list(map(self.name, token_ids)),
            "token_logprobs": [detail and _finite(detail.logprob) for detail in details],
            "top_logprobs": (detail and self._by_name(detail, count) for detail in details),
            "text_offset": offsets,
        }

    def for_chat(self, details: Sequence[TokenDetail]) -> dict[str, Any]:
        content = (
            self._entry(detail.token_id, detail.logprob)
            | {"top_logprobs": [self._entry(*pair) for pair in peek_top(detail).items()]}
            for detail in details
        )
        return {"content": content, "refusal": None}

    def for_prompt(self, details: Sequence[TokenDetail | None], count: int) -> Iterator[dict[int, Any] | None]:
        return (self._by_id(detail, count) if detail else None for detail in details)

    def _entry(self, token_id: int, logprob: float | None) -> dict[str, Any]:
        return {"token": self.name(token_id), "logprob": _finite(logprob), "bytes": list(self._bytes[token_id])}

    def _by_name(self, detail: TokenDetail, count: int) -> dict[str, float]:
        """The likeliest tokens and the chosen one. Of tokens that read alike, all but one go by their ids."""
        chosen, named = self.name(detail.token_id), {}
        for token_id, logprob in (_top(detail, count) | {detail.token_id: detail.logprob}).items():
            name = self.name(token_id)
            taken = token_id != detail.token_id and (name == chosen or name in named)
            named[_id_name(token_id) if taken else name] = _finite(logprob)
        return named

    def _by_id(self, detail: TokenDetail, count: int) -> dict[int, Any]:
        ranked = {token: (logprob, rank) for rank, (token, logprob) in enumerate(_top(detail, count).items(), 1)}
        return {
            token: {"logprob": _finite(logprob), "rank": rank, "decoded_token": self.name(token)}
            for token, (logprob, rank) in ({detail.token_id: (detail.logprob, detail.rank)} | ranked).items()
        }


def _top(detail: TokenDetail, count: int) -> dict[int, float | None]:
    return dict(islice(peek_top(detail).items(), count))


def _id_name(token_id: int) -> str:
    return f"token_id:{token_id}"


def _finite(logprob: float | None) -> float:
    return logprob if logprob is not None and math.isfinite(logprob) else IMPOSSIBLE
