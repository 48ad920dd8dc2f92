"""A completion in the form that llama-cpp-python returns, and from which its chat handlers make theirs."""

import time
import uuid
from typing import Any

from logitsmith.contracts import TokenDetail
from logitsmith.hosts.common.completion import Completion


class Replies:
    """Gives out what a completion has gained since the last reply."""

    def __init__(self, completion: Completion, model: str, *, with_logprobs: bool) -> None:
        self._completion, self._with_logprobs = completion, with_logprobs
        self._header = {"id": f"cmpl-{uuid.uuid4()}", "object": "text_completion", "created": int(time.time())}
        self._header["model"] = model
        self._sent_text = self._sent_tokens = self._text_offset = 0

    def chunk(self) -> dict[str, Any] | None:
        """None if there is nothing to tell."""
        choice = self._next_choice()
        return {**self._header, "choices": [choice]} if choice["text"] or choice["logprobs"] else None

    def last_chunk(self) -> dict[str, Any]:
        """It has no text, since the host's chat handlers drop the text of a chunk that has a finish reason."""
        choice = {"text": "", "index": 0, "logprobs": None, "finish_reason": self._completion.choice.finish_reason}
        return {**self._header, "choices": [choice]}

    def whole(self) -> dict[str, Any]:
        choice = self._next_choice() | {"finish_reason": self._completion.choice.finish_reason}
        prompt, output = len(self._completion.prompt_ids), len(self._completion.choice.token_ids)
        usage = {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}
        return {**self._header, "choices": [choice], "usage": usage}

    def _next_choice(self) -> dict[str, Any]:
        choice = self._completion.choice
        text, details = choice.text[self._sent_text :], choice.details[self._sent_tokens :]
        self._sent_text, self._sent_tokens = len(choice.text), len(choice.details)
        logprobs = self._logprobs(details) if self._with_logprobs and details else None
        return {"text": text, "index": 0, "logprobs": logprobs, "finish_reason": None}

    def _logprobs(self, details: list[TokenDetail]) -> dict[str, Any]:
        decode = self._completion.sampler.vocabulary.decode
        tokens, offsets = [decode([detail.token_id]) for detail in details], []
        for token in tokens:
            offsets.append(self._text_offset)
            self._text_offset += len(token)
        # Parts of characters all read alike, and then the likeliest of them keeps the entry.
        tops: list[dict[str, float]] = [{} for _ in details]
        for top, detail in zip(tops, details, strict=True):
            for token_id, logprob in (detail.top or {}).items():
                top.setdefault(decode([token_id]), logprob)
        token_logprobs = [detail.logprob for detail in details]
        return {"tokens": tokens, "text_offset": offsets, "token_logprobs": token_logprobs, "top_logprobs": tops}
