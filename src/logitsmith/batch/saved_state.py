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

from logitsmith.batch.tables import ATOMS, CONTAINERS, MIN_LENGTH, is_table, items_of

_FEW = 1000  # the most items in which to look for token ids
_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)
_SHARED = (*_CODE, io.IOBase, weakref.ref, type(threading.Lock()), type(threading.RLock()))


def is_heavy(value: Any) -> bool:
    """Whether it is a tokenizer or a model, which sequences share."""
    return hasattr(value, "get_vocab") or hasattr(value, "state_dict")


class SavedState:
    """The object's structure as a pickle, with arrays, flat containers and whatever is shared kept beside it.

    A part that equals the one in `earlier` is not copied again. Without `earlier` the object is taken to be new, and
    the items of its tables to be constant.
    """

    def __init__(self, root: Any, tokenizer: Any, earlier: SavedState | None = None) -> None:
        file = io.BytesIO()
        self.constants: dict[int, Any] = earlier.constants if earlier else {id(tokenizer): tokenizer}
        pickler = _Pickler(file, root, self.constants, earlier.parts if earlier else None)
        pickler.dump(root)
        self.structure, self._numbers = file.getvalue(), pickler.numbers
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
        yield from self._numbers
        for part, _ in self.parts:
            items = part.reshape(-1).tolist() if _is_array(part) and np.prod(part.shape) <= _FEW else part
            if isinstance(items, CONTAINERS) and len(items) <= _FEW:
                yield from (item for item in items_of(items) if type(item) is int)


class _Pickler(pickle.Pickler):
    def __init__(
        self, file: io.BytesIO, root: Any, constants: dict[int, Any], earlier: list[tuple[Any, bool]] | None
    ) -> None:
        super().__init__(file, pickle.DEFAULT_PROTOCOL)
        self._root, self._constants, self._earlier = root, constants, earlier
        self._seen: dict[int, tuple[int, Any]] = {}  # the value is held too, so that its id is not used again
        self._attributes: set[int] = set()  # the ids of objects' own dicts, which are never tables
        self.parts: list[tuple[Any, bool]] = []  # each with whether it is mutable, and so a copy
        self.numbers: list[int] = []
        self.is_whole = True

    def persistent_id(self, value: Any) -> int | None:
        """The value's index in `parts`, or None to pickle it.

        Equal states must give equal pickles. So strings, flat tuples and flat sets are parts: a pickle would show which
        equal ones are the same object, and a set's order.
        """
        kind = type(value)
        if kind is int:
            self.numbers.append(value)
        if kind in ATOMS:
            return self._add(value, False) if kind in (str, bytes) else None
        if id(value) in self._constants:
            return self._add(value, False)
        if kind in (list, dict) and (len(value) < MIN_LENGTH or id(value) in self._attributes):
            return None
        if id(value) in self._seen:
            return self._seen[id(value)][0]
        if isinstance(value, _SHARED) or (value is not self._root and is_heavy(value)):
            return self._add(value, False)
        if (part := self._flat_copy(value)) is not None:
            if not isinstance(value, tuple | frozenset):
                self._seen[id(value)] = len(self.parts), value
            return self._add(part, True)
        if isinstance(value, CONTAINERS):
            return None
        try:
            is_global = type(value) not in copyreg.dispatch_table and isinstance(value.__reduce_ex__(4), str)
        except Exception:  # an object may refuse to be pickled in any way
            self.is_whole = False
            return self._add(None, False)
        if is_global:
            return self._add(value, False)
        self._attributes.add(id(getattr(value, "__dict__", None)))
        return None

    def _flat_copy(self, value: Any) -> Any:
        """A copy of an array, or of a container whose items need no copying. Otherwise None."""
        if not _is_array(value):
            if not isinstance(value, CONTAINERS) or getattr(value, "__dict__", None):
                return None
            if isinstance(value, list | dict | deque) and len(value) < MIN_LENGTH:
                return None
        if self._earlier is not None and len(self.parts) < len(self._earlier):
            part, is_mutable = self._earlier[len(self.parts)]
            if is_mutable and _equal(part, value):
                return part
        if _is_array(value) or ATOMS.issuperset(map(type, items_of(value))):
            return _copied(value)
        nested = {id(item): item for item in items_of(value) if type(item) not in ATOMS}
        if self._earlier is None and is_table(value):
            self._constants |= nested
        return _copied(value) if nested.keys() <= self._constants.keys() else None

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
            if isinstance(ours, dict):  # faster than looking up every key, and order counts
                return [*ours] == [*theirs] and [*ours.values()] == [*theirs.values()]
            return bool(ours == theirs)
        return False
    if any(getattr(ours, name, None) != getattr(theirs, name, None) for name in ("shape", "dtype", "device")):
        return False
    same = ours == theirs
    return bool(same.all() or (same | ((ours != ours) & (theirs != theirs))).all())  # NaN equals NaN here
