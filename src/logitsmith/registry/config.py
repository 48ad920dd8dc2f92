"""Validates the config that a request gives a processor."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pydantic
from pydantic_core import SchemaValidator, core_schema

from logitsmith.params import limits
from logitsmith.params.bulk import limit_unknown_keys
from logitsmith.params.errors import from_validation_error, one_line, refusal
from logitsmith.params.frozen import thawed
from logitsmith.params.types import parse_json, plain_json

_COLLECTIONS = ("list", "tuple", "set", "frozenset", "dict")
# The keys under which a pydantic-core schema holds others.
_INNER_SCHEMAS = (
    *("schema", "items_schema", "keys_schema", "values_schema", "lax_schema", "strict_schema", "python_schema"),
    *("choices", "definitions", "fields", "steps"),
)


def validate_config(model: type[pydantic.BaseModel], given: Any, path: str) -> pydantic.BaseModel:
    """`given` is an object, its JSON text, or `true`. A refusal names its field by `path`."""
    try:
        if isinstance(given, str):
            given = plain_json(parse_json(given), limits.MAX_CUSTOM_BYTES)
        if isinstance(given, int) and given == 1:  # `true`, which vLLM hands on as 1, asks for the defaults
            given = {}
        if not isinstance(given, Mapping):
            raise ValueError("must be an object")
        extra = "allow" if model.model_config.get("extra") == "allow" else "forbid"
        # The processor gets a copy of its own, since validators often change what they are given.
        config: pydantic.BaseModel = _validator(model)(thawed(given), extra=extra)
        return config
    except pydantic.ValidationError as error:
        raise from_validation_error(error, path, model) from None
    except Exception as error:  # a validator of the processor's own may raise anything
        raise refusal(path, given, one_line(error)) from None


@functools.lru_cache
def _validator(model: type[pydantic.BaseModel]) -> Callable[..., Any]:
    """`model_validate`, but stopping at the first fault. pydantic would build an error for every bad key and item."""
    if next(base for base in model.__mro__ if "model_validate" in vars(base)) is not pydantic.BaseModel:
        return model.model_validate
    schema = _failing_fast(dict(model.__pydantic_core_schema__), model.model_config.get("extra") == "allow")
    # By default pydantic-core would use each model's own validator, and ignore the changes to its schema.
    return SchemaValidator(schema, _use_prebuilt=False).validate_python


def _failing_fast(schema: Any, allows_extra: bool) -> Any:
    """A copy of a core schema. Unknown keys are dropped only after the processor's own validators have seen them."""
    if isinstance(schema, list | tuple):
        return type(schema)(_failing_fast(item, allows_extra) for item in schema)
    if not isinstance(schema, dict):
        return schema
    if not isinstance(schema.get("type"), str):  # fields by name, or a union's choices by tag
        return {key: _failing_fast(item, allows_extra) for key, item in schema.items()}
    copy = schema | {key: _failing_fast(schema[key], allows_extra) for key in _INNER_SCHEMAS if key in schema}
    if copy["type"] in _COLLECTIONS:
        return copy | {"fail_fast": True}
    if copy["type"] not in ("model-fields", "typed-dict") or allows_extra:
        return copy
    aliases = (key for field in copy["fields"].values() for key in _alias_keys(field.get("validation_alias")))
    limit = functools.partial(_with_one_unknown_key, {*copy["fields"], *aliases})
    return core_schema.no_info_before_validator_function(limit, copy, ref=copy.pop("ref", None))


def _with_one_unknown_key(known: set[str], given: Any) -> Any:
    return limit_unknown_keys(given, known) if type(given) is dict and not given.keys() <= known else given


def _alias_keys(alias: Any) -> Iterator[str]:
    """Every string in an alias, which is a key, a path of keys and indexes, or a list of such paths."""
    if isinstance(alias, str):
        yield alias
    elif isinstance(alias, list):
        for part in alias:
            yield from _alias_keys(part)
