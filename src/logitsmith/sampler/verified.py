"""What `Sampler.verify` returns."""

from collections.abc import Callable, Hashable
from typing import Any

from logitsmith.contracts import TokenDetail

Details = list[list[TokenDetail]]


class Verified:
    """The tokens that were committed, with one list for each request in the order given. It outlives the logits."""

    __slots__ = ("_details", "errors", "stopped", "token_ids")

    def __init__(
        self,
        token_ids: list[list[int]],
        errors: dict[Hashable, str],
        stopped: dict[Hashable, str],
        details: Details | Callable[[], Details],
    ) -> None:
        self.token_ids = token_ids  # the accepted drafts, and one more token unless the request ended or failed first
        self.errors = errors  # the cause, for each request that failed after the tokens in its list
        self.stopped = stopped  # the reason, for each request that a processor ended with the last token in its list
        self._details = details

    @property
    def details(self) -> Details:
        """A `TokenDetail` for each of `token_ids`. They are made when this is first read."""
        if callable(self._details):
            self._details = self._details()
        return self._details

    def __repr__(self) -> str:
        return f"Verified(token_ids={self.token_ids}, errors={self.errors}, stopped={self.stopped})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Verified, (self.token_ids, self.errors, self.stopped, self.details)
