"""From a caller's prompt or conversation to checked token ids. Safe on any thread."""

import hashlib
import itertools
import operator
import re
from collections.abc import Mapping, Sequence, Sized
from typing import Any

from logitsmith.contracts import Vocabulary
from logitsmith.contracts.chat import has_chat_template, render_chat
from logitsmith.contracts.readers import MistralReader
from logitsmith.contracts.vocabulary import has_prefix_space, reader_of
from logitsmith.params import InvalidRequest, SamplingParams
from logitsmith.params.bulk import holds_more_items
from logitsmith.params.errors import brief, refusal
from logitsmith.params.sampling import with_valid
from logitsmith.params.turns import borrowing, give_way, slices

PROMPT_KEYS = ("prompt", "messages", "chat_template_kwargs", "output_ids", "cache_salt")
# Text, token ids, or a mapping with `prompt` or `messages` and any other of PROMPT_KEYS.
Prompt = str | Sequence[int] | Mapping[str, Any]
_RESERVED_TEMPLATE_KWARGS = ("chat_template", "tokenize", "return_assistant_tokens_mask")
_PIECE = 2**15  # characters that are tokenised at a time, when a long text is only counted
_CHARACTER_BYTES = 200  # that a tokenizer needs while it works
_FREE_CHARACTERS = 2**18  # up to these, that memory is not counted: a server tokenises one long text at a time
_PREDICTED_CHARACTERS = 8  # of a prediction that are read, for each token of the context
_ITEMS_PER_TOKEN = 3  # a message is an item, and so are its role and its content
_SPARE_ITEMS = 2**16  # for what a template is given and does not write


