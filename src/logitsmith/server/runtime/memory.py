"""Counts the memory that requests hold, from the first byte of a body until the reply is written."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from logitsmith.server.openai.errors import ApiError, overloaded

FREE_BYTES = 128 * 1024  # of each request are not counted, so a small request is never refused for memory


class Account:
    """What one request holds."""

    def __init__(self, memory: "Memory", evict: Callable[[ApiError], None]) -> None:
        self.evict = evict  # ends the request, and drops its reply at once
        self.fixed = 0  # its body and its prompts
        self.reserved = 0  # for its reply, in advance
        self.unwritten = 0  # what is generated and not yet written, or is held by its search
        self._memory = memory

    @property
    def size(self) -> int:
        return max(self.fixed + max(self.reserved, self.unwritten) - FREE_BYTES, 0)

    def take(self, fixed: int = 0, *, reserved: int = 0) -> None:
        """Count memory that the request is about to need, or raise a 429, or a 413 if waiting would not help.

        A reservation is cut to what one request may have, since the reply may still end early.
        """
        self.fixed += fixed
        if (room := self._memory.most_for_one - self.fixed) < 0:
            most = f"the {self._memory.most_for_one / 2**20:,.1f} MiB that the server gives one request"
            raise ApiError(413, f"the body and its prompts need more memory than {most}", code="body_too_large")
        self.reserved = min(self.reserved + reserved, room)
        if not self._memory.admit(self):
            raise overloaded("the server has no memory left for a request of this size")

    @contextmanager
    def borrow(self, size: int) -> Iterator[None]:
        """`take`, for the length of a block. The thread that reads the request may call this."""
        try:
            self.take(size)
            yield
        finally:
            self.fixed -= size
            self._memory.count(self)

    def grow(self, size: int) -> None:
        """Count tokens that were generated, or with a negative size written. This may evict any request."""
        self.unwritten += size
        self._memory.update(self)

    def close(self) -> None:
        self._memory.release(self)


class Memory:
    """Keeps the sum of all accounts within `limit`. Use it on the event loop; any thread may `admit` or `count`."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._margin = limit // 8
        self.most_for_one = limit - 2 * self._margin
        self.used = 0
        self._sizes: dict[Account, int] = {}  # of the open accounts, as counted in `used`
        self._lock = threading.RLock()

    def open(self, evict: Callable[[ApiError], None]) -> Account:
        self._sizes[account := Account(self, evict)] = 0
        return account

    def admit(self, account: Account) -> bool:
        """Count the account's new size, if that leaves room for replies to grow and for smaller requests to come."""
        with self._lock:
            if account not in self._sizes:
                return False
            size, others = account.size, self.used - self._sizes[account]
            if size and others + size + self._margin + min(size, self._margin) > self.limit:
                return False
            self.count(account)
            return True

    def update(self, account: Account) -> None:
        """Count the account's new size. Past the limit, the reply that is furthest past its reservation is ended."""
        self.count(account)
        while self.used > self.limit and (victim := self._furthest_past_reservation()):
            self.release(victim)
            message = "the server has no memory left, and this reply held the most; ask for less, or try again later"
            victim.evict(ApiError(503, message, code="overloaded"))

    def release(self, account: Account) -> None:
        with self._lock:
            self.used -= self._sizes.pop(account, 0)

    def count(self, account: Account) -> None:
        with self._lock:
            if account in self._sizes:
                size = account.size
                self.used += size - self._sizes[account]
                self._sizes[account] = size

    def _furthest_past_reservation(self) -> Account | None:
        past = (account for account, size in self._sizes.items() if size and account.unwritten > account.reserved)
        return max(past, key=lambda account: account.unwritten - account.reserved, default=None)
