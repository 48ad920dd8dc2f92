"""`SamplingParams`: the one declaration of every parameter, for Python, HTTP and the command line."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from logitsmith.params import limits
from logitsmith.params.bulk import Items, field_keys, limit_unknown_keys
from logitsmith.params.controls import ConfidenceWindow, LoopPattern, StepSettings
from logitsmith.params.errors import brief, from_validation_error, refusal
from logitsmith.params.finishing import check_finishing, finishes_in_budget
from logitsmith.params.prediction import Prediction
from logitsmith.params.search import Beam, BestOf, Mh, SearchMethod, Smc
from logitsmith.params.structured import StructuredOutputs
from logitsmith.params.types import (
    IDS_IN_JSON,
    NUMERIC,
    STRINGS_IN_JSON,
    AllowList,
    Biases,
    Breakers,
    Count,
    CustomArguments,
    Cutoff,
    EndMarkers,
    Fraction,
    Logprobs,
    Mass,
    NonNegative,
    Penalty,
    Phrase,
    TextOrTokens,
    TokenIds,
    TokenPhrase,
    TopK,
    parse_json,
)

NESTED_KEY = "logitsmith"


def _parameter(default: Any, stage: str, description: str) -> Any:
    return Field(default, description=description, json_schema_extra={"stage": stage})


class SamplingParams(pydantic.BaseModel):
    """How one request is sampled. Immutable plain data; a bad value raises `InvalidRequest`.

    The defaults change nothing, and `None` stands for the default in every field.
    """

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    n: Annotated[int, Field(ge=1, le=limits.MAX_CHOICES), NUMERIC] = _parameter(
        1, "engine", "Number of independent completions of the prompt."
    )
    max_tokens: Count | None = _parameter(None, "engine", "Most tokens to generate; by default, up to the context.")
    stop: Annotated[tuple[Phrase, ...], Items(most=limits.MAX_STOP_STRINGS)] = _parameter(
        (), "engine", "End the output at the first of these strings."
    )
    stop_token_ids: TokenIds = _parameter((), "engine", "End the output at any of these tokens.")
    ignore_eos: bool = _parameter(False, "engine", "Go on past EOS, as benchmarks of a fixed length do.")
    skip_special_tokens: bool = _parameter(True, "engine", "Leave special tokens out of the text.")
    include_stop_str_in_output: bool = _parameter(False, "engine", "Keep the stop string or token in the text.")
    strip_prefix_space: bool = _parameter(
        False, "engine", "The output starts a text, so SentencePiece's first space is not part of it; on for chats."
    )
    prediction: Prediction | None = _parameter(
        None, "engine", "What the output is likely to be. It comes sooner where that is right, and is never changed."
    )
    search: SearchMethod | None = _parameter(
        None, "engine", "Search for the `n` outputs: `method` is `best_of`, `beam`, `smc` or `mh`."
    )

    allowed_token_ids: AllowList | None = _parameter(None, "masks", "Allow only these tokens, as for class labels.")
    bad_words: Annotated[tuple[Phrase, ...], Items(most=limits.MAX_BAD_WORDS), STRINGS_IN_JSON] = _parameter(
        (), "masks", "Forbid these words as the tokenizer spells them, bare and after a space."
    )
    bad_words_ids: Annotated[tuple[TokenPhrase, ...], Items(most=limits.MAX_BAD_WORDS), IDS_IN_JSON] = _parameter(
        (), "masks", "Forbid these token sequences."
    )
    banned_phrases: Annotated[tuple[Phrase, ...], Items(most=limits.MAX_BANNED_PHRASES), STRINGS_IN_JSON] = _parameter(
        (), "masks", "Forbid these strings in the text, however they are tokenised."
    )
    banned_phrases_ignore_case: bool = _parameter(False, "masks", "Match `banned_phrases` in any letter case.")
    no_repeat_ngram_size: Count = _parameter(0, "masks", "Forbid any n-gram of this size from occurring twice.")
    no_repeat_ngram_window: Count | None = _parameter(
        None, "masks", "Look for earlier n-grams in only this many recent tokens."
    )
    no_repeat_ngram_exempt_ids: TokenIds = _parameter(
        (), "masks", "Tokens that the n-gram rule never forbids, such as table markup."
    )
    min_tokens: Count = _parameter(0, "masks", "Hold back EOS and stop conditions until the output is this long.")
    structured_outputs: StructuredOutputs | None = _parameter(
        None, "masks", "Constrain the output to one of `json`, `json_object`, `regex`, `choice` or `grammar`."
    )

    logit_bias: Biases | None = _parameter(None, "bias", "Add to these tokens' logits; values are clamped to ±100.")

    repetition_penalty: Annotated[float, Field(gt=0), NUMERIC] = _parameter(
        1.0, "penalties", "Above 1, discourage every token seen in the prompt or output."
    )
    frequency_penalty: Penalty = _parameter(0.0, "penalties", "Subtract this for each use of a token in the output.")
    presence_penalty: Penalty = _parameter(0.0, "penalties", "Subtract this once from tokens used in the output.")
    penalty_last_n: Annotated[int, Field(ge=-1, le=limits.MAX_COUNT), NUMERIC] = _parameter(
        -1, "penalties", "Limit the three penalties to this many recent tokens; -1 is all of them."
    )
    penalty_exempt_ids: TokenIds = _parameter((), "penalties", "Tokens that the three penalties spare, such as EOS.")
    dry_multiplier: NonNegative = _parameter(
        0.0, "penalties", "Above 0, penalise tokens that extend a verbatim repeat (DRY); 0.8 is usual."
    )
    dry_base: Annotated[float, Field(ge=1), NUMERIC] = _parameter(
        1.75, "penalties", "How fast the DRY penalty grows with the repeat's length."
    )
    dry_allowed_length: Annotated[int, Field(ge=1, le=limits.MAX_COUNT), NUMERIC] = _parameter(
        2, "penalties", "The shortest repeat that DRY penalises extending."
    )
    dry_penalty_last_n: Annotated[int, Field(ge=-1, le=limits.MAX_COUNT), NUMERIC] = _parameter(
        -1, "penalties", "Look for repeats in this many recent tokens; -1 is all of them."
    )
    dry_sequence_breakers: Breakers | None = _parameter(
        None, "penalties", 'Strings that a repeat cannot span; by default newline, `:`, `"` and `*`.'
    )

    thinking_token_budget: Count | None = _parameter(
        None, "processors", "Force thinking to end once all its blocks together hold this many tokens."
    )
    thinking_start: TextOrTokens | None = _parameter(
        None, "processors", "The marker that opens a thinking block, as text or token ids; by default `<think>`."
    )
    thinking_end: EndMarkers | None = _parameter(
        None, "processors", "Markers that end a block, of which the first is forced; by default `</think>`."
    )
    thinking_closing_phrase: TextOrTokens | None = _parameter(
        None, "processors", "Forced before the end marker when the budget runs out."
    )
    structured_outputs_after_thinking: bool = _parameter(
        False, "processors", "Let the model think freely, and start `structured_outputs` when it stops."
    )
    after_thinking: StepSettings | None = _parameter(
        None, "processors", "Temperature and truncation parameters that replace the request's own once thinking ends."
    )
    processors: CustomArguments | None = _parameter(
        None, "processors", "Turn registered processors on: `{name: config}`."
    )
    extra_args: CustomArguments | None = _parameter(
        None, "processors", "Custom arguments in the form that passes through host engines."
    )

    temperature: NonNegative = _parameter(1.0, "temperature", "Divide the logits by this; 0 is greedy.")
    dynatemp_range: NonNegative = _parameter(
        0.0, "temperature", "Move the temperature this far either way: down when the model is sure, up when not."
    )
    dynatemp_exponent: NonNegative = _parameter(1.0, "temperature", "Above 1, keep a dynamic temperature low longer.")
    temperature_last: bool = _parameter(
        False, "temperature", "Truncate first, so that a high temperature cannot revive poor tokens."
    )

    top_n_sigma: NonNegative = _parameter(
        0.0, "truncation", "Keep logits within this many standard deviations of the largest, at any temperature."
    )
    min_p: Fraction = _parameter(0.0, "truncation", "Keep tokens with at least this share of the top probability.")
    top_k: TopK = _parameter(0, "truncation", "Keep this many of the likeliest tokens; 0 and -1 keep all.")
    top_p: Fraction = _parameter(
        1.0, "truncation", "Keep the fewest likeliest tokens whose mass reaches this; 0 keeps one."
    )
    typical_p: Mass = _parameter(1.0, "truncation", "Keep this mass of tokens whose surprise is nearest the entropy.")
    epsilon_cutoff: Cutoff = _parameter(0.0, "truncation", "Drop tokens less likely than this; 0.0003 is usual.")
    eta_cutoff: Cutoff = _parameter(0.0, "truncation", "As `epsilon_cutoff`, but gentler when the entropy is high.")
    xtc_probability: Fraction = _parameter(
        0.0, "truncation", "How often to exclude the top choices (XTC), for less predictable prose."
    )
    xtc_threshold: Fraction = _parameter(0.1, "truncation", "The probability from which a token is a top choice.")

    mirostat: Annotated[Literal[0, 2], NUMERIC] = _parameter(
        0, "feedback", "2 turns on mirostat 2, which truncates so as to hold the output's surprise steady."
    )
    mirostat_tau: Annotated[float, Field(ge=0, le=1000), NUMERIC] = _parameter(
        5.0, "feedback", "The surprise that mirostat aims for, in bits a token."
    )
    mirostat_eta: Annotated[float, Field(ge=0, le=1000), NUMERIC] = _parameter(
        0.1, "feedback", "How fast mirostat corrects itself."
    )
    adaptive_target: Annotated[float, Field(le=1), NUMERIC] = _parameter(
        -1.0, "feedback", "From 0, favour the tokens whose probability is near this (adaptive-p); negative is off."
    )
    adaptive_decay: Fraction = _parameter(0.9, "feedback", "How long adaptive-p remembers the tokens it has drawn.")
    confidence_stop: ConfidenceWindow | None = _parameter(
        None, "feedback", "Stop when the model has been unsure for a while: `threshold`, `window` and `top`."
    )
    repetition_detection: LoopPattern | None = _parameter(
        None,
        "feedback",
        "Stop a loop, or end the thinking it is in: `max_pattern_size`, `min_pattern_size`, `min_count`.",
    )

    seed: Annotated[int, Field(ge=-(2**63), le=2**63 - 1), NUMERIC] | None = _parameter(
        None, "draw", "Make the draws repeatable; -1 means no seed."
    )

    logprobs: Logprobs | None = _parameter(
        None, "observe", "Report each token's logprob and rank, and this many of the likeliest tokens."
    )
    logprobs_mode: Literal["raw", "temperature", "processed"] = _parameter(
        "raw", "observe", "The distribution that `logprobs` describes."
    )
    prompt_logprobs: Logprobs | None = _parameter(None, "observe", "As raw `logprobs`, for the prompt's tokens.")
    stats: bool = _parameter(False, "observe", "Report each token's logit, entropy and log-normalisers.")
    return_sampling_mask: bool = _parameter(False, "observe", "Report the ids that each token could have been.")

    def __init__(self, /, **fields: Any) -> None:
        known = field_keys(type(self))
        outer, nested = _split_nested(_without_nulls(limit_unknown_keys(fields, known)))
        try:
            super().__init__(**outer | limit_unknown_keys(nested, known))
        except pydantic.ValidationError as error:
            raise from_validation_error(error) from None
        for name in nested.keys() & outer.keys() & field_keys(SamplingParams):
            # Compared once validated, since one value has several spellings, such as "a" and ["a"] for `stop`.
            if getattr(SamplingParams(**{name: outer[name]}), name) not in (_default(name), getattr(self, name)):
                raise refusal(name, nested[name], f"is {brief(outer[name])} but extra_args.{NESTED_KEY} must agree")

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise refusal("min_tokens", self.min_tokens, f"must be at most max_tokens ({self.max_tokens})")
        if self.search:
            _check_search(self)
        if finishes_in_budget(self):
            check_finishing(self)
        return self

    def replace(self, **changes: Any) -> Self:
        """A checked copy with some fields changed."""
        return type(self)(**{**{name: getattr(self, name) for name in self.model_fields_set}, **changes})

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        return self.replace(**(update or {}))  # pydantic's own copy would skip the checks

    def __deepcopy__(self, memo: Any = None) -> Self:
        return self.__copy__()  # a deep copy of frozen data could be changed

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """A pickle from an earlier release lacks the fields that were added since."""
        defaults = {name: field.default for name, field in SamplingParams.model_fields.items()}
        super().__setstate__(state | {"__dict__": defaults | state["__dict__"]})

    def __repr_args__(self) -> Any:
        return [(name, value) for name, value in self if value != _default(name)]

    if not TYPE_CHECKING:
        # pydantic wraps what `__init__` raises in its own error on these routes.

        @classmethod
        def model_validate(cls, obj, **options):
            return _refusing(super().model_validate, obj, options)

        @classmethod
        def model_validate_json(cls, json_data, **options):
            return _refusing(super().model_validate_json, json_data, options)


def with_valid(params: SamplingParams, **values: Any) -> SamplingParams:
    """A copy with values that are known to be valid. `replace` would validate every field again, however large."""
    return pydantic.BaseModel.model_copy(params, update=values)


def with_real_limit(params: SamplingParams, most_tokens: int) -> SamplingParams:
    """Tell `finish_in_budget` of a host's own limit on the output, such as the context's end, if that comes first."""
    if not finishes_in_budget(params) or (params.max_tokens is not None and params.max_tokens <= most_tokens):
        return params
    return with_valid(params, max_tokens=most_tokens, min_tokens=min(params.min_tokens, most_tokens))


def sequence_count(params: SamplingParams) -> int:
    """How many outputs a request has at once: its choices, or if they are more, those that its search picks from."""
    return max(params.n, params.search.sequences if params.search else 0)


def _check_search(params: SamplingParams) -> None:
    search = params.search
    if isinstance(search, BestOf | Beam) and params.n > search.sequences:
        raise refusal("n", params.n, f"must be at most the {search.sequences} sequences of the search")
    if (params.max_tokens or 0) * sequence_count(params) > limits.MAX_SEARCH_TOKENS:
        allowed = f"times the search's sequences must be at most {limits.MAX_SEARCH_TOKENS:,}"
        raise refusal("max_tokens", params.max_tokens, allowed)
    if (req_id := (params.extra_args or {}).get("req_id")) is not None:
        raise refusal("extra_args.req_id", req_id, "cannot log a search; `stats` gives the numbers of its outputs")
    if isinstance(search, Beam):
        needs_a_draw = {
            "return_sampling_mask": params.return_sampling_mask,
            "logprobs_mode": params.logprobs_mode != "raw",
            "mirostat": params.mirostat,
            "adaptive_target": params.adaptive_target >= 0,
            "confidence_stop": params.confidence_stop,
            "repetition_detection": params.repetition_detection and params.repetition_detection.max_pattern_size,
            "after_thinking": params.after_thinking and params.after_thinking.given(),
        }
        if name := next((name for name, is_on in needs_a_draw.items() if is_on), None):
            raise refusal(name, getattr(params, name), "needs a draw, and beam search makes none")
    if isinstance(search, Smc | Mh):
        for settings in (params, params.after_thinking):
            if settings and 0 < (chance := settings.xtc_probability or 0) < 1:
                raise refusal("xtc_probability", chance, f"must be 0 or 1, or the weights of {search.method} are wrong")


def _refusing(validate: Any, data: Any, options: dict[str, Any]) -> Any:
    try:
        return validate(data, **options)
    except pydantic.ValidationError as error:
        raise from_validation_error(error) from None


def _default(name: str) -> Any:
    return SamplingParams.model_fields[name].default


def _without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    """None stands for a field's default. An unknown key stays whatever its value, to be refused."""
    known = field_keys(SamplingParams)
    return {name: value for name, value in fields.items() if value is not None or name not in known}


