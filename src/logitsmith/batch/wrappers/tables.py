"""The large data that someone else's object is built with. Copying it at every step would cost more than the step."""

import functools
import io
import operator
import pickle
import threading
import types
import weakref
import zlib
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np

ATOMS = frozenset({type(None), bool, int, float, str, bytes})
CONTAINERS = (list, tuple, dict, set, frozenset, deque)
_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)
_HANDLES = (io.IOBase, weakref.ref, type(threading.Lock()), type(threading.RLock()))
_MIN_OBJECTS = 256  # inside a container, at any depth
_MIN_ELEMENTS = 2**20  # in an array


class Tables:
    """Saved states share these objects. That is right only while `have_changed` is False."""

    def __init__(self, root: Any = None) -> None:
        self.by_id = _find(root)
        self._contents, self._checksums = self._read()

    def have_changed(self) -> bool:
        contents, checksums = self._read()
        is_same = len(contents) == len(self._contents) and all(map(operator.is_, contents, self._contents))
        return not is_same or checksums != self._checksums

    def _read(self) -> tuple[list[Any], list[int]]:
        """Each object that has items, followed by those, and a checksum of each other one."""
        contents: list[Any] = []
        checksums = []
        for value in self.by_id.values():
            if _has_items(value):
                contents += (value, *items_of(value))
            else:
                with suppress(Exception):  # an object may refuse to be pickled in any way
                    checksums.append(zlib.crc32(pickle.dumps(value)))
        return contents, checksums


def is_heavy(value: Any) -> bool:
    """Whether it is a tokenizer or a model, which sequences share."""
    return hasattr(value, "get_vocab") or hasattr(value, "state_dict")


def is_code_or_handle(value: Any) -> bool:
    return isinstance(value, _CODE + _HANDLES)


def is_array(value: Any) -> bool:
    import torch

    return isinstance(value, torch.Tensor | np.ndarray)


def items_of(value: Any) -> Iterable[Any]:
    """A container's members, or an object's attributes."""
    if isinstance(value, CONTAINERS):
        return chain(value, value.values()) if isinstance(value, dict) else value
    if isinstance(value, types.MethodType):
        return [value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    return getattr(value, "__dict__", {}).values()


def _has_items(value: Any) -> bool:
    return isinstance(value, CONTAINERS) or (hasattr(value, "__dict__") and not is_array(value))


def _members(value: Any) -> list[Any]:
    """The items that a copy would copy too."""
    items = (item for item in items_of(value) if type(item) not in ATOMS)
    return [item for item in items if type(item) in CONTAINERS or not (is_code_or_handle(item) or is_heavy(item))]


def _find(root: Any) -> dict[int, Any]:
    """Large arrays, and all that large containers hold. Such a container is itself saved, since that is quick."""
    tables: dict[int, Any] = {}
    waiting, seen = _members(root), {id(root)}
    while waiting:
        if id(value := waiting.pop()) in seen or id(value) in tables:
            continue
        seen.add(id(value))
        if is_array(value):
            if np.prod(value.shape) > _MIN_ELEMENTS:
                tables[id(value)] = value
        elif isinstance(value, CONTAINERS) and len(inside := _all_inside(value)) > _MIN_OBJECTS:
            tables |= inside
        else:
            waiting += _members(value)
    return {} if id(root) in tables else tables


def _all_inside(container: Any) -> dict[int, Any]:
    inside, waiting = {}, _members(container)
    while waiting:
        if id(value := waiting.pop()) not in inside:
            inside[id(value)] = value
            waiting += _members(value)
    return inside
