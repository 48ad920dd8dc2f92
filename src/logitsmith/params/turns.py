"""Points at which long work on a request lets other threads have the GIL, or ends because nobody waits for it."""

from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import TypeVar

_Item = TypeVar("_Item")
_SLICE = 2**14  # items that one call into C may read: about a millisecond

# Set by a server for each piece of work. It may sleep, or raise.
on_give_way: ContextVar[Callable[[], None] | None] = ContextVar("on_give_way", default=None)


def give_way() -> None:
    """Call this often in a loop that a request can make long, and never while holding a lock."""
    if pause := on_give_way.get():
        pause()


def slices(items: Sequence[_Item]) -> Iterator[Sequence[_Item]]:
    """`items` in parts, giving way between them. A call into C holds the GIL for as long as its argument lasts."""
    for start in range(0, len(items), _SLICE):
        yield items[start : start + _SLICE]
        give_way()
