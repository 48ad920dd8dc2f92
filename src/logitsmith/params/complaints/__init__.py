"""Turns pydantic's errors into complaints that someone who sent JSON can read: one for each wrong value."""

import json
from collections.abc import Iterator
from typing import Any

import pydantic

from logitsmith.params.complaints.paths import marked_path
from logitsmith.params.complaints.unions import without_branches
from logitsmith.params.complaints.wording import NO_VALUE, Complaint, reworded

__all__ = ["NO_VALUE", "Complaint", "complaints_of"]

_MANY_ERRORS = 1000


def complaints_of(error: pydantic.ValidationError, model: type[pydantic.BaseModel] | None) -> Iterator[Complaint]:
    """`model` is needed if it may hold a union, since only its schema tells a branch's label from a key."""
    errors = _distinct(_details(error))
    if model is not None:
        errors = (each | {"loc": marked_path(each["loc"], model.__pydantic_core_schema__)} for each in errors)
    return without_branches(map(reworded, errors))


def _details(error: pydantic.ValidationError) -> Iterator[Any]:
    if error.error_count() < _MANY_ERRORS:
        yield from error.errors(include_url=False)
        return
    # A plug-in's Config can give half a million. `errors` would make dicts of them all, five times slower than `json`.
    text, end = error.json(include_url=False), 0
    for _ in range(_MANY_ERRORS):
        details, end = json.JSONDecoder().raw_decode(text, end + 1)  # past the bracket or the comma
        yield details


def _distinct(errors: Iterator[Any]) -> Iterator[Any]:
    """Without those that follow from an earlier one: a list is also too short, once its bad item is left out."""
    places: set[tuple[int | str, ...]] = set()
    for details in errors:
        place = tuple(details["loc"])
        if place not in places:
            yield details
        places.update(place[:length] for length in range(len(place) + 1))
