"""The `prediction` parameter: what the caller expects the output to be."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any

from pydantic import ValidationError, WrapValidator

from logitsmith.params import limits
from logitsmith.params.types import TokenIds


def _text_or_tokens(given: Any, validate: Callable[[Any], Any]) -> Any:
    """OpenAI's predicted output is an object around a text, or around a list of text parts."""
    if isinstance(given, Mapping):
        given = given.get("content")
        if isinstance(given, list) and all(map(_is_text_part, given)):
            given = "".join(part["text"] for part in given)
    if isinstance(given, str):
        return given  # whatever it holds: a prediction is only a source of drafts
    try:
        return validate(given)
    except ValidationError:
        forms = f'text, up to {limits.MAX_TOKEN_LIST:,} token ids, or {{"type": "content", "content": text}}'
        raise ValueError(f"must be {forms}") from None


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)


Prediction = Annotated[str | TokenIds, WrapValidator(_text_or_tokens)]
