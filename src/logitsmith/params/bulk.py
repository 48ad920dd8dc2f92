"""Refusing a huge value cheaply. Left alone, pydantic builds an error for every bad item and key, holding the GIL."""

import functools
from collections.abc import Mapping, Sized
from dataclasses import dataclass
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, Field, GetCoreSchemaHandler


@dataclass(frozen=True, kw_only=True)
class Items:
    """Annotates a tuple or dict, which is then counted before its items are checked, and refused at the first bad one.

    A tuple may be given as an array, and a tuple of one string as that string.
    """

    least: int | None = None
    most: int

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> Any:
        bounds = Field(min_length=self.least, max_length=self.most, fail_fast=True)
        listed = [BeforeValidator(_listed)] if get_origin(source) is tuple else []
        return handler.generate_schema(Annotated[source, bounds, BeforeValidator(self._counted), *listed])

    def _counted(self, value: Any) -> Any:
        if isinstance(value, Sized) and not isinstance(value, str) and len(value) > self.most:
            raise ValueError(f"must have at most {self.most:,} items, not {len(value):,}")
        return value


def pared(given: Mapping[str, Any], model: type[BaseModel], unknown: int = 1) -> dict[str, Any]:
    """The model's own fields, and the first `unknown` other keys for it to refuse. Likewise for models inside it."""
    fields, kept, room = inner_models(model), {}, unknown
    for key, value in given.items():
        if key in fields:
            inner = fields[key]
            kept[key] = pared(value, inner, unknown) if inner and isinstance(value, Mapping) else value
        elif room:
            kept[key], room = value, room - 1
    return kept


@functools.lru_cache
def inner_models(model: type[BaseModel]) -> dict[str, type[BaseModel] | None]:
    """The key of each field, with the model that it holds, if it holds one."""
    return {field.alias or name: _model_in(field.annotation) for name, field in model.model_fields.items()}


def _model_in(annotation: Any) -> type[BaseModel] | None:
    options = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
    return next((each for each in options if isinstance(each, type) and issubclass(each, BaseModel)), None)


def _listed(value: Any) -> Any:
    if isinstance(value, str):
        return (value,)
    return value.tolist() if hasattr(value, "tolist") else value
