"""Holds what the sparse processors of a step ask for."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from logitsmith.contracts import Edits
from logitsmith.contracts.edits import ByRow
from logitsmith.kernels import bitmask
from logitsmith.sampler.instance import Notes, ProcessorInstance


class RowEdits(NamedTuple):
    """One row's edits. Each starts with the name of the processor that asked for it."""

    masks: Sequence[tuple[str, bitmask.Mask]] = ()
    forced: Sequence[tuple[str, int]] = ()
    preferred: Sequence[tuple[str, int]] = ()
    settings: Sequence[tuple[str, dict[str, Any]]] = ()
    biases: Sequence[tuple[str, NDArray[np.int32], NDArray[np.float32]]] = ()  # token ids and values


class StepEdits(Edits):
    """The one `Edits` that every row's processors are given in turn, so that the kernel can read its arrays."""

    __slots__ = ("_calls",)

    def __init__(self, vocab_size: int) -> None:
        super().__init__(vocab_size)
        self._calls: list[tuple[int, str, int]] = []  # the row, the processor's name, and where its biases start

    def run(self, row: int, instances: Iterable[ProcessorInstance], notes: Notes) -> tuple[int, int]:
        """Call each processor's `edit`. Returns where the row's biases start and end. Rows come in ascending order."""
        self._row = row
        start = end = len(self._tokens)
        for instance in instances:
            self._source = name = instance.name
            self._calls.append((row, name, end))
            instance.edit(self, notes)
            end = len(self._tokens)
        return start, end

    def bias_arrays(self) -> tuple[NDArray[np.int32], NDArray[np.float32]] | None:
        """All rows' token ids and values, with no copy, if there are any. No edit may follow this."""
        if not self._tokens:
            return None
        return np.frombuffer(self._tokens, np.int32), np.frombuffer(self._values, np.float32)

    def joint_masks(self) -> dict[int, bitmask.Mask]:
        """What all its masks allow, for each row that has any."""
        joint = {}
        for row, masks in self._masks.items():
            joint[row] = masks[0][1]
            for _, mask in masks[1:]:
                joint[row] = joint[row] & mask
        return joint

    def rows_naming_a_token(self) -> list[int]:
        """Those with a forced or a preferred one."""
        return sorted({*self._forced, *self._preferred})

    @property
    def settings(self) -> ByRow[dict[str, Any]]:
        return self._settings

    def of_row(self, row: int) -> RowEdits:
        """Few steps need a row's biases by name, so they are picked out only here."""
        calls, biases = self._calls, []
        for at in range(bisect_left(calls, (row,)), bisect_left(calls, (row + 1,))):
            _, name, start = calls[at]
            end = calls[at + 1][2] if at + 1 < len(calls) else len(self._tokens)
            if start < end:
                biases.append((name, np.asarray(self._tokens[start:end]), np.asarray(self._values[start:end])))
        masks, forced, preferred = self._masks.get(row, ()), self._forced.get(row, ()), self._preferred.get(row, ())
        return RowEdits(masks, forced, preferred, self._settings.get(row, ()), biases)