class PromptEncoder:
    """Refuses a prompt of more than `limit` tokens, and calls that limit by `limit_name`."""

    def __init__(self, vocabulary: Vocabulary, limit: int, limit_name: str = "the context") -> None:
        self._vocabulary, self._tokenizer = vocabulary, vocabulary.tokenizer
        self._size = vocabulary.size
        self._limit, self._limit_text = limit, f"{limit_name} of {limit:,}"
        self._longest_token = max(map(len, vocabulary.token_bytes))
        self._is_mistral = isinstance(reader_of(vocabulary), MistralReader)
        self._has_prefix_space = has_prefix_space(vocabulary)
        # The token that the tokenizer puts before a text, if any. Its `bos_token_id` may be another, or go unused.
        first, bare = (self._tokenizer.encode("a", add_special_tokens=special)[:1] for special in (True, False))
        self._bos = first[0] if first and first != bare else None

    def encode(self, prompt: Prompt, *, add_special_tokens: bool = True) -> tuple[list[int], list[int]]:
        """The prompt's ids, and the output ids to continue from. Only plain text gets the tokenizer's BOS and such."""
        fields = prompt if isinstance(prompt, Mapping) else {"prompt": prompt}
        for key in fields:
            if key not in PROMPT_KEYS:
                raise refusal("prompt", key, f"each key must be one of {', '.join(PROMPT_KEYS)}")
        prompt_ids, output_ids = self._prompt_ids(fields, add_special_tokens), fields.get("output_ids")
        return prompt_ids, [] if output_ids is None else self._checked_ids("output_ids", output_ids)

    def params_for(self, prompt: Prompt, params: SamplingParams) -> SamplingParams:
        """`params`, with the prediction as token ids, and `strip_prefix_space` on if the output starts a chat reply."""
        changes: dict[str, Any] = {}
        if self._has_prefix_space and not params.strip_prefix_space and _starts_a_reply(prompt):
            changes["strip_prefix_space"] = True
        if params.prediction and (prediction := self._prediction_ids(params.prediction)) is not params.prediction:
            changes["prediction"] = prediction
        return with_valid(params, **changes) if changes else params

    def _prediction_ids(self, prediction: str | tuple[int, ...]) -> tuple[int, ...]:
        """No output is longer than the context, so the rest of a longer prediction is dropped."""
        if isinstance(prediction, str):
            text = prediction[: min(_PREDICTED_CHARACTERS * self._limit, _FREE_CHARACTERS)]
            prediction = tuple(self._ids("prediction", text.encode(errors="replace").decode(), special=False))
        prediction = prediction[: self._limit]
        if (largest := max(prediction, default=0)) >= self._size:
            raise refusal("prediction", largest, f"must be token ids from 0 to {self._size - 1}")
        return prediction

    def _prompt_ids(self, fields: Mapping[str, Any], special: bool) -> list[int]:
        prompt, messages, options = (fields.get(key) for key in ("prompt", "messages", "chat_template_kwargs"))
        if (prompt is None) == (messages is None):
            raise InvalidRequest("prompt: give either prompt or messages", "prompt")
        ids: Any
        if messages is not None:
            field, ids = "messages", self._conversation_ids(messages, options)
        elif options is not None:
            raise refusal("chat_template_kwargs", options, "applies only to messages")
        else:
            field, ids = "prompt", self._tokenize("prompt", prompt, special) if isinstance(prompt, str) else prompt
        checked = self._checked_ids(field, ids)
        if not checked:
            raise InvalidRequest(f"{field}: must not be empty", field)
        return checked

    def _tokenize(self, field: str, text: str, special: bool) -> list[int]:
        self._check_text(field, text)
        if len(text) <= _FREE_CHARACTERS:
            return self._ids(field, text, special) if text else []
        with borrowing(_CHARACTER_BYTES * len(text)):
            return self._ids(field, text, special)

    def _check_text(self, field: str, text: str) -> None:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise refusal(field, text[error.start : error.end], "must be text that UTF-8 can encode") from None
        if self._is_surely_too_long(field, text):
            raise InvalidRequest(f"{field}: must fit {self._limit_text} tokens, got {len(text):,} characters", field)

    def _is_surely_too_long(self, field: str, text: str) -> bool:
        """A long text is first counted piece by piece, which takes little memory and can give way."""
        if len(text) > self._limit * self._longest_token:
            return True
        if len(text) <= max(self._limit, _PIECE):
            return False
        pieces = (text[start : start + _PIECE] for start in range(0, len(text), _PIECE))
        # A cut can add tokens: those that the token across it falls into, and a few where the next piece starts anew.
        counts = (len(self._ids(field, piece, special=False)) - 2 * self._longest_token for piece in pieces)
        return any(total > self._limit for total in itertools.accumulate(counts))

    def _ids(self, field: str, text: str, special: bool) -> list[int]:
        give_way()
        try:
            # Mistral's tokenizers read a control token's text as plain text, which is wrong for a rendered template.
            if self._is_mistral and text.startswith(self._tokenizer.bos_token):
                return reader_of(self._vocabulary).encode(text)
            ids = list(self._tokenizer.encode(text, add_special_tokens=special, verbose=False))
        except ValueError as error:  # as from tiktoken's regex, on a very long run of spaces
            raise InvalidRequest(f"{field}: the tokenizer refused it: {brief(str(error))}", field) from None
        return ids[1:] if special and ids[:2] == [self._bos, self._bos] else ids

    def _checked_ids(self, field: str, ids: Any) -> list[int]:
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
        if not isinstance(ids, list | tuple | range):
            raise refusal(field, ids, f"must be {'text or ' if field == 'prompt' else ''}a list of token ids")
        if len(ids) > self._limit:
            raise InvalidRequest(f"{field}: must fit {self._limit_text} tokens, got {len(ids):,} tokens", field)
        return checked_token_ids(field, ids, self._size)

    def _conversation_ids(self, messages: Any, options: Any) -> list[int]:
        options = {} if options is None else options
        self._check_size(messages, options)
        _check_messages(messages)
        _check_options(options)
        if not has_chat_template(self._vocabulary):
            raise InvalidRequest("messages: this model has no chat template, so give it a plain prompt", "messages")
        options = {"add_generation_prompt": not options.get("continue_final_message"), **options}
        if self._is_mistral:  # it tokenises as it renders
            self._check_text("messages", "\n".join(message["content"] for message in messages))
        try:
            rendered = render_chat(self._vocabulary, list(messages), options)
        except ValueError as error:
            reason = brief(str(error))
            raise InvalidRequest(f"messages: the model's chat template refused them: {reason}", "messages") from None
        return self._tokenize("messages", rendered, special=False) if isinstance(rendered, str) else rendered

    def _check_size(self, messages: Any, options: Any) -> None:
        """A template can take seconds over what could never fit: each message or item that it writes takes a token."""
        if isinstance(messages, list | tuple) and len(messages) > self._limit:
            message = f"messages: must fit {self._limit_text} tokens, got {len(messages):,} messages"
            raise InvalidRequest(message, "messages")
        most = _ITEMS_PER_TOKEN * self._limit + _SPARE_ITEMS
        for field, value in (("messages", messages), ("chat_template_kwargs", options)):
            if holds_more_items(value, most):
                raise InvalidRequest(f"{field}: must fit {self._limit_text} tokens, got over {most:,} items", field)


