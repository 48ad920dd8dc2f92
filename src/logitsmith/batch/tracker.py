"""Applies a stream of `BatchUpdate`s to a dict, to know what each row holds."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")

Admit = Callable[[Any, list[int] | None, list[int]], T | None]


class RowTracker(Generic[T]):
    """Keeps one value for each request of interest, under the row that the request is in now.

    `admit(params, prompt_ids, output_ids)` makes the value for a request that is added, or returns None to leave it
    untracked. Updates are read by attribute and directions by name, so vLLM's own objects serve as well as ours.
    """

    def __init__(self, admit: Admit[T]) -> None:
        self.rows: dict[int, T] = {}
        self._admit = admit

    def update(self, batch_update: Any) -> list[T]:
        """Apply one update, or None. Returns the values of the requests that have left, however they left."""
        return apply_update(self.rows, batch_update, self._admit)


def apply_update(rows: dict[int, T], update: Any, admit: Admit[T]) -> list[T]:
    """`RowTracker.update`, on any dict of rows."""
    if update is None:
        return []
    values = [admit(params, prompt_ids, output_ids) for _, params, prompt_ids, output_ids in update.added]
    left = [rows.pop(row, None) for row in update.removed]
    # Most departures are not in `removed`: an add or a one-way move evicts whatever the row holds.
    left += [_put(rows, added[0], value) for added, value in zip(update.added, values, strict=True)]
    for source, target, direction in update.moved:
        displaced = _put(rows, target, rows.pop(source, None))
        if direction.name != "SWAP":
            left.append(displaced)
        elif source != target:
            _put(rows, source, displaced)
    left += [rows.pop(row) for row in list(rows) if row >= update.batch_size]
    return [value for value in left if value is not None]


def _put(rows: dict[int, T], row: int, value: T | None) -> T | None:
    """Store a value, or none, and return the one that was there."""
    displaced = rows.pop(row, None)
    if value is not None:
        rows[row] = value
    return displaced
