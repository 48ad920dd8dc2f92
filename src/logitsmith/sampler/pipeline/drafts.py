"""Draft rows: a request's rows are taken one depth at a time, with its drafts committed for just that long."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from logitsmith.kernels.layout import NONE
from logitsmith.kernels.state import State
from logitsmith.sampler.failures import RowFailure
from logitsmith.sampler.pipeline.inputs import Gathered
from logitsmith.sampler.sequence import Sequence

_Arrays = TypeVar("_Arrays", bound=tuple)  # type: ignore[type-arg]


class Drafts:
    """The rows of a step in which some requests own one row more than they have drafts."""

    def __init__(self, sequences: list[Sequence], drafts: dict[Sequence, list[int]]) -> None:
        self._drafts = drafts
        owned = [(sequence, depth) for sequence in sequences for depth in range(len(drafts.get(sequence, ())) + 1)]
        self.sequences = [sequence for sequence, _ in owned]  # one for each row
        self._depths = [depth for _, depth in owned]
        self.plain_rows = [row for row, sequence in enumerate(self.sequences) if sequence not in drafts]

    def evaluate(self, state: State, run: Callable[[Gathered], _Arrays]) -> tuple[Gathered, _Arrays]:
        """Call `run` for each depth with the other rows skipped, and join the per-row arrays that it returns."""
        lengths = {sequence: len(sequence.output) for sequence in self._drafts}
        broken: dict[Sequence, RowFailure] = {}  # those whose processors refused a draft
        try:
            result = _joined(self._rounds(state, broken), run)
            for sequence, length in lengths.items():
                try:
                    sequence.truncate(state, len(sequence.output) - length, rebuild=sequence in broken)
                except RowFailure as failure:
                    sequence.fail(state, failure)
        except BaseException:
            for sequence, length in lengths.items():
                sequence.restore(state, length)
            raise
        return result

    def _rounds(self, state: State, broken: dict[Sequence, RowFailure]) -> Iterator[tuple[list[int], Gathered]]:
        for depth in range(max(self._depths) + 1):
            rows = [row for row, row_depth in enumerate(self._depths) if row_depth == depth]
            gathered = Gathered(self.sequences)
            gathered.rows.slots[[row for row, other in enumerate(self._depths) if other != depth]] = NONE
            for row in rows if depth else ():
                sequence = self.sequences[row]
                if not sequence.error and sequence not in broken:
                    try:
                        sequence.append(state, self._drafts[sequence][depth - 1], {})
                    except RowFailure as failure:
                        broken[sequence] = failure
                if sequence in broken:
                    gathered.fail(row, broken[sequence])
            yield rows, gathered


def _joined(
    rounds: Iterator[tuple[list[int], Gathered]], run: Callable[[Gathered], _Arrays]
) -> tuple[Gathered, _Arrays]:
    _, whole = next(rounds)
    arrays = run(whole)
    for rows, part in rounds:
        for joined, values in zip(arrays, run(part), strict=True):
            joined[rows] = values[rows]
        whole.failures |= part.failures
        whole.notes |= part.notes
        whole.edits |= part.edits
    return whole, arrays
