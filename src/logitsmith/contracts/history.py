"""A sequence's tokens, as processors see them."""

import operator
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from logitsmith.contracts.records import Records, RecordStore
from logitsmith.params import SamplingParams


class Tokens(Sequence[int]):
    """A live, read-only view of token ids. It compares, slices and concatenates as a list does."""

    __slots__ = ("_ids",)

    def __init__(self, ids: "array[int]") -> None:
        self._ids = ids

    def __len__(self) -> int:
        return len(self._ids)

    @overload
    def __getitem__(self, index: int) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> list[int]: ...
    def __getitem__(self, index: int | slice) -> int | list[int]:
        return self._ids[index].tolist() if isinstance(index, slice) else self._ids[index]

    def __iter__(self) -> Iterator[int]:
        return iter(self._ids)

    def __contains__(self, token_id: object) -> bool:
        return token_id in self._ids

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tokens | list | tuple) and self._ids.tolist() == list(other)

    def __add__(self, other: Sequence[int]) -> list[int]:
        return [*self._ids, *other]

    def __radd__(self, other: Sequence[int]) -> list[int]:
        return [*other, *self._ids]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self._ids, dtype or np.int64)

    def __repr__(self) -> str:
        return repr(self._ids.tolist())


class History:
    """The request's parameters, the prompt, the output so far with this processor's records, and the random stream."""

    __slots__ = ("_draw", "_store", "output_ids", "params", "prompt_ids")

    def __init__(
        self,
        params: SamplingParams,
        prompt_ids: "array[int]",
        output_ids: "array[int]",
        store: RecordStore,
        draw: Callable[[int], float],
    ) -> None:
        self.params = params
        self._store = store
        self.prompt_ids = Tokens(prompt_ids)
        self.output_ids = Tokens(output_ids)
        self._draw = draw  # gives this processor's next random number for a position

    @property
    def records(self) -> Records:
        """What this processor kept for each output token: None where it kept nothing, or no step drew the token."""
        return Records(self._store, self.output_ids)

    @property
    def last_record(self) -> Any:
        """The latest of `records` that is not None, if there is one."""
        return self._store.last()

    def random(self, position: int | None = None) -> float:
        """A number in [0, 1), fixed by the seed, the position, the processor and how many it has drawn in this call.

        `position` is by default that of the next token. Name an earlier one to make a choice that lasts, with no state.
        """
        return self._draw(len(self.output_ids) if position is None else operator.index(position))


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens two lists, or two arrays, share from their start."""
    length = min(len(first), len(second))
    if first[:length] == second[:length]:
        return length
    return int(np.argmax(np.asarray(first[:length]) != np.asarray(second[:length])))
