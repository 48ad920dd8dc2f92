"""The rows of a batch that lasts from step to step, and the `BatchUpdate` that describes each step's changes."""

from collections.abc import Hashable
from typing import Any

from logitsmith.batch.protocol import BatchUpdate, MoveDirectionality
from logitsmith.params.errors import brief


class PersistentBatch:
    """Add, remove, condense and swap in any order, then call `take_update` once for each step.

    An update lists removals, then additions, then moves. So each call is recorded against the row's *origin*, the
    index that it had before this step's moves.
    """

    def __init__(self) -> None:
        self._ids: list[Hashable | None] = []  # None in a free row
        self._rows: dict[Hashable, int] = {}
        self._start_step()

    def _start_step(self) -> None:
        self._size_before = len(self._ids)
        self._origins = list(range(len(self._ids)))
        self._removed: set[int] = set()
        self._added: dict[int, tuple[Any, list[int] | None, list[int]]] = {}
        self._exchanges: list[tuple[int, int]] = []  # a one-way move is an exchange with a free row

    def __len__(self) -> int:
        return len(self._rows)

    def __contains__(self, request_id: Hashable) -> bool:
        return request_id in self._rows

    @property
    def request_ids(self) -> list[Any]:
        """Each row's request. Until the batch is condensed, a free row holds None."""
        return self._ids[: max(self._rows.values(), default=-1) + 1]

    def row_of(self, request_id: Hashable) -> int:
        if request_id not in self._rows:
            raise ValueError(f"request {brief(request_id)} is not in the batch")
        return self._rows[request_id]

    def add(self, request_id: Hashable, params: Any, prompt_ids: list[int] | None, output_ids: list[int]) -> int:
        """Put a request in the lowest free row, and return that. Processors keep `output_ids`: append tokens to it."""
        if request_id is None or request_id in self._rows:
            raise ValueError(f"a request id must be new to the batch and not None, got {brief(request_id)}")
        if len(self._rows) == len(self._ids):
            self._origins.append(len(self._ids))
            self._ids.append(None)
        row = self._rows[request_id] = self._ids.index(None)
        self._ids[row] = request_id
        self._added[self._origins[row]] = (params, prompt_ids, output_ids)
        self._removed.discard(self._origins[row])
        return row

    def remove(self, request_id: Hashable) -> int:
        """Free a request's row, and return it."""
        row = self.row_of(request_id)
        del self._rows[request_id]
        self._ids[row] = None
        self._added.pop(self._origins[row], None)
        if self._origins[row] < self._size_before:
            self._removed.add(self._origins[row])
        return row

    def condense(self) -> list[tuple[int, int]]:
        """Fill the lowest free rows from the highest used ones. Returns the moves, as (from, to)."""
        size = len(self._rows)
        free = [row for row in range(size) if self._ids[row] is None]
        used = [row for row in reversed(range(size, len(self._ids))) if self._ids[row] is not None]
        moves = list(zip(used, free, strict=True))
        for source, target in moves:
            self._exchange(source, target)
        return moves

    def swap(self, first: int, second: int) -> None:
        """Exchange the requests in two rows."""
        for row in (first, second):
            if not 0 <= row < len(self._ids) or self._ids[row] is None:
                raise ValueError(f"row {row} holds no request")
        if first != second:
            self._exchange(first, second)

    def take_update(self) -> BatchUpdate | None:
        """Condense the batch, and describe all that changed since the last call. None if nothing did."""
        self.condense()
        moved = self._moves()
        # As in vLLM, a row that an addition or a one-way move fills is not also listed as removed.
        removed = sorted(self._removed - {target for _, target, _ in moved}, reverse=True)
        added = [(row, *request) for row, request in sorted(self._added.items())]
        del self._ids[len(self._rows) :]
        self._start_step()
        return BatchUpdate(len(self._ids), removed, added, moved) if removed or added or moved else None

    def _exchange(self, first: int, second: int) -> None:
        self._ids[first], self._ids[second] = self._ids[second], self._ids[first]
        self._origins[first], self._origins[second] = self._origins[second], self._origins[first]
        self._rows.update((self._ids[row], row) for row in (first, second) if self._ids[row] is not None)
        self._exchanges.append((first, second))

    def _moves(self) -> list[tuple[int, int, MoveDirectionality]]:
        """The exchanges, as they look once every removal and addition has been put before them."""
        used = {self._origins[row] for row in self._rows.values()}
        moves = []
        for first, second in self._exchanges:
            if first in used and second in used:
                moves.append((first, second, MoveDirectionality.SWAP))
            elif first in used or second in used:
                source, target = (first, second) if first in used else (second, first)
                moves.append((source, target, MoveDirectionality.UNIDIRECTIONAL))
                used ^= {first, second}
        return moves
