"""One of SGLang's requests while logitsmith draws its tokens.

Under overlap scheduling a step begins before SGLang has added the last step's token to `output_ids`. So the sampler
commits its own draws, and a failure or a stop waits here until SGLang reaches the token that it belongs to.
"""

from http import HTTPStatus
from typing import Any

from sglang.srt.managers.req_types import FINISH_ABORT, BaseFinishReason


class ProcessorStop(BaseFinishReason):  # type: ignore[misc]
    """Its reason is not given as `matched`, since SGLang cuts the text where that string first occurs."""

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def to_json(self) -> dict[str, Any]:
        return {"type": "stop", "matched": None, "reason": self.reason}


def fault(cause: str) -> Any:
    return FINISH_ABORT(cause, HTTPStatus.INTERNAL_SERVER_ERROR, "InternalServerError")


def refused(cause: str) -> Any:
    return FINISH_ABORT(cause, HTTPStatus.BAD_REQUEST, "BadRequestError")


class SglangRequest:
    """The object is its own id in the sampler. SGLang may reuse a `rid` while the earlier request is still held."""

    def __init__(self) -> None:
        self.tokens: list[int] = []  # that were handed to SGLang, which may not have kept the last of them yet
        self.ending: Any = None  # the finish reason that the last of `tokens` brings, if it brings one

    def ending_at(self, output_ids: Any) -> Any:
        """The finish reason, if any, for a request to which SGLang has just given this output."""
        length = len(output_ids)
        if self.tokens[length - 1 : length] != [output_ids[-1]]:
            return fault("SGLang chose a token without logitsmith's step, so the request's rules were not applied")
        return self.ending if length == len(self.tokens) else None
