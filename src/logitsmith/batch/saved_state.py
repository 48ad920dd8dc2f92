"""A copy of everything that someone else's object holds, to compare with a later one or to go back to."""

from __future__ import annotations

import copy
import copyreg
import io
import pickle
import threading
import types
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

# A longer container shares its items with its copies. Otherwise a table of the vocabulary would slow every step.
_TABLE_LENGTH = 1000
_CONTAINERS = (list, dict, set, deque)
_PLAIN = {type(None), bool, int, float, tuple, frozenset, *_CONTAINERS}
_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)
_SHARED = (str, bytes, *_CODE, io.IOBase, weakref.ref, type(threading.Lock()), type(threading.RLock()))


def is_heavy(value: Any) -> bool:
    """Whether it is a tokenizer or a model, which sequences share."""
    return hasattr(value, "get_vocab") or hasattr(value, "state_dict")


class SavedState:
    """The object's structure as a pickle, with arrays, long containers and whatever is shared kept beside it.

    A part that equals the one in `earlier` is not copied again, so many saved states hold a constant table once.
    """

    def __init__(self, root: Any, tokenizer: Any, earlier: SavedState | None = None) -> None:
        file = io.BytesIO()
        pickler = _Pickler(file, root, tokenizer, earlier.parts if earlier else [])
        pickler.dump(root)
        self.structure, self.numbers = file.getvalue(), pickler.numbers
        self.parts: list[tuple[Any, bool]] = pickler.parts
        self.is_whole = pickler.is_whole  # False if it holds something that cannot be copied, such as a native parser

    def load(self) -> Any:
        """A new object in this state."""
        parts = [_copied(part) if is_mutable else part for part, is_mutable in self.parts]
        return _Unpickler(self.structure, parts).load()

    def equals(self, other: SavedState) -> bool:
        return self.structure == other.structure and all(
            _equal(ours, theirs) for (ours, _), (theirs, _) in zip(self.parts, other.parts, strict=True)
        )

    def integers(self) -> Iterator[int]:
        """The integers that it holds, outside long containers and arrays."""
        yield from self.numbers
        for part, _ in self.parts:
            if _is_array(part) and np.prod(part.shape) <= _TABLE_LENGTH:
                yield from (value for value in part.reshape(-1).tolist() if type(value) is int)


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, root: Any, tokenizer: Any, earlier: list[tuple[Any, bool]]) -> None:
        super().__init__(file, pickle.DEFAULT_PROTOCOL)
        self._root, self._tokenizer, self._earlier = root, tokenizer, earlier
        self._seen: dict[int, tuple[int, Any]] = {}  # the value is held too, so that its id is not used again
        self.parts: list[tuple[Any, bool]] = []  # each with whether it is mutable, and so a copy
        self.numbers: list[int] = []
        self.is_whole = True

    def persistent_id(self, value: Any) -> int | None:
        """The value's index in `parts`, or None to pickle it."""
        if type(value) is int:
            self.numbers.append(value)
        is_long = isinstance(value, (*_CONTAINERS, tuple, frozenset)) and len(value) > _TABLE_LENGTH
        if type(value) in _PLAIN and not is_long:
            return None
        # Strings are parts too: pickle writes equal ones differently when they are the same object.
        if isinstance(value, _SHARED) or value is self._tokenizer or (value is not self._root and is_heavy(value)):
            return self._add(value, False)
        if is_long or _is_array(value):
            if id(value) not in self._seen:
                self._seen[id(value)] = self._add(self._copy_of(value), True), value
            return self._seen[id(value)][0]
        try:
            is_global = type(value) not in copyreg.dispatch_table and isinstance(value.__reduce_ex__(4), str)
        except Exception:  # an object may refuse to be pickled in any way
            self.is_whole = False
            return self._add(None, False)
        return self._add(value, False) if is_global else None

    def _copy_of(self, value: Any) -> Any:
        if len(self.parts) < len(self._earlier):
            part, is_mutable = self._earlier[len(self.parts)]
            if is_mutable and _equal(part, value):
                return part
        return _copied(value)

    def _add(self, part: Any, is_mutable: bool) -> int:
        self.parts.append((part, is_mutable))
        return len(self.parts) - 1


class _Unpickler(pickle.Unpickler):
    def __init__(self, structure: bytes, parts: list[Any]) -> None:
        super().__init__(io.BytesIO(structure))
        self._parts = parts

    def persistent_load(self, index: int) -> Any:
        return self._parts[index]


def _is_array(value: Any) -> bool:
    import torch

    return isinstance(value, torch.Tensor | np.ndarray)


def _copied(part: Any) -> Any:
    import torch

    return part.detach().clone() if isinstance(part, torch.Tensor) else copy.copy(part)


def _equal(ours: Any, theirs: Any) -> bool:
    if ours is theirs or type(ours) is not type(theirs):
        return ours is theirs
    if not _is_array(ours):
        with suppress(ValueError, RuntimeError):  # a container of arrays that are not the same objects
            return bool(ours == theirs)
        return False
    if any(getattr(ours, name, None) != getattr(theirs, name, None) for name in ("shape", "dtype", "device")):
        return False
    same = ours == theirs
    return bool(same.all() or (same | ((ours != ours) & (theirs != theirs))).all())  # NaN equals NaN here
