"""`response_format`: OpenAI's form of `structured_outputs`."""

from typing import Any, Literal, Self

import pydantic
from pydantic import Field

from logitsmith.params.bulk import JsonObject
from logitsmith.server.openai.fields import Strict


class NamedSchema(Strict):
    name: str = ""
    description: str = ""
    strict: bool = Field(True, description="False sets `structured_outputs.lenient`.")
    json_schema: JsonObject = Field({}, alias="schema")


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    bare_schema: JsonObject | None = Field(None, alias="schema", description="llama.cpp's place for the schema.")

    @pydantic.model_validator(mode="after")
    def _schema_goes_with_its_type(self) -> Self:
        if self.bare_schema is None and (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('must have json_schema when its type is "json_schema", and not otherwise')
        if self.bare_schema is not None and (self.type == "text" or self.json_schema):
            raise ValueError('must not have schema together with json_schema or with the type "text"')
        return self

    def language(self) -> dict[str, Any] | None:
        if self.json_schema:
            return {"json": self.json_schema.json_schema} | ({} if self.json_schema.strict else {"lenient": True})
        if self.bare_schema:
            return {"json": self.bare_schema}
        return None if self.type == "text" else {"json_object": True}
