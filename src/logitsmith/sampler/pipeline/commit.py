"""Commits drawn tokens to their sequences."""

from collections import deque
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from logitsmith.kernels.backend import Outcome
from logitsmith.kernels.layout import NONE
from logitsmith.kernels.state import State
from logitsmith.sampler.failures import RowFailure
from logitsmith.sampler.sequence import Sequence
from logitsmith.sampler.step import Step

MAX_LAG = 4  # steps by which the host may trail a device


class _InFlight:
    """A committed step whose results are on their way to the host."""

    def __init__(self, step: Step, rows: list[int] | None) -> None:
        self.step, self.rows = step, rows
        device = step.token_ids.device
        arrays = [torch.as_tensor(array) for array in step._outcome]
        # Copied now: a later copy would wait for what the caller queues next.
        if device.type == "cuda":
            self._arrays = [array.to("cpu", non_blocking=True) for array in arrays]
            self._arrival = torch.cuda.current_stream(device).record_event()
        else:
            self._arrays, self._arrival = [array.clone() for array in arrays], None

    def land(self) -> None:
        if self._arrival is not None:
            self._arrival.synchronize()
        self.step._host = Outcome(*(array.cpu().numpy() for array in self._arrays))
        self.step._settle = None
        # The device ended a failed sequence at once, but the host only learns the cause now.
        for row, sequence in enumerate(self.step._gathered.sequences):
            if sequence.error and row not in self.step._gathered.failures:
                self.step._gathered.fail(row, sequence.error)


class Ledger:
    """On the CPU a step is committed at once. On another device it waits until the host next needs the tokens."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._pending: deque[_InFlight] = deque()
        # Told of each step once it is committed, with the rows that took part (None for all). Failed rows hold NONE.
        self.on_commit: Callable[[Step, list[int] | None], None] | None = None

    def commit(self, step: Step, rows: list[int] | None = None) -> None:
        """Commit the step's tokens: those of `rows`, or all."""
        mirror = self._state.mirror
        if not mirror and step.token_ids.is_cpu:
            self._record_or_undo(step, rows)
            return
        if mirror:
            slots = step._gathered.rows.slots
            if rows is not None:
                slots = np.where(np.isin(np.arange(len(slots)), rows), slots, NONE)
            mirror.advance(slots, step.token_ids)
        step._settle = partial(self._settle_through, step)
        self._pending.append(_InFlight(step, rows))

    def before_step(
        self, sequences: list[Sequence], *, may_lag: bool = False, dtype: torch.dtype | None = None
    ) -> None:
        """Bring the host as far up to date as a step over these sequences, with logits of that dtype, needs.

        `may_lag` says that nothing but the back end's `sample` and the sequences' own processors will read state.
        """
        if self._pending:
            self.settle(MAX_LAG - 1 if may_lag and self._device_suffices(sequences, dtype) else 0)

    def settle(self, lag: int = 0) -> None:
        """Bring the host up to date, but for the last `lag` steps."""
        while len(self._pending) > lag:
            self._pending[0].land()  # the wait may be interrupted, and the step must not be lost
            oldest = self._pending.popleft()
            self._record(oldest.step, oldest.rows)

    def _settle_through(self, step: Step) -> None:
        """Reading one step does not wait for those that were queued after it."""
        while step._settle:
            self.settle(len(self._pending) - 1)

    def _device_suffices(self, sequences: list[Sequence], dtype: torch.dtype | None) -> bool:
        mirror = self._state.mirror
        if not mirror or any(sequence.attached or sequence.follows for sequence in sequences):
            return False
        return mirror.suffices(np.array([sequence.slot for sequence in sequences], np.int64), dtype)

    def _record(self, step: Step, rows: list[int] | None) -> None:
        """The caller already has the step's tokens, so a commit that is cut short cannot be undone: its rows fail."""
        try:
            self._append(step, rows, self._tally(step, rows))
        except BaseException as error:
            for row, sequence in enumerate(step._gathered.sequences):
                if rows is None or row in rows:
                    sequence.fail(self._state, f"the commit of a token was ended by {type(error).__name__}")
            raise
        if self.on_commit:
            self.on_commit(step, rows)

    def _record_or_undo(self, step: Step, rows: list[int] | None) -> None:
        """A caller who is interrupted never gets the step, so none of its tokens may stay."""
        tallied = 0
        try:
            tokens, tallied = self._tally(step, rows), 1
            self._append(step, rows, tokens)
        except BaseException:
            self._undo(step, rows, tallied)
            raise
        if self.on_commit:
            self.on_commit(step, rows)

    def _undo(self, step: Step, rows: list[int] | None, tallied: int) -> None:
        for row, (sequence, token) in enumerate(zip(step._gathered.sequences, step.token_ids.tolist(), strict=True)):
            if token != NONE and not sequence.error and (rows is None or row in rows):
                position = int(self._state.slots[sequence.slot]["position"])
                sequence.restore(self._state, min(len(sequence.output), position - tallied))

    def _tally(self, step: Step, rows: list[int] | None) -> list[int]:
        gathered, tokens = step._gathered, np.asarray(step._on_host().tokens)
        if rows is None:
            self._state.catch_up(gathered.rows.slots, tokens)
        else:
            self._state.catch_up(gathered.rows.slots[rows], tokens[rows])
        return list(tokens.tolist())

    def _append(self, step: Step, rows: list[int] | None, tokens: list[int]) -> None:
        sequences = step._gathered.sequences
        for row in range(len(tokens)) if rows is None else rows:
            sequence, token = sequences[row], tokens[row]
            if token == NONE:
                sequence.fail(self._state, step._cause(row))
                continue
            sequence.output.append(token)
            if sequence.follows:
                self._follow(step, row)

    def _follow(self, step: Step, row: int) -> None:
        sequence = step._gathered.sequences[row]
        try:
            sequence.follow(self._state, step._gathered.notes.setdefault(row, {}))
        except RowFailure as failure:
            sequence.output.pop()
            sequence.fail(self._state, failure)
            with torch.inference_mode():  # the step's tensors may have been made in this mode
                step._void(row, str(failure))
