"""From the prompts that `search` is given to token ids."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

from logitsmith.contracts import Vocabulary
from logitsmith.contracts.chat import render_chat
from logitsmith.params import InvalidRequest
from logitsmith.params.errors import brief, refusal

_FORMS = "must be text, token ids, or an object whose one key is prompt, prompt_token_ids or messages"


def as_batch(prompts: Any) -> list[Any]:
    """A lone prompt, in any of its forms, is a batch of one."""
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    batch = list(prompts)
    return [batch] if batch and isinstance(batch[0], Integral) else batch


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt, Mapping) and prompt.keys() == {"messages"}


def encode(prompt: Any, vocabulary: Vocabulary) -> list[int]:
    ids = prompt
    if is_chat(prompt):
        ids = _rendered(prompt["messages"], vocabulary)
    elif isinstance(prompt, Mapping) and prompt.keys() in ({"prompt"}, {"prompt_token_ids"}):
        (ids,) = prompt.values()
    if isinstance(ids, str):
        if any("\ud800" <= character <= "\udfff" for character in ids):
            raise refusal("prompt", ids, "must be valid Unicode")
        ids = vocabulary.tokenizer.encode(ids, add_special_tokens=not is_chat(prompt))
    if not isinstance(ids, list | tuple):
        raise refusal("prompt", prompt, _FORMS)
    if not ids:
        raise InvalidRequest("prompt: must not be empty", "prompt")
    for token in ids:
        if isinstance(token, bool) or not isinstance(token, Integral) or not 0 <= int(token) < vocabulary.size:
            raise refusal("prompt", token, f"token ids must be integers in [0, {vocabulary.size})")
    return list(map(int, ids))


def _rendered(messages: Any, vocabulary: Vocabulary) -> str | list[int]:
    if not isinstance(messages, list | tuple) or not messages or not all(map(_is_message, messages)):
        raise refusal("messages", messages, "must be a list of messages, each with a role and a content, both text")
    try:
        return render_chat(vocabulary, list(messages), {"add_generation_prompt": True})
    except ValueError as error:
        reason = brief(str(error))
        raise InvalidRequest(f"messages: the model's chat template refused them: {reason}", "messages") from None


def _is_message(message: Any) -> bool:
    return isinstance(message, Mapping) and all(isinstance(message.get(key), str) for key in ("role", "content"))
