"""The slow path's counterpart of `BlockManager`: a sequence holds one `State`, which others can only copy whole."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

from logitsmith.engine.blocks.manager import BlockTable
from logitsmith.engine.blocks.tree import Block
from logitsmith.engine.model.serial import State


class _Entry(NamedTuple):
    scope: Hashable
    tokens: int  # that it counts for in the budget


class StateManager:
    """A state is *held* by a running sequence, or *idle* in case a later one goes on from it.

    Together they count for at most `tokens`. A recurrent state is large however few its tokens, so at most `most_idle`
    are idle.
    """

    def __init__(self, tokens: int, most_idle: int, most_new_tokens: float) -> None:
        self._budget, self._most_idle, self._most_new_tokens = tokens, most_idle, most_new_tokens
        self.clear()

    def clear(self) -> None:
        self._held: dict[State, _Entry] = {}
        self._idle: dict[State, _Entry] = {}  # oldest first
        self._held_tokens = self._idle_tokens = 0

    @property
    def usage(self) -> float:
        return self._held_tokens / self._budget

    def has_room(self, tokens: int) -> bool:
        return self._held_tokens + tokens <= self._budget

    def open(self, table: BlockTable, token_ids: list[int], reusable: int) -> bool:
        """Give an empty table room for these tokens and what `reuse` finds of them, or return False."""
        if not self.has_room(len(token_ids)):
            return False
        table.state = State()
        self._held[table.state] = _Entry(table.scope, 0)
        self.reuse(table, token_ids, reusable)  # first, or `grow` might evict the state that it copies
        return self.grow(table, len(token_ids))

    def grow(self, table: BlockTable, tokens: int) -> bool:
        """Make room for this many tokens, or change nothing and return False."""
        assert table.state is not None
        missing = tokens - self._held[table.state].tokens
        if not self.has_room(missing):
            return False
        self._held[table.state] = _Entry(table.scope, tokens)
        self._held_tokens += missing
        self._evict()
        return True

    def reuse(self, table: BlockTable, token_ids: list[int], reusable: int) -> None:
        """Copy the longest state that is a start of the first `reusable` tokens, if the model can go on from it."""
        assert table.state is not None
        shortest = max(table.length + 1, len(token_ids) - self._most_new_tokens)
        starts = [
            state
            for state, entry in (self._held | self._idle).items()
            if entry.scope == table.scope and shortest <= len(state.token_ids) <= reusable
            if state.token_ids == token_ids[: len(state.token_ids)]
        ]
        if source := max(starts, key=lambda state: len(state.token_ids), default=None):
            table.state.copy_from(source)
            table.length = len(source.token_ids)

    def extend(self, table: BlockTable, token_ids: list[int], length: int) -> None:
        table.length = length

    def release(self, table: BlockTable) -> None:
        state, table.state, table.length = table.state, None, 0
        if state is None or state not in self._held:  # it is not, after `clear`
            return
        self._held_tokens -= self._held.pop(state).tokens
        if state.cache:
            self._idle[state] = _Entry(table.scope, len(state.token_ids))
            self._idle_tokens += len(state.token_ids)
            self._evict()

    def forget(self, blocks: Iterable[Block]) -> None:
        """There are no blocks. The states of dropped beams make way as they become the oldest."""

    def forget_scope(self, scope: Hashable) -> None:
        for state in [state for state, entry in self._idle.items() if entry.scope == scope]:
            self._discard(state)

    def _evict(self) -> None:
        while len(self._idle) > self._most_idle or self._held_tokens + self._idle_tokens > self._budget:
            self._discard(next(iter(self._idle)))

    def _discard(self, state: State) -> None:
        self._idle_tokens -= self._idle.pop(state).tokens
