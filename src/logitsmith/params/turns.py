"""Points at which long work on a request lets other threads have the GIL, or ends because nobody waits for it."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from itertools import islice
from typing import Any, TypeVar

_Item = TypeVar("_Item")
_SLICE = 2**14  # items that one call into C may read: about a millisecond
_JSON_PIECES = 2**10

# Set by a server for each piece of work. It may sleep, or raise.
on_give_way: ContextVar[Callable[[], None] | None] = ContextVar("on_give_way", default=None)
# Likewise. It counts so many bytes against the request for the length of a block, or raises.
on_borrow: ContextVar[Callable[[int], AbstractContextManager[Any]]] = ContextVar("on_borrow", default=nullcontext)


def give_way() -> None:
    """Call this often in a loop that a request can make long, and never while holding a lock."""
    if pause := on_give_way.get():
        pause()


def borrowing(size: int) -> AbstractContextManager[Any]:
    """Put this around one call that cannot give way, and needs `size` bytes while it lasts."""
    return on_borrow.get()(size)


def slices(items: Sequence[_Item]) -> Iterator[Sequence[_Item]]:
    """`items` in parts, giving way between them. A call into C holds the GIL for as long as its argument lasts."""
    for start in range(0, len(items), _SLICE):
        yield items[start : start + _SLICE]
        give_way()


def to_json(value: Any, **options: Any) -> str:
    """`json.dumps`. Work that takes turns uses Python's own encoder, which is slower but can give way."""
    if on_give_way.get() is None:
        return json.dumps(value, **options)
    pieces, parts = json.JSONEncoder(**options).iterencode(value), []
    while part := "".join(islice(pieces, _JSON_PIECES)):
        parts.append(part)
        give_way()
    return "".join(parts)


def from_json(text: str) -> Any:
    """`json.loads`. Work that takes turns reads a long text piece by piece."""
    if on_give_way.get() is None:
        return json.loads(text)
    from logitsmith.params import json_reader  # it needs NumPy, which the parameters otherwise do not

    is_long = len(text) > json_reader.PIECE_BYTES
    return json_reader.parse(text.encode(), allow_inf_nan=True) if is_long else json.loads(text)
