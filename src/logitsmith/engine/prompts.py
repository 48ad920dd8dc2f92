"""From a caller's prompt or conversation to checked token ids. Safe on any thread."""

import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2

from logitsmith.contracts import Vocabulary
from logitsmith.params import InvalidRequest
from logitsmith.params.errors import brief, refusal
from logitsmith.params.json_forms import PROMPT_KEYS

# Text, token ids, or a mapping with `prompt` or `messages` and any other of PROMPT_KEYS.
Prompt = str | Sequence[int] | Mapping[str, Any]
_RESERVED_TEMPLATE_KWARGS = ("chat_template", "tokenize", "return_assistant_tokens_mask")


class PromptEncoder:
    def __init__(self, vocabulary: Vocabulary, context: int) -> None:
        self._tokenizer = vocabulary.tokenizer
        self._size = vocabulary.size
        self._context = context
        self._longest_text = context * max(map(len, vocabulary.token_bytes))

    def encode(self, prompt: Prompt) -> tuple[list[int], list[int]]:
        """The prompt's ids, and the output ids to continue from."""
        fields = prompt if isinstance(prompt, Mapping) else {"prompt": prompt}
        for key in fields:
            if key not in PROMPT_KEYS:
                raise refusal("prompt", key, f"keys must be among {', '.join(PROMPT_KEYS)}")
        output_ids = fields.get("output_ids")
        return self._prompt_ids(fields), [] if output_ids is None else self._checked_ids("output_ids", output_ids)

    def _prompt_ids(self, fields: Mapping[str, Any]) -> list[int]:
        prompt, messages, options = (fields.get(key) for key in ("prompt", "messages", "chat_template_kwargs"))
        if (prompt is None) == (messages is None):
            raise InvalidRequest("prompt: give either prompt or messages", "prompt")
        ids: Any
        if messages is not None:
            field, ids = "messages", self._tokenize("messages", self._render(messages, options), special=False)
        elif options is not None:
            raise refusal("chat_template_kwargs", options, "applies only to messages")
        else:
            field, ids = "prompt", self._tokenize("prompt", prompt, special=True) if isinstance(prompt, str) else prompt
        checked = self._checked_ids(field, ids)
        if not checked:
            raise InvalidRequest(f"{field}: must not be empty", field)
        return checked

    def _tokenize(self, field: str, text: str, *, special: bool) -> list[int]:
        if len(text) > self._longest_text:
            raise InvalidRequest(f"{field}: {len(text):,} characters exceed the context of {self._context:,}", field)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise refusal(field, text[error.start : error.end], "must be valid Unicode") from None
        return list(self._tokenizer.encode(text, add_special_tokens=special, verbose=False)) if text else []

    def _checked_ids(self, field: str, ids: Any) -> list[int]:
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
        if not isinstance(ids, list | tuple | range):
            raise refusal(field, ids, f"must be {'text or ' if field == 'prompt' else ''}a list of token ids")
        if len(ids) > self._context:
            raise InvalidRequest(f"{field}: {len(ids):,} tokens exceed the context of {self._context:,}", field)
        for token_id in ids:
            if isinstance(token_id, bool) or not hasattr(token_id, "__index__") or not 0 <= token_id < self._size:
                raise refusal(field, token_id, f"token ids must be integers in [0, {self._size})")
        return list(map(operator.index, ids))

    def _render(self, messages: Any, options: Any) -> str:
        _check_messages(messages)
        options = {} if options is None else options
        if not isinstance(options, Mapping):
            raise refusal("chat_template_kwargs", options, "must be an object")
        for key in _RESERVED_TEMPLATE_KWARGS:  # a template is code, and no request may carry code
            if key in options:
                raise refusal("chat_template_kwargs", key, "must hold only the template's own variables")
        if not self._tokenizer.chat_template:
            raise InvalidRequest("messages: this model has no chat template, so give it a plain prompt", "messages")
        options = {"add_generation_prompt": not options.get("continue_final_message"), **options}
        try:
            return str(self._tokenizer.apply_chat_template(list(messages), tokenize=False, **options))
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            reason = brief(str(error))
            raise InvalidRequest(f"messages: the model's chat template refused them: {reason}", "messages") from None


def _check_messages(messages: Any) -> None:
    if not isinstance(messages, list | tuple) or not messages:
        raise refusal("messages", messages, "must be a list of at least one message")
    for at, message in enumerate(messages):
        if not isinstance(message, Mapping) or not all(isinstance(message.get(k), str) for k in ("role", "content")):
            raise refusal(f"messages[{at}]", message, "must have a role and a content, both text")
        if not re.fullmatch("[a-z_]+", message["role"]):  # most templates would silently write "User " as a new role
            raise refusal(f"messages[{at}].role", message["role"], "must be a lower-case name, such as user")