def in_stages(*stages: str) -> frozenset[str]:
    """The names of the fields that act in these stages."""
    marks = [{"stage": stage} for stage in stages]
    return frozenset(name for name, field in SamplingParams.model_fields.items() if field.json_schema_extra in marks)


def nested_fields(extra_args: Mapping[str, Any] | None) -> dict[str, Any]:
    """The fields held under the `logitsmith` key of `extra_args`, as an object or a JSON string."""
    nested = (extra_args or {}).get(NESTED_KEY, {})
    try:
        nested = parse_json(nested) if isinstance(nested, str) else nested
        if not isinstance(nested, Mapping) or not all(isinstance(name, str) for name in nested):
            raise ValueError("must be an object of sampling parameters")
        if "extra_args" in nested:
            raise ValueError("cannot hold extra_args again")
    except ValueError as error:
        raise refusal(f"extra_args.{NESTED_KEY}", nested, str(error)) from None
    return _without_nulls(nested)


def _split_nested(fields: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The fields without the `logitsmith` key of `extra_args`, and the fields that were under that key."""
    extra_args = fields.get("extra_args")
    if not isinstance(extra_args, Mapping) or NESTED_KEY not in extra_args:
        return fields, {}
    others = {key: value for key, value in extra_args.items() if key != NESTED_KEY}
    return fields | {"extra_args": others}, nested_fields(extra_args)
