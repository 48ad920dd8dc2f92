"""The deltas of one HTTP request, from when the engine makes them until they are written."""

import asyncio
from collections import deque
from collections.abc import Callable, Hashable

from logitsmith.contracts import TokenDetail
from logitsmith.engine import Delta
from logitsmith.engine.results import RefusedDelta, join
from logitsmith.params import SamplingParams, limits
from logitsmith.server.openai.errors import ApiError
from logitsmith.server.runtime import costs
from logitsmith.server.runtime.memory import Account

_NO_DETAIL = TokenDetail(-1)  # stands for every token of which a reply shows no more than its id and its text


class Stream:
    """A delta's `request_id` is its prompt's position. A choice that fails ends them all, with an `ApiError`.

    Unless the reply is `streamed`, each choice's deltas are joined into one as they come, which takes far less memory.
    `ended` is called once, when no more deltas are wanted.
    """

    def __init__(
        self, params: SamplingParams, choices: int, account: Account, ended: Callable[[], None], *, streamed: bool
    ) -> None:
        self.unfinished = choices
        self.answered: set[Hashable] = set()  # the prompts that have had a delta
        self.has_ended = False
        self._account, self._ended, self._streamed = account, ended, streamed
        self._params = params
        self._entries = 0  # with sampling masks: their ids and the top logprobs, written or not
        self._wants_details = costs.wants_details(params)
        self._token_bytes = costs.token(params, streamed=streamed)
        self._backlog: deque[Delta] = deque()
        self._joined: dict[tuple[Hashable, int], Delta] = {}
        self._taken_bytes = 0  # of the deltas that are being written
        self._error: ApiError | None = None
        self._is_discarded = False
        self._changed = asyncio.Event()

    def push(self, delta: Delta) -> None:
        if delta.finish_reason in ("error", "abort"):
            self.fail(_failure(delta))
            return
        if self._params.return_sampling_mask:
            self._entries += _entries(delta, self._params)
            if self._entries > limits.MAX_REPLY_LOGPROBS:
                self.fail(_too_large())
                return
        if not self._wants_details:
            delta.details = [detail if detail.notes else _NO_DETAIL for detail in delta.details]
        self.answered.add(delta.request_id)
        size = self._size(delta)
        if self._streamed or not self._joined:
            self._changed.set()
        if self._streamed:
            self._backlog.append(delta)
        else:
            self._join(delta)
        self.unfinished -= delta.finish_reason is not None
        if not self.unfinished:
            self._end()
        self._account.grow(size)

    def fail(self, error: ApiError) -> None:
        """Unless every choice has finished, the reader gets the deltas so far, and then `error`."""
        if not self.has_ended:
            self._error = error
            self._end()

    def discard(self, error: ApiError) -> None:
        """Drop the deltas that were not taken. The reader gets `error` in their place."""
        if not self._is_discarded:
            self._error, self._is_discarded = error, True
        self._backlog.clear()
        self._joined.clear()
        self._end()

    def check(self) -> None:
        if self._error:
            raise self._error.copy()

    def check_kept(self) -> None:
        """Raise if the deltas that were taken are no longer to be written."""
        if self._is_discarded:
            self.check()

    async def wait(self) -> None:
        """Wait until there are deltas or the stream has ended. Raises its error once no deltas are left."""
        while not (self._backlog or self._joined or self.has_ended):
            await self._change()
        if not (self._backlog or self._joined):
            self.check()

    async def take(self, most: int) -> list[Delta]:
        """The next deltas of a streamed reply, or none at its end. Those taken before now count as written."""
        self._account.grow(-self._taken_bytes)
        self._taken_bytes = 0
        await self.wait()
        deltas = [self._backlog.popleft() for _ in range(min(most, len(self._backlog)))]
        self._taken_bytes = sum(map(self._size, deltas))
        return deltas

    async def whole(self) -> list[Delta]:
        """One delta for each choice, in the reply's order. They count as unwritten until the account is closed."""
        while not self.has_ended:
            await self._change()
        self.check()
        return [self._joined.pop(key) for key in sorted(self._joined)]

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    def _end(self) -> None:
        if not self.has_ended:
            self.has_ended = True
            self._ended()
        self._changed.set()

    def _join(self, delta: Delta) -> None:
        if (key := (delta.request_id, delta.index)) not in self._joined:
            self._joined[key] = Delta(*key, prompt_details=delta.prompt_details)
        join(self._joined[key], delta)

    def _size(self, delta: Delta) -> int:
        notes = [detail.notes for detail in delta.details if detail.notes]
        masks = costs.MASK_ID * costs.mask_ids(delta) if self._params.return_sampling_mask else 0
        return self._token_bytes + masks + (costs.DETAIL + costs.NOTE_CHARACTER * len(repr(notes)) if notes else 0)


def _entries(delta: Delta, params: SamplingParams) -> int:
    """What a delta counts toward `MAX_REPLY_LOGPROBS`."""
    scored = len(delta.prompt_details or ()) * (params.prompt_logprobs or 0)
    return costs.mask_ids(delta) + len(delta.token_ids) * (params.logprobs or 0) + scored


def _too_large() -> ApiError:
    message = (
        f"return_sampling_mask: the reply's masks and top logprobs have passed {limits.MAX_REPLY_LOGPROBS:,} entries;"
        " narrow the masks with top_p, top_k or min_p, or ask for fewer tokens or choices in one request"
    )
    return ApiError(422, message, "return_sampling_mask", "reply_too_large")


def _failure(delta: Delta) -> ApiError:
    if isinstance(delta, RefusedDelta):
        return ApiError.from_refusal(delta.refusal)
    # Not a 5xx, which clients retry: the server is sound, and the same request would most likely fail again.
    return ApiError(422, delta.error or "the request was aborted", code="generation_failed")
