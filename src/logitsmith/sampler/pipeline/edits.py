"""Holds what the sparse processors of a step ask for."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from logitsmith.contracts import Edits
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

    __slots__ = ("_spans", "bounds", "restricted")

    def __init__(self, vocab_size: int) -> None:
        super().__init__(vocab_size)
        self._spans: list[tuple[int, str, int, int]] = []  # row, processor's name, and where its biases start and end
        self.bounds = [0]  # where the biases of each row that has been run start, and then where the last row's end
        self.restricted: dict[int, RowEdits] = {}  # the rows that have any edit other than a bias

    def run(self, row: int, instances: Iterable[ProcessorInstance], notes: Notes) -> None:
        """Call each processor's `edit`. Rows must come in ascending order."""
        try:
            for instance in instances:
                self._source, start = instance.name, len(self._tokens)
                instance.edit(self, notes)
                self._spans.append((row, instance.name, start, len(self._tokens)))
        finally:
            self.bounds.append(len(self._tokens))
            if self._masks or self._forced or self._preferred or self._settings:
                self.restricted[row] = RowEdits(self._masks, self._forced, self._preferred, self._settings)
                self._masks, self._forced, self._preferred, self._settings = [], [], [], []

    def bias_arrays(self) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        """All rows' token ids and values, with no copy. No edit may follow this."""
        return np.frombuffer(self._tokens, np.int32), np.frombuffer(self._values, np.float32)

    def of_row(self, row: int) -> RowEdits:
        """Few steps need a row's biases by name, so they are picked out only here."""
        spans = self._spans[bisect_left(self._spans, (row,)) : bisect_left(self._spans, (row + 1,))]
        biases = [
            (name, np.asarray(self._tokens[start:end]), np.asarray(self._values[start:end]))
            for _, name, start, end in spans
            if start < end
        ]
        return self.restricted.get(row, RowEdits())._replace(biases=biases)
