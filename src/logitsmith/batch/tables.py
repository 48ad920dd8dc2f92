"""Finds the large constant data in someone else's object. Copying that at every step would cost more than the step."""

from collections import deque
from collections.abc import Iterable
from itertools import chain
from typing import Any

ATOMS = frozenset({type(None), bool, int, float, str, bytes})
CONTAINERS = (list, tuple, dict, set, frozenset, deque)
MIN_LENGTH = 32  # a shorter container is more likely a record, with a table in one field and a counter in another
_MIN_ITEMS = 1000  # at any depth


def items_of(value: Any) -> Iterable[Any]:
    """A container's members, or an object's attributes."""
    if isinstance(value, dict):
        return chain(value, value.values())
    return value if isinstance(value, CONTAINERS) else getattr(value, "__dict__", {}).values()


def is_table(value: Any) -> bool:
    if not isinstance(value, CONTAINERS) or len(value) < MIN_LENGTH:
        return False
    waiting, count = [value], 0
    while waiting:
        items = list(items_of(waiting.pop()))
        count += len(items)
        if count > _MIN_ITEMS:
            return True
        waiting += items
    return False
