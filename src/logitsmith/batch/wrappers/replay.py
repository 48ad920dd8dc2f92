"""Makes the calls that an object has missed, on made-up logits, and tries whether other logits would have mattered."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from logitsmith.batch.wrappers.saved_state import SavedState
from logitsmith.batch.wrappers.stand_ins import StandIns

if TYPE_CHECKING:
    import torch


@dataclass
class Replay:
    """From the position `start` to the end of `output`."""

    start: int
    output: list[int]
    logits: torch.Tensor  # the real ones that follow the output
    stand_ins: StandIns
    make: Callable[[], Any]  # a new object, ready for its call at `start`
    call: Callable[[Any, list[int], torch.Tensor], Any]
    save: Callable[[Any], SavedState]
    judges_by_result: bool  # whether two states may differ, if the next calls give the same logits from both

    def run(self) -> Any:
        """An object that is ready for the call after the output, or None if its state depends on the logits."""
        target, twin, end = self.make(), self.make(), len(self.output)
        for position in range(self.start, end):
            before = self.save(target) if position in (self.start, end - 1) else None
            self._advance(target, position)
            self._try(twin, position, self.stand_ins.row(position))
            if before and before.is_whole and not self._takes_any_row(before, position, self.save(target)):
                return None
        return target if self._is_alike(twin, self.save(target), end) else None

    def _advance(self, target: Any, position: int) -> None:
        self.call(target, self.output[:position], self.stand_ins.sure_of(self.output[position]))

    def _takes_any_row(self, before: SavedState, position: int, after: SavedState) -> bool:
        """Whether the call at this position ends in the same state on every stand-in."""
        for index in range(len(self.stand_ins)):
            other = before.load()
            self._try(other, position, self.stand_ins.row(index))
            if not self._is_alike(other, after, position + 1):
                return False
        return True

    def _is_alike(self, other: Any, state: SavedState, position: int) -> bool:
        """Both are ready for the call at `position`. `other` is of no use afterwards."""
        if self.save(other).equals(state):
            return True
        if not self.judges_by_result:
            return False
        target = state.load() if state.is_whole else self._replayed_to(position)
        rows = self.stand_ins.sure_of(self.output[-1]), self.logits
        return all(self._result(other, position, row).equals(self._result(target, position, row)) for row in rows)

    def _replayed_to(self, end: int) -> Any:
        target = self.make()
        for position in range(self.start, end):
            self._advance(target, position)
        return target

    def _result(self, target: Any, position: int, row: torch.Tensor) -> SavedState:
        logits = row.clone()
        result = self._try(target, position, logits)
        return SavedState(logits if result is None else result)

    def _try(self, target: Any, position: int, logits: torch.Tensor) -> Any:
        with suppress(Exception):  # it need not accept every made-up row
            return self.call(target, self.output[:position], logits)
        return None
