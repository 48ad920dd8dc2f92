"""The fields that HTTP adds to `SamplingParams`, and how a request's body becomes prompts and parameters."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import Field, SkipValidation

from logitsmith.contracts import Vocabulary
from logitsmith.engine import Request
from logitsmith.params import InvalidRequest, SamplingParams
from logitsmith.params.bulk import field_keys, limit_unknown_keys
from logitsmith.params.errors import collecting, combined, faults_of, from_validation_error, refusal
from logitsmith.params.sampling import with_valid
from logitsmith.server.openai.fields import Alias, Strict, alias_of
from logitsmith.server.openai.other_clients import OtherClients, with_our_values
from logitsmith.server.openai.response_format import ResponseFormat
from logitsmith.server.openai.sampling_fields import ClientNames, SamplingFields
from logitsmith.server.openai.unsupported import HARMLESS, UNSUPPORTED, without_unsupported

COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions
_DEFAULTS = SamplingParams()  # what a refused body has, while its prompt is checked


class StreamOptions(Strict):
    include_usage: bool = Field(False, description="End with a chunk that has `usage` and no choices.")
    continuous_usage_stats: bool = Field(False, description="Put the usage so far on every chunk.")
    include_obfuscation: bool = Field(False, description="Has no effect.")


class Body(OtherClients):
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
    _client_names: ClientNames

    @pydantic.field_validator("truncate_prompt_tokens")
    @classmethod
    def _keeps_a_token(cls, count: int) -> int:
        if count == 0:
            raise ValueError("must be at least 1, or -1")
        return count

    @classmethod
    def parse(cls, body: dict[str, Any], vocabulary: Vocabulary | None = None) -> Self:
        """Raises one `InvalidRequest` for all faults. Whatever this class does not declare is left to `SamplingParams`.

        Only `ban_eos_token` and a text in `logit_bias` need the vocabulary, and are refused without it.
        """
        # A call with a million keywords would hold the GIL for a second.
        given = limit_unknown_keys(body, {*field_keys(cls), *field_keys(SamplingParams), *HARMLESS, *UNSUPPORTED})
        fields, faults = with_our_values(given), list[InvalidRequest]()
        parsed = cls._validated({name: fields.pop(name) for name in field_keys(cls) if name in fields}, faults)
        parsed.set_params(without_unsupported(fields, faults), vocabulary, faults)
        if not faults:
            return parsed
        if all(body.get(name) is not None for name in cls._required()):
            with collecting(faults):
                parsed.prompts()
        raise combined(_in_order(faults, list(given)))

    def set_params(self, given: dict[str, Any], vocabulary: Vocabulary | None, faults: list[InvalidRequest]) -> None:
        """Make `params` of the body's sampling fields, and of this class's other names for them."""
        self._client_names, self._params = ClientNames(), _DEFAULTS
        fields = SamplingFields(given, self._client_names)
        self._merge_aliases(fields, faults)
        self._add_bans(fields, vocabulary, faults)
        with collecting(faults):
            self._params = self._with_temperature_and_order(fields.params(), faults)
            self._set_lengths(has_max_tokens="max_tokens" in given)
            self._check_best_of()

    @property
    def params(self) -> SamplingParams:
        return self._params

    def prompts(self) -> list[Any]:
        """The request's prompts, in forms that the engine takes."""
        raise NotImplementedError

    def engine_params(self) -> SamplingParams:
        """`params`, with whatever else the reply needs of the engine."""
        return self.params

    def output_ids(self) -> Any:
        """The tokens that each choice continues from, or None. The engine checks them."""
        return None

    def engine_request(self, request: Request) -> Request:
        """A checked request, as the engine is to run it."""
        return request

    def reworded(self, message: str, field: str | None) -> tuple[str, str | None]:
        """A refusal of a parameter, under the name that the client gave it."""
        return self._client_names.reworded(message, field)

    @classmethod
    def _validated(cls, own: dict[str, Any], faults: list[InvalidRequest]) -> Self:
        """After a fault, a body of the sound fields alone. It serves only to find the other faults."""
        try:
            return cls.model_validate(own)
        except pydantic.ValidationError as error:
            faults += faults_of(from_validation_error(error))
        at_fault = {fault.field for fault in faults}
        required: dict[str, Any] = {name: own.get(name) or [] for name in cls._required()}
        with suppress(pydantic.ValidationError):
            return cls.model_validate({name: own[name] for name in own.keys() - at_fault} | required)
        return cls.model_construct(None, **required)

    @classmethod
    def _required(cls) -> list[str]:
        return [name for name, field in cls.model_fields.items() if field.is_required()]

    def _aliases(self) -> Iterator[Alias]:
        if self.response_format:
            yield "response_format", "structured_outputs", self.response_format.language()
        for name, field in type(self).model_fields.items():
            if isinstance(extra := field.json_schema_extra, dict) and (value := getattr(self, name)) is not None:
                parameter, _, key = str(extra["x-alias-of"]).partition(".")
                yield name, parameter, {key: value} if key else value

    def _merge_aliases(self, fields: SamplingFields, faults: list[InvalidRequest]) -> None:
        with collecting(faults):
            for name, parameter, value in self._aliases():
                if rival := fields.merge(name, parameter, value):
                    allowed = f"must agree with {rival}, which sets the same parameter"
                    faults.append(refusal(name, getattr(self, name, value), allowed))

    def _check_best_of(self) -> None:
        if self.best_of > self._params.n:
            allowed = 'must be at most n (to choose among more, use search with the method "best_of")'
            raise refusal("best_of", self.best_of, allowed)

    def _set_lengths(self, *, has_max_tokens: bool) -> None:
        if self.default_max_tokens and not has_max_tokens and self._params.max_tokens is None:
            self._params = with_valid(self._params, max_tokens=max(self.default_max_tokens, self._params.min_tokens))
        if self.truncation_length and self.truncate_prompt_tokens is None:
            if (room := self.truncation_length - (self._params.max_tokens or 0)) < 1:
                raise refusal("truncation_length", self.truncation_length, "must be more than max_tokens")
            self.truncate_prompt_tokens = room


def _in_order(faults: list[InvalidRequest], names: list[str]) -> list[InvalidRequest]:
    """In the order of the body's fields. A field that is missing comes last."""
    return sorted(faults, key=lambda fault: names.index(fault.field) if fault.field in names else len(names))


TokenIds = Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)]
Text = Annotated[str, Field(min_length=1)]


class CompletionRequest(Body):
    default_max_tokens: ClassVar[int | None] = COMPLETION_TOKENS

    prompt: SkipValidation[Text | TokenIds | Annotated[list[Text | TokenIds], Field(min_length=1)]] = Field(
        description="Text or token ids, or a list of either."
    )
    max_completion_tokens: Any = alias_of("max_tokens")
    echo: bool = Field(False, description="Put the prompt before the completion, with its logprobs if asked for.")
    add_special_tokens: bool = Field(True, description="Let the tokenizer add its own tokens, such as BOS.")
    add_bos_token: bool = Field(True, description="text-generation-webui's name for `add_special_tokens`.")

    @pydantic.model_validator(mode="after")
    def _either_name_turns_special_tokens_off(self) -> Self:
        if not self.add_bos_token:
            self.add_special_tokens = False
        return self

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
