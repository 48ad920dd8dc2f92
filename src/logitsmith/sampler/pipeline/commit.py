"""How tokens join a sequence, and the guard against an interrupt while they do. Plain steps use `backlog` instead."""

from collections.abc import Mapping
from collections.abc import Sequence as Tokens

import numpy as np
from numpy.typing import NDArray

from logitsmith.kernels.layout import NONE
from logitsmith.kernels.state import State
from logitsmith.sampler.instance import Notes
from logitsmith.sampler.sequence import Sequence


def commit_tokens(
    state: State,
    sequences: list[Sequence],
    slots: NDArray[np.int64],
    tokens: NDArray[np.int64],
    notes: dict[int, Notes],
    *,
    keep_mirror: bool = False,
) -> dict[int, str]:
    """Append one token to each sequence; a token of NONE is skipped. `keep_mirror` is as for `State.tally`.

    If a processor's `accept` raises, its sequence fails without the token. Returns each such cause, by index.
    """
    state.tally(slots, tokens, keep_mirror=keep_mirror)
    errors = {}
    for index, (sequence, token) in enumerate(zip(sequences, tokens.tolist(), strict=True)):
        if token != NONE:
            sequence.output.append(token)
            if sequence.needs_after_append:
                sequence.after_append(notes.setdefault(index, {}))
                if sequence.error:
                    errors[index] = sequence.error
    return errors


def commit_lists(state: State, tokens: Mapping[Sequence, Tokens[int]]) -> None:
    """Append any number of tokens to each sequence that has not failed, one position at a time."""
    sequences, position = list(tokens), 0
    while sequences := [each for each in sequences if position < len(tokens[each]) and not each.error]:
        slots = np.array([each.slot for each in sequences])
        commit_tokens(state, sequences, slots, np.array([tokens[each][position] for each in sequences]), {})
        position += 1


class UndoOnInterrupt:
    """If the `with` block raises, as on Ctrl-C, each sequence gets its output back and is rebuilt from that.

    The block may drop the last `dropping` tokens of an output, and append any.
    """

    __slots__ = ("_dropped", "_dropping", "_lengths", "_observed", "_sequences")

    def __init__(self, sequences: list[Sequence], dropping: int = 0) -> None:
        self._sequences, self._dropping = sequences, dropping
        self._lengths = [NONE if each.error else len(each.output) for each in sequences]
        if dropping:
            self._dropped = {each: each.output[-dropping:] for each in sequences}
            self._observed = {each: each.observations.save(each.output) for each in sequences if each.observations}

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            return
        for sequence, length in zip(self._sequences, self._lengths, strict=True):
            if length != NONE:
                del sequence.output[length - self._dropping :]
                if self._dropping:
                    sequence.output.extend(self._dropped[sequence])
                    if sequence.observations:
                        sequence.observations.resume(self._observed[sequence], sequence.output)
                sequence.rebuild()
