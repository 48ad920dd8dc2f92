"""Runs someone else's object, which expects one call for each token, under a sampler that repeats and skips calls."""

from __future__ import annotations

import copy
import sys
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from logitsmith.batch.wrappers.replay import Replay
from logitsmith.batch.wrappers.saved_state import SavedState
from logitsmith.batch.wrappers.stand_ins import StandIns
from logitsmith.batch.wrappers.tables import Tables, is_heavy
from logitsmith.contracts import DenseProcessor, DenseRow
from logitsmith.contracts.history import common_length

if TYPE_CHECKING:
    import torch

_UNDO_DEPTH = 64  # tokens that can be rewound without a replay
_BY_IDENTITY: Any = object.__hash__
_CANNOT_REPLAY = (
    "its state depends on more than the tokens, such as on earlier logits, so it cannot be rebuilt "
    f"after preemption, a restore, tokens that no step drew, or a rewind of over {_UNDO_DEPTH} tokens"
)


@dataclass
class Prototype:
    """What the sequences with one config share: the object that they start from, and what they have learnt of it."""

    original: Any
    triggers: deque[torch.Tensor] = field(default_factory=lambda: deque(maxlen=4))  # logits on which its state changed
    changes_its_tables: bool = False


class Wrapper(DenseProcessor):
    """Each sequence has its own copy of the object, whose state is saved after every call.

    A repeated position starts from the saved state. Positions that had no call are replayed.
    """

    _is_stateless: ClassVar[bool] = False  # known to be, so nothing is saved or replayed
    _judges_by_result: ClassVar[bool] = False  # see `Replay`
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

    def _call(self, target: Any, output: list[int], logits: torch.Tensor) -> Any:
        raise NotImplementedError

    @classmethod
    def apply(cls, logits: torch.Tensor, rows: Sequence[DenseRow]) -> None:
        for values, (processor, history) in zip(logits, rows, strict=True):
            result = processor.run(history.output_ids[:], values)
            if result is not None and result is not values:
                values.copy_(result.reshape(values.shape))

    def run(self, output: list[int], logits: torch.Tensor) -> Any:
        if self._is_stateless:
            return self._call(self._object, output, logits)
        before = self._go_to(output, logits)
        # Logits most often decide where a run of changes starts, so only those are kept for later replays to try.
        given = None if self._is_changing else logits.clone()
        result = self._call(self._object, output[:], logits)
        after = SavedState(self._object, self._shared, before) if self._saved[0].is_whole else before
        self._is_changing = not after.equals(before)
        if self._is_changing and given is not None:
            self.prepared.triggers.append(given)
        self._saved[len(output) + 1], self._position = after, len(output) + 1
        return result

    def _go_to(self, output: list[int], logits: torch.Tensor) -> SavedState:
        """Make `_object` ready for the call that follows `output`, and return its state."""
        if not self._saved:
            self._save_first_state()
        # The state before position p has seen only the first p - 1 tokens. So accepted drafts find theirs still here.
        position, expected = len(output), self._position
        last = min(common_length(self._output, output) + 1, position)
        self._position = None
        self._saved = {at: state for at, state in self._saved.items() if not at or last - _UNDO_DEPTH <= at <= last}
        self._output = output
        if expected == last == position:
            return self._saved[position]
        start = max(at for at, state in self._saved.items() if not at or state.is_whole)
        if self._tables.have_changed():
            return self._start_without_tables(output, logits)
        if start == position:
            self._object = self._load(start)
            return self._saved[position]
        rebuilt = self._replay(start, output, logits)
        if self._tables.have_changed():
            return self._start_without_tables(output, logits)
        if rebuilt is None:
            raise RuntimeError(_CANNOT_REPLAY)
        self._object, self._saved[position] = rebuilt, self._save(rebuilt)
        return self._saved[position]

    def _start_without_tables(self, output: list[int], logits: torch.Tensor) -> SavedState:
        """Every saved state shares the tables, so a change in one has spoilt them all."""
        self.prepared.changes_its_tables = True
        self._start()
        return self._go_to(output, logits)

    def _save_first_state(self) -> None:
        self._tables = Tables() if self.prepared.changes_its_tables else Tables(self._object)
        self._sentinels = _sentinels_of(self._object)  # held, so that their ids are not used again
        self._shared = {id(self.vocabulary.tokenizer), *self._tables.by_id, *map(id, self._sentinels)}
        self._saved[0] = self._save(self._object)
        if not self._saved[0].is_whole:  # the object will be made afresh, with other tables
            self._tables, self._shared = Tables(), self._shared.difference(self._tables.by_id)
            self._saved[0] = self._save(self._object)

    def _replay(self, start: int, output: list[int], logits: torch.Tensor) -> Any:
        """As `Replay.run`."""
        tokens = *self.vocabulary.eos_token_ids, *self._saved[start].integers()
        stand_ins = StandIns(logits, tokens, list(self.prepared.triggers))
        methods = (lambda: self._load(start)), self._call, self._save
        return Replay(start, output, logits, stand_ins, *methods, self._judges_by_result).run()

    def _save(self, target: Any) -> SavedState:
        return SavedState(target, self._shared)

    def _load(self, position: int) -> Any:
        """Only the first state is ever loaded when it is not whole."""
        state = self._saved[position]
        return state.load() if state.is_whole else self._fresh()


def duplicate(original: Any, shared: Iterable[Any] = ()) -> Any:
    """A deep copy that shares tokenizers, models and `shared`."""
    heavy = [value for value in getattr(original, "__dict__", {}).values() if is_heavy(value)]
    return copy.deepcopy(original, {id(value): value for value in (*heavy, *shared)})


def _sentinels_of(target: Any) -> list[Any]:
    """The plain objects among its module's globals. Code may compare one by identity, which a copy would lose."""
    module = vars(sys.modules.get(type(target).__module__, sys))
    return [value for value in module.values() if type(value).__hash__ is _BY_IDENTITY and not callable(value)]
