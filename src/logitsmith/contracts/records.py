"""Records: the small values that a processor keeps, one for each output token."""

import json
import math
from array import array
from collections.abc import Sequence, Sized
from dataclasses import dataclass, field
from typing import Any, Self, overload

import numpy as np
from numpy.typing import DTypeLike, NDArray

from logitsmith.params import limits
from logitsmith.params.types import plain_json

Packed = float | int | str | None  # a number as it is, and any other value as its JSON text

_NOTHING, _FLOAT, _INTEGER, _TEXT = range(4)
_EXACT_INTEGERS = 2**53  # what a float64 holds


def pack(value: Any) -> Packed:
    """A value that later changes cannot reach. Raises ValueError unless it is JSON data within the limit."""
    if type(value) is not float and hasattr(value, "tolist"):
        value = value.tolist()
    if value is None or (type(value) is float and math.isfinite(value)):
        return value
    if type(value) is int and abs(value) <= _EXACT_INTEGERS:
        return value
    try:
        return json.dumps(plain_json(value, limits.MAX_RECORD_BYTES), ensure_ascii=False, separators=(",", ":"))
    except ValueError as error:
        raise ValueError(f"a record {error}") from None


def unpack(packed: Packed) -> Any:
    return json.loads(packed) if isinstance(packed, str) else packed


@dataclass(slots=True)
class RecordStore:
    """One processor's records, in 9 bytes for a number. It ends at the last position that has a record."""

    kinds: bytearray = field(default_factory=bytearray)
    numbers: "array[float]" = field(default_factory=lambda: array("d"))  # for a text, its index in `texts`
    texts: list[str] = field(default_factory=list)

    def put(self, position: int, record: float | int | str) -> None:
        """Store the record of a position past the end."""
        if gap := position - len(self.kinds):
            self.kinds += bytes(gap)
            self.numbers += array("d", [0.0]) * gap
        if isinstance(record, float):
            kind, number = _FLOAT, record
        elif isinstance(record, int):
            kind, number = _INTEGER, record
        else:
            kind, number = _TEXT, len(self.texts)
            self.texts.append(record)
        self.numbers.append(number)
        self.kinds.append(kind)

    def get(self, position: int) -> Any:
        kind = self.kinds[position] if 0 <= position < len(self.kinds) else _NOTHING
        if kind == _NOTHING:
            return None
        number = self.numbers[position]
        if kind == _TEXT:
            return json.loads(self.texts[int(number)])
        return int(number) if kind == _INTEGER else number

    def as_floats(self, length: int) -> NDArray[np.float64]:
        """NaN where there is no record. Every record must be a number."""
        values = np.full(length, np.nan)
        values[: len(self.numbers)] = self.numbers
        if _NOTHING in self.kinds:
            values[np.flatnonzero(np.array(self.kinds) == _NOTHING)] = np.nan
        return values

    def last(self) -> Any:
        if self.kinds and self.kinds[-1] == _FLOAT:  # a feedback rule reads its number twice in every step
            return self.numbers[-1]
        return self.get(len(self.kinds) - 1)

    def cut(self, length: int) -> None:
        """Keep the records of the first `length` positions."""
        if (first_text := self.kinds.find(_TEXT, length)) >= 0:
            del self.texts[int(self.numbers[first_text]) :]
        length = min(length, len(self.kinds))
        while length and self.kinds[length - 1] == _NOTHING:
            length -= 1
        del self.kinds[length:], self.numbers[length:]

    def copy(self) -> Self:
        return type(self)(self.kinds[:], self.numbers[:], self.texts[:])


class Records(Sequence[Any]):
    """A live, read-only view with one item for each output token. It compares and slices as a list does."""

    __slots__ = ("_output", "_store")

    def __init__(self, store: RecordStore, output: Sized) -> None:
        self._store, self._output = store, output

    def __len__(self) -> int:
        return len(self._output)

    @overload
    def __getitem__(self, index: int) -> Any: ...
    @overload
    def __getitem__(self, index: slice) -> list[Any]: ...
    def __getitem__(self, index: int | slice) -> Any:
        positions = range(len(self._output))[index]
        return list(map(self._store.get, positions)) if isinstance(positions, range) else self._store.get(positions)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        """What NumPy would make of the list, without making the list if it can."""
        if dtype == np.float64 and not self._store.texts:
            return self._store.as_floats(len(self))
        return np.array(self[:], dtype)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Records | list | tuple) and self[:] == list(other)

    def __repr__(self) -> str:
        return repr(self[:])
