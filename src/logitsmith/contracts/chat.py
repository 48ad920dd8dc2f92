"""A tokenizer's chat template."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from logitsmith.contracts.readers import MistralReader
from logitsmith.contracts.vocabulary import Vocabulary, once_per_vocabulary, reader_of, spelled

_MISTRAL_OPTIONS = ("add_generation_prompt", "continue_final_message", "tools", "reasoning_effort")
_QUESTION = "Qx7"  # text that no template writes itself


def has_chat_template(vocabulary: Vocabulary) -> bool:
    """Mistral's tokenizers have theirs in code."""
    tokenizer = vocabulary.tokenizer
    if not hasattr(tokenizer, "apply_chat_template"):
        return False
    return bool(getattr(tokenizer, "chat_template", None)) or isinstance(reader_of(vocabulary), MistralReader)


def render_chat(vocabulary: Vocabulary, messages: list[Any], options: Mapping[str, Any]) -> str | list[int]:
    """The conversation as text, or as tokens if its text would not tokenise back to them. Raises `ValueError`."""
    apply = vocabulary.tokenizer.apply_chat_template
    try:
        if not isinstance(reader_of(vocabulary), MistralReader):
            return str(apply(messages, tokenize=False, **options))
        # It has no variables of its own. Any other key would be taken for an argument, such as `truncation`.
        known = {key: options[key] for key in _MISTRAL_OPTIONS if key in options}
        return list(apply(messages, tokenize=True, return_dict=False, **known))
    except Exception as error:  # a template is the model's own code, and may raise anything
        raise ValueError(str(error)) from error


def render_text(vocabulary: Vocabulary, messages: list[Any], options: Mapping[str, Any]) -> str:
    """The conversation as text, to learn from how the template writes it. Raises `ValueError`."""
    rendered = render_chat(vocabulary, messages, options)
    return rendered if isinstance(rendered, str) else spelled(vocabulary, rendered)


@once_per_vocabulary
def reply_header(vocabulary: Vocabulary) -> bytes:
    """What the template writes to open the assistant's turn. Empty if that is not known."""
    if has_chat_template(vocabulary):
        with suppress(ValueError):
            opened = _after_the_question(vocabulary, add_generation_prompt=True)
            closed = _after_the_question(vocabulary, add_generation_prompt=False)
            return opened.removeprefix(closed).strip() or opened.strip()
    return b""


def _after_the_question(vocabulary: Vocabulary, **options: bool) -> bytes:
    rendered = render_chat(vocabulary, [{"role": "user", "content": _QUESTION}], options)
    text = rendered if isinstance(rendered, str) else vocabulary.decode(rendered)
    return text.partition(_QUESTION)[2].encode()
