"""The `prediction` parameter: what the caller expects the output to be."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any

from pydantic import ValidationError, WrapValidator

from logitsmith.params import limits
from logitsmith.params.types import TokenIds


def predicted_text(given: Any) -> str | None:
    """A text, or the one in OpenAI's predicted output: an object around a text, or around a list of text parts."""
    content = given.get("content") if isinstance(given, Mapping) else given
    if content is not given and isinstance(content, list) and all(map(_is_text_part, content)):
        return "".join(part["text"] for part in content)
    return content if isinstance(content, str) else None


def _text_or_tokens(given: Any, validate: Callable[[Any], Any]) -> Any:
    if (text := predicted_text(given)) is not None:
        return text  # whatever it holds: a prediction is only a source of drafts
    try:
        return validate(given)
    except ValidationError:
        forms = f'text, up to {limits.MAX_TOKEN_LIST:,} token ids, or {{"type": "content", "content": text}}'
        raise ValueError(f"must be {forms}") from None


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)


Prediction = Annotated[str | TokenIds, WrapValidator(_text_or_tokens)]
