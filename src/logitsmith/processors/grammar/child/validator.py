"""Checks JSON text against a whole schema, with the jsonschema library."""

import json
from collections.abc import Callable, Iterable
from fractions import Fraction
from functools import lru_cache
from typing import Any

import referencing
import regex
from jsonschema import ValidationError, validators
from jsonschema.exceptions import best_match

from logitsmith.processors.grammar.source import reason

# A validator, a keyword's value, the JSON value and the schema that holds the keyword.
_Keyword = Callable[[Any, Any, Any, dict[str, Any]], Iterable[ValidationError] | None]
_DRAFT_4: dict[str, _Keyword] = validators.Draft4Validator.VALIDATORS
_DRAFT_7: dict[str, _Keyword] = validators.Draft7Validator.VALIDATORS
_LATEST: dict[str, _Keyword] = validators.Draft202012Validator.VALIDATORS


def violation(schema_text: str, text: str) -> str | None:
    """Why the text does not fit. Raises ValueError if the schema cannot tell."""
    try:
        value = json.loads(text, parse_constant=_refuse_constant)
    except ValueError as error:
        return reason(f"it is not JSON: {error}")
    try:
        found = best_match(_validator(schema_text).iter_errors(value))
    except MemoryError:
        raise
    except Exception as error:  # jsonschema takes the schema to be well formed, and raises anything if it is not
        raise ValueError(reason(str(error).partition(" within ")[0])) from None
    return None if found is None else reason(f"{found.json_path}: {found.message}")


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a number")


@lru_cache(maxsize=16)
def _validator(schema_text: str) -> Any:
    """An empty registry has no way to retrieve a document. The default one would fetch it."""
    schema = json.loads(schema_text)
    return validators.validator_for(schema, _DEFAULT_DRAFT)(schema, registry=referencing.Registry())


def _pattern(validator: Any, pattern: str, value: Any, schema: dict[str, Any]) -> Iterable[ValidationError]:
    r"""`re` lacks parts of JavaScript's syntax, such as `\p{L}`."""
    if isinstance(value, str) and not regex.search(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _multiple_of(validator: Any, divisor: float, value: Any, schema: dict[str, Any]) -> Iterable[ValidationError]:
    """In decimals, since in binary 0.07 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(repr(value)) % Fraction(repr(divisor)):
        yield ValidationError(f"{value!r} is not a multiple of {divisor!r}")


def _items(validator: Any, items: Any, value: Any, schema: dict[str, Any]) -> Iterable[ValidationError] | None:
    return (_DRAFT_7 if isinstance(items, list) else _LATEST)["items"](validator, items, value, schema)


def _exclusive(keyword: str, inclusive: str) -> _Keyword:
    """In draft 4 the keyword is a flag on the inclusive bound."""

    def check(validator: Any, bound: Any, value: Any, schema: dict[str, Any]) -> Iterable[ValidationError] | None:
        if not isinstance(bound, bool):
            return _LATEST[keyword](validator, bound, value, schema)
        return _DRAFT_4[inclusive](validator, schema[inclusive], value, schema) if inclusive in schema else None

    return check


def _unless_null(keyword: _Keyword) -> _Keyword:
    def check(validator: Any, given: Any, value: Any, schema: dict[str, Any]) -> Iterable[ValidationError] | None:
        return None if value is None and schema.get("nullable") is True else keyword(validator, given, value, schema)

    return check


def _extended(draft: Any, added: dict[str, _Keyword]) -> Any:
    """With a version, the new class replaces the draft's own wherever a `$schema` names that draft."""
    keywords = draft.VALIDATORS | added | {"pattern": _pattern, "multipleOf": _multiple_of}
    keywords = {name: _unless_null(each) for name, each in keywords.items()}
    return validators.extend(draft, keywords, draft.__name__)  # type: ignore[no-untyped-call]


# Schemas that name no draft often have these older forms.
_OLDER_FORMS: dict[str, _Keyword] = {
    "dependencies": _DRAFT_7["dependencies"],
    "items": _items,
    "additionalItems": _DRAFT_7["additionalItems"],
    "exclusiveMinimum": _exclusive("exclusiveMinimum", "minimum"),
    "exclusiveMaximum": _exclusive("exclusiveMaximum", "maximum"),
}
_extended(validators.Draft4Validator, {})
_extended(validators.Draft6Validator, {})
_extended(validators.Draft7Validator, {})
_extended(validators.Draft201909Validator, {})
_DEFAULT_DRAFT = _extended(validators.Draft202012Validator, _OLDER_FORMS)
