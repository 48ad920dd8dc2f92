"""The `structured_outputs` parameter."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from logitsmith.params import limits
from logitsmith.params.bulk import field_keys, limit_unknown_keys
from logitsmith.params.frozen import frozen
from logitsmith.params.types import parse_json, plain_json, strings_in_json

_OPTIONS = ("lenient", "finish_in_budget")  # the fields that name no language


class StructuredOutputs(pydantic.BaseModel):
    """The language that the output must belong to, of which exactly one is set, and how to enforce it."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", serialize_by_alias=True)

    json_schema: Annotated[dict[str, Any], pydantic.AfterValidator(frozen)] | None = Field(
        None, alias="json", description="Make the output match this JSON schema. `{}` allows any JSON value."
    )
    json_object: Literal[True] | None = Field(
        None, description="Make the output a JSON object of any shape (JSON mode)."
    )
    regex: Annotated[str, Field(min_length=1)] | None = Field(
        None, description="Make the output match this regular expression."
    )
    choice: Annotated[tuple[str, ...], Field(min_length=1, fail_fast=True)] | None = Field(
        None, description="Make the output exactly one of these strings (multiple choice)."
    )
    grammar: Annotated[str, Field(min_length=1)] | None = Field(
        None, description="Make the output follow this Lark or GBNF grammar."
    )
    lenient: bool = Field(
        False,
        description="Accept a JSON schema that cannot be enforced in full, and check the finished value against it.",
    )
    finish_in_budget: bool = Field(
        False, description="Close the structured value early enough that it is complete within `max_tokens`."
    )

    @pydantic.model_validator(mode="before")
    @classmethod
    def _limit_unknown_keys(cls, given: Any) -> Any:
        return limit_unknown_keys(given, field_keys(cls)) if isinstance(given, Mapping) else given

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _bounded(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
        if info.field_name == "json_schema" and isinstance(value, type) and issubclass(value, pydantic.BaseModel):
            value = value.model_json_schema()
        elif info.field_name == "json_schema" and isinstance(value, str):
            value = parse_json(plain_json(value, 2 * limits.MAX_GRAMMAR_BYTES))
        elif info.field_name == "json_object" and value is False:
            return None
        elif info.field_name in _OPTIONS and value is None:
            return False
        elif info.field_name == "choice" and isinstance(value, str):
            value = strings_in_json(value)
            value = [value] if isinstance(value, str) else value
        return plain_json(value, limits.MAX_GRAMMAR_BYTES)

    @pydantic.model_validator(mode="after")
    def _exactly_one(self) -> Self:
        if sum(value is not None for name, value in self if name not in _OPTIONS) != 1:
            raise ValueError("must hold exactly one of json, json_object, regex, choice and grammar")
        return self

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """A pickle from an earlier release lacks the options."""
        super().__setstate__(state | {"__dict__": dict.fromkeys(_OPTIONS, False) | state["__dict__"]})

    def __deepcopy__(self, memo: Any = None) -> Self:
        return self.__copy__()  # a deep copy of frozen data could be changed
