"""What the models of a request's body are declared with."""

from typing import Any

import pydantic
from pydantic import Field

from logitsmith.params.bulk import field_keys, limit_unknown_keys

# Another name for a parameter: the field that the client sent, the parameter that it sets, and the value.
Alias = tuple[str, str, Any]


class Strict(pydantic.BaseModel):
    """As in `SamplingParams`, an unknown field is refused, and null stands for a field's default."""

    model_config = pydantic.ConfigDict(strict=True, extra="forbid")

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("must be an object")
        known = field_keys(cls)
        given = limit_unknown_keys(given, known)
        return {name: value for name, value in given.items() if value is not None or name not in known}


def alias_of(name: str) -> Any:
    """Another name for a parameter. `SamplingParams` checks the value, and the OpenAPI document takes its schema."""
    return Field(None, description=f"Another name for `{name}`.", json_schema_extra={"x-alias-of": name})
