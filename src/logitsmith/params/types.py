"""Field types shared by the request models."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError, WrapValidator

from logitsmith.params import limits
from logitsmith.params.bulk import Items, JsonObject
from logitsmith.params.frozen import FrozenDict, frozen
from logitsmith.params.turns import from_json, to_json

_SCALARS = frozenset({str, int, float, bool, type(None)})
_ESCAPES = str.maketrans({"\n": "\\n", "\r": "\\r", "\t": "\\t"})


def _not_text_or_flag(value: Any) -> Any:
    if isinstance(value, bool | str | bytes):
        raise ValueError("must be a number")
    return value


def _bias_key(value: Any) -> Any:
    if not isinstance(value, str):
        return _not_text_or_flag(value)
    if not (value.isascii() and value.isdigit()):
        raise ValueError("must be a token id")
    return value


def _either_form(value: Any, validate: Callable[[Any], Any]) -> Any:
    """One complaint for both forms. pydantic's first would be that a list is not a string."""
    try:
        return validate(value)
    except ValidationError:
        most = limits.MAX_PHRASE_LENGTH
        raise ValueError(f"must be text of 1 to {most:,} characters, or a list of 1 to {most:,} token ids") from None


def _as_json_list(value: Any) -> list[Any] | None:
    if isinstance(value, str) and len(value) <= limits.MAX_CUSTOM_BYTES and value.lstrip().startswith("["):
        for text in dict.fromkeys([value, value.translate(_ESCAPES)]):  # a shell or Python may have unescaped it
            with suppress(ValueError):
                return list(parse_json(text))
    return None


def _ids_in_json(value: Any) -> Any:
    """Some clients send a list as its JSON text, since hosts pass on only flat values."""
    return value if (items := _as_json_list(value)) is None else items


def strings_in_json(value: Any) -> Any:
    """As `_ids_in_json`. Any other text, such as `[INST]`, `[1]` or `[]`, is one string."""
    items = _as_json_list(value)
    return items if items and str in map(type, items) else value


def _breakers_in_json(value: Any) -> Any:
    """As `strings_in_json`, but `[]` is no breakers. text-generation-webui leaves the brackets out."""
    if isinstance(value, str) and value.startswith('"') and len(items := _as_json_list(f"[{value}]") or ()) > 1:
        return items
    return [] if _as_json_list(value) == [] else strings_in_json(value)


def plain_json(value: Any, max_bytes: int) -> Any:
    """A private copy of `value` as strict JSON data, within the limits on size and depth."""
    level, count = [value], 0
    for _ in range(limits.MAX_JSON_DEPTH + 1):
        level = [child for node in level if type(node) not in _SCALARS for child in _children(node)]
        count += len(level)
        if not level or 2 * count > max_bytes:  # each item takes a character, and a comma or a bracket
            break
    else:
        raise ValueError(f"must be nested at most {limits.MAX_JSON_DEPTH} levels deep")
    try:
        text = b"" if level else _dumps(value)
    except UnicodeEncodeError:
        raise ValueError("must hold only text that UTF-8 can encode") from None
    except (TypeError, ValueError) as error:
        if "Out of range float" in str(error):
            raise ValueError("must hold no NaN or infinity") from None
        raise ValueError(f"must be plain JSON data ({error})") from None  # only a Python caller can cause this
    if level or len(text) > max_bytes:
        raise ValueError(f"must be at most {max_bytes:,} bytes as JSON")
    return from_json(text.decode())


def parse_json(text: str) -> Any:
    try:
        return from_json(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"must be JSON ({json_fault(error)})") from None


def json_fault(error: ValueError | RecursionError) -> str:
    """Why a text could not be read as JSON, and where."""
    if isinstance(error, json.JSONDecodeError):
        place = f"line {error.lineno}, column {error.colno}" if "\n" in error.doc else f"column {error.colno}"
        return f"{error.msg[0].lower()}{error.msg[1:].removesuffix(' at')} at {place}"
    if isinstance(error, RecursionError):
        return "it is nested too deeply"
    return "a number has too many digits" if "set_int_max_str_digits" in str(error) else str(error)


def _children(node: Any) -> Any:
    if isinstance(node, Mapping):
        return node.values()
    return node if isinstance(node, list | tuple) else ()


def _dumps(value: Any) -> bytes:
    return to_json(value, allow_nan=False, ensure_ascii=False, separators=(",", ":"), default=_as_data).encode()


def _as_data(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json", by_alias=True)
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"{type(value).__name__} is not JSON")


# Constraints come before validators in each `Annotated`, so that they reach the JSON schema.
NUMERIC = BeforeValidator(_not_text_or_flag)
IDS_IN_JSON, STRINGS_IN_JSON = BeforeValidator(_ids_in_json), BeforeValidator(strings_in_json)

Count = Annotated[int, Field(ge=0, le=limits.MAX_COUNT), NUMERIC]
TokenId = Count
NonNegative = Annotated[float, Field(ge=0), NUMERIC]
Fraction = Annotated[float, Field(ge=0, le=1), NUMERIC]
Mass = Annotated[float, Field(gt=0, le=1), NUMERIC]
Cutoff = Annotated[float, Field(ge=0, lt=1), NUMERIC]
TopK = Annotated[int, Field(ge=-1), NUMERIC]
Penalty = Annotated[float, Field(ge=-2, le=2), NUMERIC]
Logprobs = Annotated[int, Field(ge=0, le=limits.MAX_LOGPROBS), NUMERIC]

TokenIds = Annotated[tuple[TokenId, ...], Items(most=limits.MAX_TOKEN_LIST), IDS_IN_JSON]
AllowList = Annotated[tuple[TokenId, ...], Items(least=1, most=limits.MAX_TOKEN_LIST), IDS_IN_JSON]
Phrase = Annotated[str, Field(min_length=1, max_length=limits.MAX_PHRASE_LENGTH)]
TokenPhrase = Annotated[tuple[TokenId, ...], Items(least=1, most=limits.MAX_PHRASE_LENGTH)]
TextOrTokens = Annotated[Phrase | TokenPhrase, WrapValidator(_either_form)]
Breakers = Annotated[tuple[Phrase, ...], Items(most=limits.MAX_MARKERS), BeforeValidator(_breakers_in_json)]
EndMarkers = Annotated[tuple[TextOrTokens, ...], Items(least=1, most=limits.MAX_MARKERS), STRINGS_IN_JSON]

Biases = Annotated[
    dict[
        Annotated[int, Field(ge=0, le=limits.MAX_COUNT), BeforeValidator(_bias_key)],
        Annotated[float, NUMERIC, AfterValidator(lambda bias: min(max(bias, -100.0), 100.0))],
    ],
    Items(most=limits.MAX_TOKEN_LIST),
    AfterValidator(FrozenDict),
]
CustomArguments = Annotated[
    JsonObject,
    Field(fail_fast=True),
    AfterValidator(lambda value: frozen(plain_json(value, limits.MAX_CUSTOM_BYTES))),
]
