"""Refusing a huge value cheaply. By default pydantic builds an error for every bad item and key, under the GIL."""

import functools
import itertools
from collections.abc import Callable, Collection, Mapping, Sized
from dataclasses import dataclass
from typing import Annotated, Any, get_origin

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, GetCoreSchemaHandler, WrapValidator
from pydantic_core import PydanticKnownError

from logitsmith.params.errors import MOST_FAULTS, UnknownField
from logitsmith.params.turns import give_way, slices

_LONG = 2**16  # items
_PART = 2**12  # entries of a dict: a few milliseconds


@dataclass(frozen=True, kw_only=True)
class Items:
    """Annotates a tuple or dict, which is then counted before its items are checked, and refused at the first bad one.

    A tuple may be given as an array, and a tuple of one string as that string.
    """

    least: int | None = None
    most: int

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> Any:
        bounds = Field(min_length=self.least, max_length=self.most, fail_fast=True)
        if get_origin(source) is tuple:
            steps: list[Any] = [BeforeValidator(_in_slices), BeforeValidator(self._counted), BeforeValidator(_listed)]
        else:
            steps = [WrapValidator(_part_by_part), BeforeValidator(self._counted)]
        return handler.generate_schema(Annotated[source, bounds, *steps])  # the last runs first

    def _counted(self, value: Any) -> Any:
        if isinstance(value, Sized) and not isinstance(value, str) and len(value) > self.most:
            lengths = {"field_type": "List", "max_length": self.most, "actual_length": len(value)}
            raise PydanticKnownError("too_long", lengths)
        give_way()
        return value


def _after_giving_way(key: str) -> str:
    give_way()
    return key


# pydantic would copy a plain `dict[str, Any]` in one call, however many keys it has.
JsonObject = dict[Annotated[str, AfterValidator(_after_giving_way)], Any]


def limit_unknown_keys(given: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """For a model that refuses unknown keys: the known ones, and one more unknown one than a refusal lists."""
    kept, unknown = {}, 0
    for key, value in given.items():
        if key in known:
            kept[key] = value
        elif unknown <= MOST_FAULTS:
            kept[key] = value if isinstance(value, UnknownField) else UnknownField(value, known)
            unknown += 1
    return kept


def holds_more_items(value: Any, most: int) -> bool:
    """Whether nested lists and mappings hold more than `most` items in all. No more than that many are looked at."""
    waiting, count = [value], 0
    while waiting:
        node = waiting.pop()
        if isinstance(node, list | tuple | Mapping):
            count += len(node)
            if count > most:
                return True
            waiting += node.values() if isinstance(node, Mapping) else node
    return False


@functools.lru_cache
def field_keys(model: type[BaseModel]) -> frozenset[str]:
    """The keys under which one of our own models takes its fields."""
    return frozenset(field.alias or name for name, field in model.model_fields.items())


def _in_slices(value: Any) -> Any:
    """A long list as an iterator, which gives way to other threads while pydantic reads it."""
    return itertools.chain.from_iterable(slices(value)) if isinstance(value, list) and len(value) > _LONG else value


def _part_by_part(value: Any, validate: Callable[[Any], dict[Any, Any]]) -> dict[Any, Any]:
    """pydantic reads a dict in one call, so a long one goes to it in parts, with a pause for other threads between."""
    if not isinstance(value, dict) or len(value) <= _PART:
        return validate(value)
    whole, entries = {}, iter(value.items())
    while part := dict(itertools.islice(entries, _PART)):
        whole.update(validate(part))
        give_way()
    return whole


def _listed(value: Any) -> Any:
    if isinstance(value, str):
        return (value,)
    return value.tolist() if hasattr(value, "tolist") else value
