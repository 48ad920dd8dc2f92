"""The fields that HTTP adds to `SamplingParams`, and how a request's body becomes prompts and parameters."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import Field, SkipValidation

from logitsmith.params import InvalidRequest, SamplingParams
from logitsmith.params.bulk import JsonObject, field_keys, limit_unknown_keys
from logitsmith.params.errors import from_validation_error, refusal
from logitsmith.params.prediction import predicted_text
from logitsmith.params.sampling import with_valid
from logitsmith.server.openai.unsupported import without_unsupported

COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions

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


class StreamOptions(Strict):
    include_usage: bool = Field(False, description="End with a chunk that has `usage` and no choices.")
    continuous_usage_stats: bool = Field(False, description="Put the usage so far on every chunk.")
    include_obfuscation: bool = Field(False, description="Has no effect.")


class NamedSchema(Strict):
    name: str = ""
    description: str = ""
    strict: bool = Field(True, description="Has no effect: a schema is always enforced.")
    json_schema: JsonObject = Field({}, alias="schema")


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @pydantic.model_validator(mode="after")
    def _schema_goes_with_its_type(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('must have json_schema if, and only if, its type is "json_schema"')
        return self

    def language(self) -> dict[str, Any] | None:
        if self.json_schema:
            return {"json": self.json_schema.json_schema}
        return {"json_object": True} if self.type == "json_object" else None


def alias_of(name: str) -> Any:
    """Another name for a parameter. `SamplingParams` checks the value, and the OpenAPI document takes its schema."""
    return Field(None, description=f"Another name for `{name}`.", json_schema_extra={"x-alias-of": name})


class Body(Strict):
    """What both routes take, besides every field of `SamplingParams`."""

    default_max_tokens: ClassVar[int | None] = None

    model: str | None = Field(None, description="The served model's name; may be left out.")
    stream: bool = Field(False, description="Send server-sent events as tokens come.")
    stream_options: StreamOptions = StreamOptions.model_construct()
    response_format: ResponseFormat | None = Field(None, description="OpenAI's form of `structured_outputs`.")
    best_of: int = Field(1, ge=0, description="Supported only up to `n`, where it has no effect; see `search`.")
    cache_salt: Any = Field(None, description="Any value. Requests share cached tokens only if theirs are equal.")
    return_token_ids: bool = Field(False, description="Add `token_ids` and `prompt_token_ids` to the reply.")
    return_tokens_as_token_ids: bool = Field(False, description="Name the tokens in logprobs `token_id:N`.")
    truncate_prompt_tokens: int | None = Field(
        None, ge=-1, description="Keep only this many prompt tokens; -1 keeps what fits beside `max_tokens`."
    )
    truncation_side: Literal["left", "right"] = Field("left", description="The end of the prompt that is cut off.")
    vllm_xargs: Any = alias_of("extra_args")
    guided_json: Any = alias_of("structured_outputs.json")
    guided_regex: Any = alias_of("structured_outputs.regex")
    guided_choice: Any = alias_of("structured_outputs.choice")
    guided_grammar: Any = alias_of("structured_outputs.grammar")

    _params: SamplingParams
    _client_names: dict[str, str]  # for each parameter that was set through an alias, that alias

    @classmethod
    def parse(cls, body: dict[str, Any]) -> Self:
        """Raises `InvalidRequest`. Whatever this class does not declare is left to `SamplingParams`."""
        sampling = without_unsupported(body)
        try:
            parsed = cls.model_validate({name: sampling.pop(name) for name in cls.model_fields if name in sampling})
        except pydantic.ValidationError as error:
            raise from_validation_error(error) from None
        parsed.set_params(sampling)
        return parsed

    def set_params(self, fields: dict[str, Any]) -> None:
        """Make `params` of the body's sampling fields, and of this class's other names for them."""
        self._client_names = {}
        try:
            self._params = self._sampling_params(fields)
        except InvalidRequest as error:
            raise InvalidRequest(*self.reworded(str(error), error.field)) from None

    @property
    def params(self) -> SamplingParams:
        return self._params

    def prompts(self) -> list[Any]:
        """The request's prompts, in forms that the engine takes."""
        raise NotImplementedError

    def engine_params(self) -> SamplingParams:
        """`params`, with whatever else the reply needs of the engine."""
        return self.params

    def reworded(self, message: str, field: str | None) -> tuple[str, str | None]:
        """A refusal of a parameter, under the name that the client gave it."""
        if field not in self._client_names:
            return message, field
        assert field is not None
        name = self._client_names[field]
        rest = message.removeprefix(field)
        # The path into `structured_outputs` means nothing under its other names.
        same_path = rest.startswith(":") or (field == "extra_args" and rest.startswith((".", "[")))
        return (name + rest if same_path else f"{name}: {message}"), name

    def _aliases(self) -> Iterator[Alias]:
        if self.response_format:
            yield "response_format", "structured_outputs", self.response_format.language()
        for name, field in type(self).model_fields.items():
            if isinstance(extra := field.json_schema_extra, dict) and (value := getattr(self, name)) is not None:
                parameter, _, key = str(extra["x-alias-of"]).partition(".")
                yield name, parameter, {key: value} if key else value

    def _sampling_params(self, fields: dict[str, Any]) -> SamplingParams:
        for alias in self._aliases():
            self._merge(fields, *alias)
        if fields.get("thinking_token_budget") == -1:  # vLLM's "no limit"
            del fields["thinking_token_budget"]
        # Clients may send a prediction of any shape, since it cannot change the answer. Only its text is of use.
        fields["prediction"] = predicted_text(fields.get("prediction"))
        # A call with a million keywords would hold the GIL for a second.
        params = SamplingParams(**limit_unknown_keys(fields, field_keys(SamplingParams)))
        if self.best_of > params.n:
            allowed = 'more than n is not supported here; use search, with the method "best_of"'
            raise refusal("best_of", self.best_of, allowed)
        if self.truncate_prompt_tokens == 0:
            raise refusal("truncate_prompt_tokens", 0, "must be at least 1, or -1")
        if self.default_max_tokens and "max_tokens" not in fields and params.max_tokens is None:
            return with_valid(params, max_tokens=max(self.default_max_tokens, params.min_tokens))
        return params

    def _merge(self, fields: dict[str, Any], name: str, parameter: str, value: Any) -> None:
        if value is None:
            return
        if fields.get(parameter) not in (None, value):
            other = self._client_names.get(parameter, parameter)
            raise refusal(name, getattr(self, name), f"must not be given beside a different {other}")
        fields[parameter], self._client_names[parameter] = value, name


TokenIds = Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)]
Text = Annotated[str, Field(min_length=1)]


class CompletionRequest(Body):
    default_max_tokens = COMPLETION_TOKENS

    prompt: SkipValidation[Text | TokenIds | Annotated[list[Text | TokenIds], Field(min_length=1)]] = Field(
        description="Text or token ids, or a list of either."
    )
    echo: bool = Field(False, description="Put the prompt before the completion, with its logprobs if asked for.")
    add_special_tokens: bool = Field(True, description="Let the tokenizer add its own tokens, such as BOS.")

    def prompts(self) -> list[Any]:
        """The engine checks each prompt, but it also takes objects, which this route must refuse."""
        prompt: Any = self.prompt
        many = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        prompts = prompt if many else [prompt]
        for one in prompts:
            if not isinstance(one, str | list):
                raise refusal("prompt", one, "must be text or token ids, or a list of either")
        return list(prompts)

    def engine_params(self) -> SamplingParams:
        """An echo's logprobs are prompt logprobs."""
        params = self.params
        if not self.echo or params.logprobs is None:
            return params
        return with_valid(params, prompt_logprobs=max(params.logprobs, params.prompt_logprobs or 0))
