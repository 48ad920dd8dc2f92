"""Every failure as OpenAI's error object."""

from typing import Self

from logitsmith.params import InvalidRequest
from logitsmith.params.errors import Overloaded

_TYPES = {401: "authentication_error", 422: "generation_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


class ApiError(Exception):
    """Ends a request: with this status if nothing has been sent yet, or else with an error event."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @classmethod
    def from_refusal(cls, refusal: InvalidRequest) -> Self:
        if isinstance(refusal, Overloaded):
            return cls(429, str(refusal), code="overloaded")
        return cls(400, str(refusal), refusal.field)

    @property
    def headers(self) -> dict[str, str]:
        return _HEADERS.get(self.status, {})

    @property
    def body(self) -> dict[str, dict[str, str | None]]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def copy(self) -> Self:
        """For raising again: one instance would gather every request's traceback."""
        return type(self)(self.status, str(self), self.param, self.code)


def client_gone() -> ApiError:
    """No client reads this error. It is for logs and metrics, where 499 is the usual status for the case."""
    return ApiError(499, "the client closed the connection")


def no_route(status: int, reason: str, method: str, path: str) -> ApiError:
    message = f"{reason}: {method} {path[:200]}"
    if f"{path}/".startswith("/v1/responses/"):
        message += "; the Responses API is not supported, so use /v1/chat/completions"
    return ApiError(status, message)


def overloaded(cause: str) -> ApiError:
    return ApiError(429, f"{cause}; try again later", code="overloaded")


def internal() -> ApiError:
    return ApiError(500, "the server failed on this request; its log has the cause")
