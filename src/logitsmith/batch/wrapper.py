"""Runs someone else's object, which expects one call for each token, under a sampler that repeats and skips calls."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from logitsmith.batch.saved_state import SavedState, is_heavy
from logitsmith.batch.stand_ins import StandIns
from logitsmith.contracts import DenseProcessor, DenseRow

if TYPE_CHECKING:
    import torch

_UNDO_DEPTH = 64  # tokens that can be rewound without a replay
_CANNOT_REPLAY = (
    "its state depends on more than the tokens, such as on earlier logits, so it cannot be rebuilt "
    f"after preemption, a restore, tokens that no step drew, or a rewind of over {_UNDO_DEPTH} tokens"
)


class _Change(NamedTuple):
    """A call on real logits that changed the state."""

    prompt: Sequence[int]
    output: list[int]
    before: SavedState
    after: SavedState


@dataclass
class Prototype:
    """What the sequences with one config share: the object that they start from, and some changes seen in them."""

    original: Any
    changes: deque[_Change] = field(default_factory=lambda: deque(maxlen=8))


class Wrapper(DenseProcessor):
    """Each sequence has its own copy of the object, whose state is saved after every call.

    A repeated position starts from the saved state. Positions that had no call are replayed on made-up logits.
    """

    _is_stateless: ClassVar[bool] = False  # known to be, so nothing is saved or replayed
    prepared: Prototype

    def __init__(self) -> None:
        self._start()

    def _start(self) -> None:
        self._object = self._fresh()
        self._position: int | None = 0  # of the call that `_object` expects; None if a call was cut short
        self._output: list[int] = []  # at the last call
        self._saved: dict[int, SavedState] = {}  # the state before the call at each position
        self._is_changing = False  # whether the last call changed the state

    def _fresh(self) -> Any:
        """The object as it is before a sequence's first call."""
        raise NotImplementedError

    def _call(self, target: Any, prompt: Sequence[int], output: list[int], logits: torch.Tensor) -> Any:
        raise NotImplementedError

    @classmethod
    def apply(cls, logits: torch.Tensor, rows: Sequence[DenseRow]) -> None:
        for values, (processor, history) in zip(logits, rows, strict=True):
            result = processor.run(history.output_ids[:], values)
            if result is not None and result is not values:
                values.copy_(result.reshape(values.shape))

    def run(self, output: list[int], logits: torch.Tensor) -> Any:
        if self._is_stateless:
            return self._call(self._object, self.prompt_ids, output, logits)
        position = len(output)
        before = self._go_to(output, logits)
        result = self._call(self._object, self.prompt_ids, output[:], logits)
        after = self._save(self._object, before)
        was_changing, self._is_changing = self._is_changing, not after.equals(before)
        if self._is_changing and not was_changing and before.is_whole:  # logits most often decide where a run starts
            self.prepared.changes.append(_Change(self.prompt_ids, output, before, after))
        self._saved[position + 1], self._position = after, position + 1
        return result

    def _go_to(self, output: list[int], like: torch.Tensor) -> SavedState:
        """Make `_object` ready for the call that follows `output`, and return its state."""
        if not self._saved:
            self._saved[0] = self._save(self._object)
        # The state before position p has seen only the first p - 1 tokens. So accepted drafts find theirs still here.
        position, expected = len(output), self._position
        last = min(_common_length(self._output, output) + 1, position)
        self._position = None
        self._saved = {at: state for at, state in self._saved.items() if not at or last - _UNDO_DEPTH <= at <= last}
        self._output = output
        if not expected == last == position:
            start = max(at for at, state in self._saved.items() if not at or state.is_whole)
            self._object, self._saved[start] = self._load(self._saved[start])
            if start < position:
                self._replay(start, output, like)
        return self._saved[position]

    def _replay(self, start: int, output: list[int], like: torch.Tensor) -> None:
        """Make the calls from `start` on. A twin gets other logits, and must come to the same state."""
        state = self._saved[start]
        twin, twin_state = self._load(state)
        stand_ins = StandIns(like, (*self.vocabulary.eos_token_ids, *state.integers()))
        # No stand-in may happen to set off what real logits did, so a replay must first repeat those changes.
        for change in list(self.prepared.changes):
            tried = self._try(change.before.load(), change.before, change.prompt, change.output[:], stand_ins.row(0))
            _require_equal(tried, change.after)
        prompt = self.prompt_ids
        for position in range(start, len(output)):
            before = state
            self._call(self._object, prompt, output[:position], stand_ins.sure_of(output[position]))
            state = self._save(self._object, before)
            twin_state = self._try(twin, twin_state, prompt, output[:position], stand_ins.row(position))
            _require_equal(twin_state, state)
            if before.is_whole and position in (start, len(output) - 1):
                for row in map(stand_ins.row, range(len(stand_ins))):
                    _require_equal(self._try(before.load(), before, prompt, output[:position], row), state)
            if len(output) - position <= _UNDO_DEPTH:
                self._saved[position + 1] = state

    def _try(
        self, target: Any, state: SavedState, prompt: Sequence[int], output: list[int], logits: torch.Tensor
    ) -> SavedState:
        """The state that a call leaves in `target`, which is now in `state`."""
        with suppress(Exception):  # it need not accept every made-up row
            self._call(target, prompt, output, logits)
        return self._save(target, state)

    def _save(self, target: Any, earlier: SavedState | None = None) -> SavedState:
        return SavedState(target, self.vocabulary.tokenizer, earlier)

    def _load(self, state: SavedState) -> tuple[Any, SavedState]:
        """An object and its state. Only the first state is ever loaded when it is not whole."""
        if state.is_whole:
            return state.load(), state
        fresh = self._fresh()
        return fresh, self._save(fresh)


def _require_equal(first: SavedState, second: SavedState) -> None:
    if not first.equals(second):
        raise RuntimeError(_CANNOT_REPLAY)


def duplicate(original: Any, shared: Iterable[Any] = ()) -> Any:
    """A deep copy that shares tokenizers, models and `shared`."""
    heavy = [value for value in getattr(original, "__dict__", {}).values() if is_heavy(value)]
    return copy.deepcopy(original, {id(value): value for value in (*heavy, *shared)})


def _common_length(first: list[int], second: list[int]) -> int:
    shorter = min(len(first), len(second))
    if first[:shorter] == second[:shorter]:
        return shorter
    return next(index for index in range(shorter) if first[index] != second[index])