def checked_token_ids(field: str, ids: Sequence[Any], vocab_size: int) -> list[int]:
    for token_id in itertools.chain.from_iterable(slices(ids)):
        if isinstance(token_id, bool) or not hasattr(token_id, "__index__") or not 0 <= token_id < vocab_size:
            raise refusal(field, token_id, f"must be token ids from 0 to {vocab_size - 1}")
    return list(map(operator.index, ids))


def room_for_output(context: int, prompt_ids: Sized, output_ids: Sized, params: SamplingParams) -> int:
    """The most tokens that the whole output can have. A request that has no room for another one is refused."""
    room = context - len(prompt_ids)
    if len(output_ids) + (params.max_tokens != 0) > room:
        length = len(prompt_ids) + len(output_ids)
        message = f"prompt: must leave room for output in the context of {context:,} tokens, got {length:,} tokens"
        raise InvalidRequest(message, "prompt")
    return room


def cache_salt_of(prompt: Prompt) -> bytes | None:
    """A digest of the prompt's `cache_salt`. The cache keeps it for long, and a salt may be of any size."""
    salt = prompt.get("cache_salt") if isinstance(prompt, Mapping) else None
    if not isinstance(salt, str | None):
        raise refusal("cache_salt", salt, "must be text")
    return None if salt is None else hashlib.sha256(salt.encode(errors="surrogatepass")).digest()


def _starts_a_reply(prompt: Prompt) -> bool:
    if not isinstance(prompt, Mapping) or prompt.get("messages") is None:
        return False
    options = prompt.get("chat_template_kwargs")
    return not (isinstance(options, Mapping) and options.get("continue_final_message"))


def _check_options(options: Any) -> None:
    if not isinstance(options, Mapping):
        raise refusal("chat_template_kwargs", options, "must be an object")
    for key in _RESERVED_TEMPLATE_KWARGS:  # a template is code, and no request may carry code
        if key in options:
            raise refusal("chat_template_kwargs", key, "must hold only the template's own variables")


def _check_messages(messages: Any) -> None:
    if not isinstance(messages, list | tuple) or not messages:
        raise refusal("messages", messages, "must be a list of at least one message")
    for at, message in enumerate(messages):
        if not isinstance(message, Mapping) or not all(isinstance(message.get(k), str) for k in ("role", "content")):
            raise refusal(f"messages[{at}]", message, "must have a role and a content, both text")
        if not re.fullmatch("[a-z_]+", message["role"]):  # most templates would silently write "User " as a new role
            raise refusal(f"messages[{at}].role", message["role"], "must be a lower-case name, such as user")
