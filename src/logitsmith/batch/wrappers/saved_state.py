"""A copy of everything that someone else's object holds, to compare with a later one or to go back to."""

from __future__ import annotations

import copy
import copyreg
import io
import pickle
from collections import deque
from collections.abc import Container, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from logitsmith.batch.wrappers.tables import ATOMS, CONTAINERS, is_array, is_code_or_handle, is_heavy, items_of

_SHORT = 32  # a shorter container is quicker to pickle than to look through
_FEW = 1000  # the most items in which to look for token ids


class SavedState:
    """The object's structure as a pickle, with arrays, flat containers and whatever is shared kept beside it.

    `shared` has the ids of objects that are not copied. A part that equals the one in `earlier` is not copied again.
    """

    def __init__(self, root: Any, shared: Container[int] = (), earlier: SavedState | None = None) -> None:
        file = io.BytesIO()
        pickler = _Pickler(file, root, shared, earlier.parts if earlier else [])
        pickler.dump(root)
        self.structure, self._numbers = file.getvalue(), pickler.numbers
        self.parts: list[tuple[Any, bool]] = pickler.parts
        # False if it cannot be loaded: it holds a native parser, say, or two views of one array.
        self.is_whole = pickler.is_whole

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
            items = part.reshape(-1).tolist() if _is_dense(part) and np.prod(part.shape) <= _FEW else part
            if isinstance(items, CONTAINERS) and len(items) <= _FEW:
                yield from (item for item in items_of(items) if type(item) is int)


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, root: Any, shared: Container[int], earlier: list[tuple[Any, bool]]) -> None:
        super().__init__(file, pickle.DEFAULT_PROTOCOL)
        self._root, self._shared, self._earlier = root, shared, earlier
        self._seen: dict[int, tuple[int, Any]] = {}  # the value is held too, so that its id is not used again
        self._arrays: dict[int, Any] = {}  # by the memory that each is a view of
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
        is_shared = id(value) in self._shared
        if kind in (list, dict) and len(value) < _SHORT and not is_shared:
            return None
        if id(value) in self._seen:
            return self._seen[id(value)][0]
        if kind not in CONTAINERS and (memory := _memory_of(value)):
            self.is_whole &= self._arrays.setdefault(memory, value) is value
        if is_shared or is_code_or_handle(value) or (value is not self._root and is_heavy(value)):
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
        return self._add(value, False) if is_global else None

    def _flat_copy(self, value: Any) -> Any:
        """A copy of an array, or of a container whose items need no copying. Otherwise None."""
        is_container = isinstance(value, CONTAINERS)
        if not is_container and not is_array(value):
            return None
        is_short = isinstance(value, list | dict | deque) and len(value) < _SHORT
        if is_container and (is_short or getattr(value, "__dict__", None)):
            return None
        if len(self.parts) < len(self._earlier):
            part, is_mutable = self._earlier[len(self.parts)]
            if is_mutable and _equal(part, value):
                return part
        return _copied(value) if not is_container or self._is_flat(value) else None

    def _is_flat(self, container: Any) -> bool:
        if ATOMS.issuperset(map(type, items_of(container))):  # the usual case, with no Python for each item
            return True
        return all(type(item) in ATOMS or id(item) in self._shared for item in items_of(container))

    def _add(self, part: Any, is_mutable: bool) -> int:
        self.parts.append((part, is_mutable))
        return len(self.parts) - 1


class _Unpickler(pickle.Unpickler):
    def __init__(self, structure: bytes, parts: list[Any]) -> None:
        super().__init__(io.BytesIO(structure))
        self._parts = parts

    def persistent_load(self, index: int) -> Any:
        return self._parts[index]


def _is_dense(value: Any) -> bool:
    import torch

    return isinstance(value, np.ndarray) or (isinstance(value, torch.Tensor) and value.layout == torch.strided)


def _memory_of(value: Any) -> int:
    """The same number for all views of one array, and 0 for anything else."""
    if isinstance(value, np.ndarray):
        return id(value if value.base is None else value.base)
    return value.untyped_storage().data_ptr() if _is_dense(value) else 0


def _copied(part: Any) -> Any:
    import torch

    return part.detach().clone() if isinstance(part, torch.Tensor) else copy.copy(part)


def _equal(ours: Any, theirs: Any) -> bool:
    if ours is theirs or type(ours) is not type(theirs):
        return ours is theirs
    if not is_array(ours):
        with suppress(ValueError, RuntimeError):  # a container of arrays that are not the same objects
            if isinstance(ours, dict):  # faster than looking up every key, and order counts
                return [*ours] == [*theirs] and [*ours.values()] == [*theirs.values()]
            return bool(ours == theirs)
        return False
    if any(getattr(ours, name, None) != getattr(theirs, name, None) for name in ("shape", "dtype", "device", "layout")):
        return False
    if not _is_dense(ours):
        ours, theirs = ours.to_sparse_coo().coalesce(), theirs.to_sparse_coo().coalesce()
        return _equal(ours.indices(), theirs.indices()) and _equal(ours.values(), theirs.values())
    same = ours == theirs
    return bool(same.all() or (same | ((ours != ours) & (theirs != theirs))).all())  # NaN equals NaN here
