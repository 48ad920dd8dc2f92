"""From the engine's deltas to OpenAI's replies. A whole reply is written as if each choice came in one delta."""

import dataclasses
import functools
import time
import unicodedata
import uuid
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, cast

from logitsmith.contracts import Vocabulary
from logitsmith.contracts.detail import peek_mask
from logitsmith.contracts.vocabulary import spelled
from logitsmith.engine import Delta, Request
from logitsmith.server.openai.logprobs import Logprobs
from logitsmith.server.openai.protocol import Body, CompletionRequest
from logitsmith.server.runtime.json_writer import Nested
from logitsmith.telemetry.records import stats_json
from logitsmith.text.detokenizer import Detokenizer, strips_space

Json = dict[str, Any]


class Reply:
    """Writes the answer to one HTTP request. Deltas come from a `Stream`, so their ids are prompts' positions."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: Body, model: str, vocabulary: Vocabulary) -> None:
        self.id = f"{self.id_prefix}-{uuid.uuid4().hex}"
        self.body = body
        self.prompts = body.prompts()
        self.requests: Sequence[Request] = ()
        self._params = body.params
        self._vocabulary = vocabulary
        self._logprobs = Logprobs(vocabulary.token_bytes, as_ids=body.return_tokens_as_token_ids)
        self._head = {"id": self.id, "created": int(time.time()), "model": model}
        self._begun: set[int] = set()
        self._generated = 0

    def whole(self, deltas: list[Delta]) -> Json:
        """From one delta for each choice. A choice is made only when it is written, since each may echo the prompt."""
        return self._envelope(self.whole_object, deltas) | {"usage": self._usage()}

    def prompt_entries(self, delta: Delta) -> int:
        """How many tokens and logprobs of its prompt may be written with a choice's delta."""
        if self._index(delta) in self._begun or not self._shows_prompt():
            return 0
        request = self.requests[cast(int, delta.request_id)]
        return len(request.prompt_ids) * (1 + (request.params.prompt_logprobs or 0))

    def chunks(self, deltas: list[Delta]) -> Iterator[Json]:
        return map(self._chunk, deltas)

    def _chunk(self, delta: Delta) -> Json:
        chunk = self._envelope(self.chunk_object, [delta])
        return chunk | {"usage": self._usage()} if self.body.stream_options.continuous_usage_stats else chunk

    def closing_chunks(self) -> list[Json]:
        wanted = self.body.stream_options.include_usage
        return [self._envelope(self.chunk_object, []) | {"usage": self._usage()}] if wanted else []

    def _envelope(self, kind: str, deltas: list[Delta]) -> Json:
        """Its choices must be written before the next envelope is made."""
        self._generated += sum(len(delta.token_ids) for delta in deltas)
        return {**self._head, "object": kind, "choices": Nested(map(self._choice, deltas))}

    def _shows_prompt(self) -> bool:
        echoes = isinstance(self.body, CompletionRequest) and self.body.echo
        return echoes or self.body.return_token_ids or self._params.prompt_logprobs is not None

    def _index(self, delta: Delta) -> int:
        return cast(int, delta.request_id) * self._params.n + delta.index

    def _choice(self, delta: Delta) -> Json:
        position, index = cast(int, delta.request_id), self._index(delta)
        first = index not in self._begun
        self._begun.add(index)
        content = self._content(delta, index, position, first)
        ending = {"finish_reason": delta.finish_reason, "stop_reason": delta.stop_reason}
        return {"index": index, **content, **ending, **self._extras(delta)}

    def _content(self, delta: Delta, index: int, position: int, first: bool) -> Json:
        raise NotImplementedError

    def _extras(self, delta: Delta) -> Json:
        extras: Json = {}
        if self.body.return_token_ids:
            extras["token_ids"] = delta.token_ids
        if self._params.stats:
            extras["token_stats"] = map(stats_json, delta.details)
        if self._params.return_sampling_mask:
            extras["sampling_mask"] = Nested(map(peek_mask, delta.details))
        if any(detail.notes for detail in delta.details):
            extras["notes"] = (detail.notes for detail in delta.details)
        if delta.telemetry_lost is not None:
            extras["telemetry_lost"] = delta.telemetry_lost
        if delta.score is not None:
            extras["score"] = delta.score
        return extras

    def _prompt_extras(self, delta: Delta, position: int) -> Json:
        extras: Json = {}
        if self.body.return_token_ids:
            extras["prompt_token_ids"] = self.requests[position].prompt_ids
        if self._params.prompt_logprobs is not None:
            details = delta.prompt_details or ()
            extras["prompt_logprobs"] = self._logprobs.for_prompt(details, self._params.prompt_logprobs)
        return extras

    @functools.cached_property
    def _prompt_tokens(self) -> int:
        return sum(len(request.prompt_ids) for request in self.requests)

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._generated,
            "total_tokens": self._prompt_tokens + self._generated,
            "prompt_tokens_details": {"cached_tokens": sum(each.progress.cached_tokens for each in self.requests)},
        }


