"""`SamplingParams`: the one declaration of every parameter, for Python, HTTP and the command line."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from logitsmith.params import limits
from logitsmith.params.bulk import Items, field_keys, limit_unknown_keys
from logitsmith.params.controls import ConfidenceWindow, LoopPattern, StepSettings
from logitsmith.params.errors import brief_json, from_validation_error, refusal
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
        1, "engine", "The number of independent completions (choices) of the prompt."
    )
    max_tokens: Count | None = _parameter(
        None, "engine", "The maximum length of the output, in tokens. By default the output may fill the context."
    )
    stop: Annotated[tuple[Phrase, ...], Items(most=limits.MAX_STOP_STRINGS)] = _parameter(
        (), "engine", "End the output at the first of these stop strings."
    )
    stop_token_ids: TokenIds = _parameter((), "engine", "End the output at any of these token ids.")
    ignore_eos: bool = _parameter(False, "engine", "Keep generating after the end-of-sequence (EOS) token.")
    skip_special_tokens: bool = _parameter(True, "engine", "Leave special tokens out of the output text.")
    include_stop_str_in_output: bool = _parameter(False, "engine", "Keep the stop string or token in the text.")
    strip_prefix_space: bool = _parameter(
        False,
        "engine",
        "Remove the leading space that SentencePiece puts before a text. Chats turn this on themselves.",
    )
    prediction: Prediction | None = _parameter(
        None, "engine", "A predicted output, for speculative decoding. A good guess gives the same output sooner."
    )
    search: SearchMethod | None = _parameter(
        None,
        "engine",
        "Find the outputs by best-of-n, beam search or power sampling (`best_of`, `beam`, `smc` or `mh`).",
    )

    allowed_token_ids: AllowList | None = _parameter(None, "masks", "Allow only these token ids, and ban all others.")
    bad_words: Annotated[tuple[Phrase, ...], Items(most=limits.MAX_BAD_WORDS), STRINGS_IN_JSON] = _parameter(
        (), "masks", "Ban these words as the tokenizer spells them, with and without a leading space."
    )
    bad_words_ids: Annotated[tuple[TokenPhrase, ...], Items(most=limits.MAX_BAD_WORDS), IDS_IN_JSON] = _parameter(
        (), "masks", "Ban these sequences of token ids."
    )
    banned_phrases: Annotated[tuple[Phrase, ...], Items(most=limits.MAX_BANNED_PHRASES), STRINGS_IN_JSON] = _parameter(
        (), "masks", "Ban these strings from the output text, however they are tokenised."
    )
    banned_phrases_ignore_case: bool = _parameter(False, "masks", "Match `banned_phrases` in any letter case.")
    no_repeat_ngram_size: Count = _parameter(0, "masks", "Ban any repeat of an n-gram of this many tokens. 0 is off.")
    no_repeat_ngram_window: Count | None = _parameter(
        None, "masks", "Look for repeated n-grams in only this many recent tokens."
    )
    no_repeat_ngram_exempt_ids: TokenIds = _parameter(
        (), "masks", "Exempt these token ids from `no_repeat_ngram_size`."
    )
    min_tokens: Count = _parameter(
        0, "masks", "The minimum length of the output, in tokens. EOS and stop strings cannot end it sooner."
    )
    structured_outputs: StructuredOutputs | None = _parameter(
        None,
        "masks",
        "Constrain the output's format to a JSON schema, any JSON object, a regex, a choice or a grammar.",
    )

    logit_bias: Biases | None = _parameter(
        None, "bias", "Add a bias to these tokens' logits, to boost or nearly ban them. Each is clamped to ±100."
    )

    repetition_penalty: Annotated[float, Field(gt=0), NUMERIC] = _parameter(
        1.0, "penalties", "Penalise every token that is already in the prompt or output. 1 is off."
    )
    frequency_penalty: Penalty = _parameter(
        0.0, "penalties", "Subtract this from a token's logit for each time that the output has used the token."
    )
    presence_penalty: Penalty = _parameter(
        0.0, "penalties", "Subtract this once from the logit of each token that the output has used."
    )
    penalty_last_n: Annotated[int, Field(ge=-1, le=limits.MAX_COUNT), NUMERIC] = _parameter(
        -1, "penalties", "The repetition, frequency and presence penalties see this many recent tokens. -1 is all."
    )
    penalty_exempt_ids: TokenIds = _parameter(
        (), "penalties", "Exempt these token ids from the repetition, frequency and presence penalties."
    )
    dry_multiplier: NonNegative = _parameter(
        0.0, "penalties", "The strength of DRY, a penalty on tokens that extend a verbatim repeat. 0 is off."
    )
    dry_base: Annotated[float, Field(ge=1), NUMERIC] = _parameter(
        1.75, "penalties", "The DRY penalty grows by this factor with each further token of a repeat."
    )
    dry_allowed_length: Annotated[int, Field(ge=1, le=limits.MAX_COUNT), NUMERIC] = _parameter(
        2, "penalties", "DRY penalises extending a repeat once the repeat has this many tokens."
    )
    dry_penalty_last_n: Annotated[int, Field(ge=-1, le=limits.MAX_COUNT), NUMERIC] = _parameter(
        -1, "penalties", "DRY looks for repeats in this many recent tokens. -1 is all, and 0 turns DRY off."
    )
    dry_sequence_breakers: Breakers | None = _parameter(
        None, "penalties", 'A DRY repeat cannot span these strings. The default is newline, `:`, `"` and `*`.'
    )

    thinking_token_budget: Count | None = _parameter(
        None,
        "processors",
        "The maximum length of a reasoning model's thinking, in tokens, over all its thinking blocks.",
    )
    thinking_start: TextOrTokens | None = _parameter(
        None, "processors", "The marker that opens a thinking block. The default is `<think>`."
    )
    thinking_end: EndMarkers | None = _parameter(
        None,
        "processors",
        "The markers that end a thinking block; the budget forces the first. The default is `</think>`.",
    )
    thinking_closing_phrase: TextOrTokens | None = _parameter(
        None, "processors", "Force this phrase before the end marker when the thinking budget runs out."
    )
    structured_outputs_after_thinking: bool = _parameter(
        False, "processors", "Apply `structured_outputs` only to the answer that follows thinking."
    )
    after_thinking: StepSettings | None = _parameter(
        None, "processors", "Switch to these temperature and truncation parameters once thinking ends."
    )
    processors: CustomArguments | None = _parameter(
        None, "processors", "Turn on custom logits processors (plug-ins), as `{name: config}`."
    )
    extra_args: CustomArguments | None = _parameter(
        None, "processors", "Custom arguments for processors and telemetry, which host engines such as vLLM pass on."
    )

    temperature: NonNegative = _parameter(
        1.0, "temperature", "Divide the logits by this. Higher is more random, and 0 is greedy decoding."
    )
    dynatemp_range: NonNegative = _parameter(
        0.0,
        "temperature",
        "Let the temperature move this far either way, rising with the entropy (dynamic temperature).",
    )
    dynatemp_exponent: NonNegative = _parameter(
        1.0, "temperature", "Above 1, a dynamic temperature stays low until the entropy is high."
    )
    temperature_last: bool = _parameter(
        False, "temperature", "Apply the temperature after truncation, so that it cannot revive poor tokens."
    )

    top_n_sigma: NonNegative = _parameter(
        0.0,
        "truncation",
        "Keep the tokens whose logit is within this many standard deviations of the largest. 0 is off.",
    )
    min_p: Fraction = _parameter(0.0, "truncation", "Keep the tokens with at least this share of the top probability.")
    top_k: TopK = _parameter(0, "truncation", "Keep this many of the likeliest tokens. 0 and -1 keep all.")
    top_p: Fraction = _parameter(
        1.0, "truncation", "Keep the fewest likeliest tokens whose probabilities sum to this (nucleus sampling)."
    )
    typical_p: Mass = _parameter(
        1.0,
        "truncation",
        "Keep the tokens whose surprise is nearest the entropy, until their probabilities sum to this.",
    )
    epsilon_cutoff: Cutoff = _parameter(0.0, "truncation", "Drop the tokens whose probability is below this.")
    eta_cutoff: Cutoff = _parameter(
        0.0,
        "truncation",
        "Drop the tokens whose probability is below this floor, which falls when the entropy is high.",
    )
    xtc_probability: Fraction = _parameter(
        0.0, "truncation", "The chance that a step excludes its top choices (XTC), for more creative text."
    )
    xtc_threshold: Fraction = _parameter(
        0.1, "truncation", "XTC counts a token as a top choice if its probability is at least this."
    )

    mirostat: Annotated[Literal[0, 2], NUMERIC] = _parameter(
        0, "feedback", "Set 2 for mirostat 2, which truncates so as to hold the output's surprise (perplexity) steady."
    )
    mirostat_tau: Annotated[float, Field(ge=0, le=1000), NUMERIC] = _parameter(
        5.0, "feedback", "The surprise that mirostat aims for, in bits per token."
    )
    mirostat_eta: Annotated[float, Field(ge=0, le=1000), NUMERIC] = _parameter(
        0.1, "feedback", "The learning rate of mirostat: how fast it corrects itself."
    )
    adaptive_target: Annotated[float, Field(le=1), NUMERIC] = _parameter(
        -1.0, "feedback", "Favour the tokens whose probability is near this (adaptive-p). A negative value is off."
    )
    adaptive_decay: Fraction = _parameter(
        0.9, "feedback", "The decay of adaptive-p's moving average. A higher value remembers drawn tokens for longer."
    )
    confidence_stop: ConfidenceWindow | None = _parameter(
        None, "feedback", "Stop early when the model's confidence has been low over a window of tokens (DeepConf)."
    )
    repetition_detection: LoopPattern | None = _parameter(
        None,
        "feedback",
        "Stop an output that repeats in a loop. Inside thinking, end only the thinking.",
    )

    seed: Annotated[int, Field(ge=-(2**63), le=2**63 - 1), NUMERIC] | None = _parameter(
        None, "draw", "The random seed, which makes the output reproducible. -1 means no seed."
    )

    logprobs: Logprobs | None = _parameter(
        None, "observe", "Report each token's log probability and rank, and this many of the likeliest tokens."
    )
    logprobs_mode: Literal["raw", "temperature", "processed"] = _parameter(
        "raw",
        "observe",
        "Whether `logprobs` describes the raw logits, those after temperature, or the final distribution.",
    )
    prompt_logprobs: Logprobs | None = _parameter(
        None, "observe", "Report each prompt token's log probability and rank, and this many of the likeliest tokens."
    )
    stats: bool = _parameter(False, "observe", "Report each token's entropy (uncertainty), logit and normalisers.")
    return_sampling_mask: bool = _parameter(False, "observe", "Report the token ids that each step could draw.")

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
                allowed = f"must have the same value in extra_args.{NESTED_KEY} as outside ({brief_json(outer[name])})"
                raise refusal(name, nested[name], allowed)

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
    if (params.max_tokens or 0) * (count := sequence_count(params)) > limits.MAX_SEARCH_TOKENS:
        allowed = f"must be at most {limits.MAX_SEARCH_TOKENS // count:,} in a search of {count:,} sequences"
        raise refusal("max_tokens", params.max_tokens, allowed)
    if (req_id := (params.extra_args or {}).get("req_id")) is not None:
        raise refusal("extra_args.req_id", req_id, "cannot be used with a search, which is not logged (see stats)")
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
            raise refusal(name, getattr(params, name), "cannot be used with beam search, which draws no tokens")
    if isinstance(search, Smc | Mh):
        for settings in (params, params.after_thinking):
            if settings and 0 < (chance := settings.xtc_probability or 0) < 1:
                raise refusal("xtc_probability", chance, f"must be 0 or 1 in a search by {search.method}")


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
            raise ValueError("must not hold extra_args of its own")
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
