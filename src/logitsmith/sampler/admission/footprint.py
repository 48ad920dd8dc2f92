"""What the cache of preparations needs to know of a value: its identity, and roughly its size."""

import sys
from collections import deque
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

import pydantic
from pydantic_core import to_jsonable_python

from logitsmith.contracts import Vocabulary
from logitsmith.params.turns import to_json
from logitsmith.processors.per_vocabulary import PerVocabulary

_SAMPLE = 16  # items measured in each container
_VISITS = 2000


def spelled_out(config: Any) -> bytes | None:
    """Bytes that only equal configs share, or None if it holds something that cannot be compared.

    A model's own dump will not do: it hides secrets and leaves out excluded fields.
    """
    try:
        return to_json(config, default=_contents).encode()
    except (TypeError, ValueError, RecursionError):
        return None


def _contents(value: Any) -> Any:
    contents: Any
    if isinstance(value, pydantic.BaseModel):
        contents = vars(value), value.__pydantic_extra__, value.__pydantic_private__
    elif hasattr(value, "get_secret_value"):
        contents = value.get_secret_value()
    elif isinstance(value, set | frozenset):
        contents = sorted(value)
    else:
        contents = value.tolist() if hasattr(value, "tolist") else to_jsonable_python(value, bytes_mode="hex")
    return [type(value).__qualname__, contents]


def approximate_bytes(result: Any, vocabulary: Vocabulary) -> int:
    """The memory that a value holds, from a sample of each container. An object with `nbytes` is taken at its word."""
    total, seen = 0.0, {id(vocabulary), *map(id, vars(vocabulary).copy().values())}
    waiting = deque([(result, 1.0)])  # a value, and how many it stands for
    while waiting and len(seen) < _VISITS:
        value, weight = waiting.popleft()
        if id(value) not in seen and not isinstance(value, type | ModuleType | FunctionType | PerVocabulary):
            seen.add(id(value))
            if isinstance(nbytes := getattr(value, "nbytes", None), int):
                total += weight * nbytes
            else:
                total += weight * sys.getsizeof(value)
                waiting += [(part, weight * count) for part, count in _parts(value)]
    return int(total)


def _parts(value: Any) -> list[tuple[Any, float]]:
    if isinstance(value, dict | list | tuple | set | frozenset):
        groups = (value, value.values()) if isinstance(value, dict) else (value,)
        return [(part, max(1, len(value) / _SAMPLE)) for group in groups for part in islice(group, _SAMPLE)]
    names = [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]
    return [(getattr(value, name, None), 1) for name in names]