class ChatReply(Reply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def chunks(self, deltas: list[Delta]) -> Iterator[Json]:
        """Each choice opens, in order, with no token: the `openai` client's `stream` counts a first chunk twice."""
        count = 0 if self._begun else self._params.n
        openings = [Delta(0, index, prompt_details=deltas[0].prompt_details) for index in range(count)]
        return super().chunks(openings + deltas)

    def _envelope(self, kind: str, deltas: list[Delta]) -> Json:
        """As in vLLM, what concerns the one prompt is beside the choices, in the first chunk."""
        opening = {} if self._begun else self._prompt_extras(deltas[0], 0)
        usage = {"usage": None} if self.body.stream_options.include_usage else {}
        return super()._envelope(kind, deltas) | opening | usage

    def _content(self, delta: Delta, index: int, position: int, first: bool) -> Json:
        logprobs = None if self._params.logprobs is None else self._logprobs.for_chat(delta.details)
        message: Json = {"role": "assistant", "refusal": None} if first else {}
        message["content"] = (delta.text or None) if delta.tool_calls else delta.text
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        if delta.tool_calls:
            message["tool_calls"] = delta.tool_calls
        return {"delta" if self.body.stream else "message": message, "logprobs": logprobs}


class CompletionReply(Reply):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"
    body: CompletionRequest

    def __init__(self, body: CompletionRequest, model: str, vocabulary: Vocabulary) -> None:
        super().__init__(body, model, vocabulary)
        self._cursors: dict[int, _Cursor] = {}

    def _content(self, delta: Delta, index: int, position: int, first: bool) -> Json:
        echoed = self.requests[position].prompt_ids if first and self.body.echo else []
        echo = self._prompt_text(position) if echoed else ""
        content = {"text": echo + delta.text, "logprobs": self._token_logprobs(delta, index, echoed, echo)}
        return content | self._prompt_extras(delta, position) if first else content

    def _prompt_text(self, position: int) -> str:
        if isinstance(prompt := self.prompts[position], str) and self.body.truncate_prompt_tokens is None:
            return prompt
        return spelled(self._vocabulary, self.requests[position].prompt_ids)

    def _token_logprobs(self, delta: Delta, index: int, echoed: list[int], echo: str) -> Json | None:
        if self._params.logprobs is None:
            return None
        if index not in self._cursors:
            skipped = self._vocabulary.special_token_ids if self._params.skip_special_tokens else ()
            strip = strips_space(self._params, self._vocabulary)
            self._cursors[index] = _Cursor(Detokenizer(self._vocabulary.token_bytes, skipped, strip), len(echo))
        offsets = [*_offsets_in(echo, echoed, self._vocabulary), *map(self._cursors[index].advance, delta.token_ids)]
        details = [*(delta.prompt_details or () if echoed else ()), *delta.details]
        return self._logprobs.for_completion(echoed + delta.token_ids, details, offsets, self._params.logprobs)


@dataclasses.dataclass(slots=True)
class _Cursor:
    """Where a choice's next token starts in its text."""

    detokenizer: Detokenizer
    offset: int

    def advance(self, token_id: int) -> int:
        start = self.offset
        self.offset += len(self.detokenizer.push(token_id))
        return start


def _offsets_in(text: str, token_ids: list[int], vocabulary: Vocabulary) -> Iterator[int]:
    """Where each prompt token starts. What the tokenizer added, such as BOS or a first space, takes no room."""
    detokenizer, offset = Detokenizer(vocabulary.token_bytes), 0
    for token_id in token_ids:
        yield offset
        piece = detokenizer.push(token_id)
        if token_id not in vocabulary.special_token_ids or text.startswith(piece, offset):
            offset = _end_of(piece, text, offset)


def _end_of(piece: str, text: str, offset: int) -> int:
    """Where `piece` ends. The tokenizer may have dropped controls from the text, or joined accents to their letters."""
    if text.startswith(piece, offset):
        return offset + len(piece)
    for character in piece:
        while offset < len(text) and text[offset] != character and _is_absorbed(text[offset]):
            offset += 1
        offset += character != " " or text.startswith(" ", offset)
        while offset < len(text) and not character.isascii() and _is_joined(character, text[offset]):
            offset += 1
    return min(offset, len(text))


def _is_absorbed(character: str) -> bool:
    return unicodedata.category(character) in ("Cc", "Mn")


def _is_joined(character: str, following: str) -> bool:
    return following in unicodedata.normalize("NFD", character)[1:]
