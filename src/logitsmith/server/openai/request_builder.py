"""From a checked body to the engine's requests. This is the slow part of admission, and runs off the event loop."""

import hashlib
from typing import Any

from logitsmith.chat import Turn
from logitsmith.engine import Engine, Request
from logitsmith.engine.results import abandon
from logitsmith.params import InvalidRequest, limits
from logitsmith.params.bulk import holds_more_items
from logitsmith.params.errors import refusal
from logitsmith.params.sampling import sequence_count
from logitsmith.params.turns import give_way, to_json
from logitsmith.server.openai.protocol import Body, CompletionRequest
from logitsmith.text.prompts import PromptEncoder

_SORTED_ITEMS = 2**12  # of a `cache_salt`; sorting more keys would hold the GIL for long


class RequestBuilder:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        vocabulary, context = engine.sampler.vocabulary, engine.context
        self._shared_ids = list(range(vocabulary.size))  # a tokenizer makes a new integer, of 32 bytes, for each token
        self._encoder = PromptEncoder(vocabulary, context)
        self._long_encoder = PromptEncoder(
            vocabulary, limits.MAX_UNCUT_CONTEXTS * context, "the limit, before truncation,"
        )

    def requests(self, body: Body, prompts: list[Any], reply_id: str) -> list[Request]:
        """One for each prompt, all in one group. All are checked before any starts."""
        params, reply_format, prompt_ids = body.engine_params(), None, None
        output_ids = body.output_ids()
        # A chat has only one prompt. Its turn is shown `output_ids`, since one with tools or reasoning refuses them.
        chat = prompts[0] | {"output_ids": output_ids} if isinstance(prompts[0], dict) else None
        if turn := Turn.of(chat, params, self._engine.sampler.vocabulary):
            prompt_ids = self._prompt_ids(turn.prompt, body)
            params, reply_format = turn.reply_to(prompt_ids)
        # Made here, the parameters are one object for all prompts, and so have one plan in the sampler.
        params = self._engine.params_for(prompts[0], params)
        if len(prompts) > 1 and (key := (params.extra_args or {}).get("req_id")) is not None:
            raise refusal("extra_args.req_id", key, "cannot be used with several prompts, since it names one log")
        salt = _salt_text(body.cache_salt)
        requests: list[Request] = []
        try:
            for position, prompt in enumerate(prompts):
                give_way()
                request_id = f"{reply_id}-{position}" if len(prompts) > 1 else reply_id
                ids = [self._shared_ids[token_id] for token_id in prompt_ids or self._prompt_ids(prompt, body)]
                ready = requests[0].ready if requests else None  # a preparation that has failed would be begun again
                fields = {"prompt": ids, "output_ids": output_ids, "cache_salt": salt}
                requests.append(self._engine.request(fields, params, request_id, reply_id, ready, reply_format))
            _check_reply_size(requests)
        except BaseException as error:
            abandon(requests)
            if isinstance(error, InvalidRequest) and error.field == "prompt" and len(prompts) > 1:
                raise InvalidRequest(f"{error} (in prompt {len(requests)})", error.field) from None
            raise
        return [body.engine_request(request) for request in requests]

    def _prompt_ids(self, prompt: Any, body: Body) -> list[int]:
        special = isinstance(body, CompletionRequest) and body.add_special_tokens
        if (keep := body.truncate_prompt_tokens) is None:
            return self._encoder.encode(prompt, add_special_tokens=special)[0]
        if keep == -1:
            keep = self._room_for_prompt(body.params.max_tokens)
        ids, _ = self._long_encoder.encode(prompt, add_special_tokens=special)
        return ids[-keep:] if body.truncation_side == "left" else ids[:keep]

    def _room_for_prompt(self, max_tokens: int | None) -> int:
        if (room := self._engine.context - (1 if max_tokens is None else max_tokens)) < 1:
            allowed = f"must be less than the context of {self._engine.context:,} when truncate_prompt_tokens is -1"
            raise refusal("max_tokens", max_tokens, allowed)
        return room


def _salt_text(salt: Any) -> str | None:
    """A short text for any JSON value, since the engine reads it again for each prompt."""
    if salt is None:
        return None
    text = to_json(salt, ensure_ascii=False, sort_keys=not holds_more_items(salt, _SORTED_ITEMS))
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def _check_reply_size(requests: list[Request]) -> None:
    """A search keeps the logprobs of all its sequences, until it knows which are the choices."""
    params = requests[0].params
    generated = sum(request.max_tokens for request in requests) * (params.logprobs or 0)
    scored = sum(len(request.prompt_ids) for request in requests) * (params.prompt_logprobs or 0)
    if (entries := sequence_count(params) * generated + params.n * scored) > limits.MAX_REPLY_LOGPROBS:
        field = "logprobs" if params.logprobs else "prompt_logprobs"
        owners = "the search's sequences" if params.search else "all choices"
        allowed = f"must give at most {limits.MAX_REPLY_LOGPROBS:,} entries for {owners} (lower it or max_tokens)"
        raise refusal(field, entries, allowed)
