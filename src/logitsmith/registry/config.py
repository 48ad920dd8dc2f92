"""Validates the config that a request gives a processor."""

from collections.abc import Iterator, Mapping
from typing import Any

import pydantic

from logitsmith.params import limits
from logitsmith.params.bulk import limit_unknown_keys
from logitsmith.params.errors import from_validation_error, one_line, refusal
from logitsmith.params.types import parse_json, plain_json

# The kinds of pydantic-core schema that hand their input unchanged to the schema inside them.
_WRAPPERS = ("definitions", "default", "nullable", "function-after", "model")


def validate_config(model: type[pydantic.BaseModel], given: Any, path: str) -> pydantic.BaseModel:
    """`given` is an object, its JSON text, or `true`. A refusal names its field by `path`."""
    try:
        if isinstance(given, str):
            given = plain_json(parse_json(given), limits.MAX_CUSTOM_BYTES)
        if isinstance(given, int) and given == 1:  # `true`, which vLLM hands on as 1, asks for the defaults
            given = {}
        if not isinstance(given, Mapping):
            raise ValueError("must be an object")
        if model.model_config.get("extra") == "allow":
            return model.model_validate(given, extra="allow")
        return model.model_validate(_with_few_unknown_keys(given, model), extra="forbid")
    except pydantic.ValidationError as error:
        raise from_validation_error(error, path) from None
    except Exception as error:  # a validator of the processor's own may raise anything
        raise refusal(path, given, one_line(error)) from None


def _with_few_unknown_keys(given: Mapping[str, Any], model: type[pydantic.BaseModel]) -> Any:
    """One unknown key is enough to refuse an object, and pydantic would build an error for each of them.

    Keys are dropped only where no code of the processor's own sees the object first, since it may have a use for them.
    """
    overridden = next(base for base in model.__mro__ if "model_validate" in vars(base)) is not pydantic.BaseModel
    return given if overridden else _limited(given, model.__pydantic_core_schema__)


def _limited(value: Any, schema: Any) -> Any:
    while schema["type"] in _WRAPPERS and not schema.get("custom_init"):
        schema = schema["schema"]
    if schema["type"] != "model-fields" or not isinstance(value, dict):
        return value
    fields = schema["fields"]
    aliases = {key for field in fields.values() for key in _alias_keys(field.get("validation_alias"))}
    kept = limit_unknown_keys(value, fields.keys() | aliases)
    for name in kept.keys() & fields.keys() - aliases:
        kept[name] = _limited(kept[name], fields[name]["schema"])
    return kept


def _alias_keys(alias: Any) -> Iterator[str]:
    """Every string in an alias, which is a key, a path of keys and indexes, or a list of such paths."""
    if isinstance(alias, str):
        yield alias
    elif isinstance(alias, list):
        for part in alias:
            yield from _alias_keys(part)
