"""One turn of a chat that has tools or separate reasoning: its prompt, its grammar and the format of its reply."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Self

from logitsmith.chat import conversation
from logitsmith.chat.calls.format import DESCRIBED, CallFormat
from logitsmith.chat.calls.graph import Calls, fits
from logitsmith.chat.calls.probing import can_show, own_format, takes_encoded_arguments
from logitsmith.chat.grammar import reply_grammar
from logitsmith.chat.reading.checks import Checks
from logitsmith.chat.reading.prose import ParsedProse, Prose, SeparatedProse, prose_template, reply_so_far
from logitsmith.chat.reading.reply import ReplyFormat
from logitsmith.chat.tags import tags_of
from logitsmith.chat.thinking import Thinking, thinking_for
from logitsmith.chat.tools import tool_use
from logitsmith.contracts import Vocabulary
from logitsmith.params import InvalidRequest, SamplingParams, limits
from logitsmith.params.errors import refusal
from logitsmith.params.sampling import with_valid
from logitsmith.params.structured import StructuredOutputs
from logitsmith.processors.grammar.pool import pool_of

TURN_KEYS = ("tools", "tool_choice", "parallel_tool_calls", "separate_reasoning")  # of a prompt with `messages`
# Arguments that are written one by one take about three times the room in a grammar that they take in a schema.
_MOST_GRAMMAR_BYTES = 4 * limits.MAX_GRAMMAR_BYTES


class Turn:
    """Tokenise its `prompt`, which has none of `TURN_KEYS`, and give the ids to `reply_to`."""

    @classmethod
    def of(cls, prompt: Any, params: SamplingParams, vocabulary: Vocabulary) -> Self | None:
        """None for a prompt that can be taken as it is. Raises `InvalidRequest`."""
        if not isinstance(prompt, Mapping):
            return None
        if any(key in prompt for key in TURN_KEYS) or conversation.has_encoded_calls(prompt.get("messages")):
            return cls(prompt, params, vocabulary)
        return None

    def __init__(self, prompt: Mapping[str, Any], params: SamplingParams, vocabulary: Vocabulary) -> None:
        self._params, self._vocabulary = params, vocabulary
        self._use = tool_use(prompt.get("tools"), prompt.get("tool_choice"), prompt.get("parallel_tool_calls"))
        self._separates = prompt.get("separate_reasoning")
        self._check(prompt)
        self._answer_schema = _answer_schema(params) if self._use and not self._use.is_required else None
        self.prompt = {key: value for key, value in prompt.items() if key not in TURN_KEYS}
        self._format = DESCRIBED
        messages = prompt.get("messages")
        if isinstance(messages, list | tuple) and messages and (prompt.get("tools") or self._needs_decoding(messages)):
            self._format = self._call_format()
            self._write_tools(conversation.for_template(messages))

    def reply_to(self, prompt_ids: list[int]) -> tuple[SamplingParams, ReplyFormat | None]:
        """The request's parameters with the grammar for its calls, and how to read the reply, if not as plain text."""
        if not self._use and not self._separates:
            return self._params, None
        tags = tags_of(self._vocabulary)
        calls = Calls.of(self._format, self._use, self._answer_schema, tags) if self._use else None
        thinking = thinking_for(self._params, self._vocabulary, is_expected=not calls)
        if thinking and calls:
            thinking = thinking.without_end(calls.trigger)
        starts_thinking = thinking is not None and thinking.is_left_open(prompt_ids, self._vocabulary)
        params = self._with_grammar(calls, thinking, starts_thinking)
        if calls:
            pool_of(self._vocabulary).preload_validator()
        kept = self._special_tags(thinking)
        skipped = kept if params.skip_special_tokens else []
        return params, ReplyFormat(
            thinking=thinking,
            starts_thinking=starts_thinking,
            calls=calls,
            checks=Checks(self._vocabulary),
            new_prose=self._prose(prompt_ids, skipped),
            kept_ids=frozenset(tags.ids[tag] for tag in kept),
            ignored=(*skipped, *(thinking.headers if thinking else ())),
        )

    def _check(self, prompt: Mapping[str, Any]) -> None:
        if not isinstance(self._separates, bool | None):
            raise refusal("separate_reasoning", self._separates, "must be true or false")
        if self._use and prompt.get("messages") is None:
            raise InvalidRequest("tools: can be used only with messages, not with a plain prompt", "tools")
        if (self._use or self._separates) and (output_ids := prompt.get("output_ids")) is not None:
            raise refusal("output_ids", output_ids, "cannot be used with tools or separate_reasoning")

    def _needs_decoding(self, messages: Sequence[Any]) -> bool:
        """Without tools, a conversation that the template can take as it is stays as it is."""
        if not conversation.has_encoded_calls(messages):
            return False
        has_texts = all(isinstance(each, Mapping) and isinstance(each.get("content"), str) for each in messages)
        return not (has_texts and takes_encoded_arguments(self._vocabulary))

    def _call_format(self) -> CallFormat:
        own, use = own_format(self._vocabulary), self._use
        if own and use and not (fits(own, use.allowed, self._answer_schema) and can_show(self._vocabulary, use.shown)):
            return DESCRIBED
        return own or DESCRIBED

    def _write_tools(self, messages: list[conversation.Message]) -> None:
        tools = self._use.shown if self._use else []
        options = self.prompt.get("chat_template_kwargs") or {}
        has_own_tools = not tools and isinstance(options, Mapping) and "tools" in options  # the caller reads the calls
        if self._format is DESCRIBED and not has_own_tools:
            messages = conversation.as_plain_text(messages, tools, self._vocabulary)
        elif tools and isinstance(options, Mapping):
            self.prompt["chat_template_kwargs"] = {**options, "tools": [tool.as_json() for tool in tools]}
        self.prompt["messages"] = messages

    def _with_grammar(self, calls: Calls | None, thinking: Thinking | None, starts_thinking: bool) -> SamplingParams:
        params = self._params
        if calls:
            grammar = reply_grammar(calls, thinking, starts_thinking, tags_of(self._vocabulary))
            language = self._language(grammar)
            return with_valid(params, structured_outputs=language, structured_outputs_after_thinking=False)
        if thinking and starts_thinking and params.structured_outputs:  # or else the answer would be read as thinking
            markers = {"thinking_start": params.thinking_start or thinking.start}
            ends = params.thinking_end or thinking.ends
            return with_valid(params, structured_outputs_after_thinking=True, thinking_end=ends, **markers)
        return params

    def _language(self, grammar: str) -> StructuredOutputs:
        assert self._use is not None
        given = self._params.structured_outputs
        lenient = not all(tool.is_strict for tool in self._use.allowed) or bool(given and given.lenient)
        options: dict[str, Any] = {"lenient": lenient, "finish_in_budget": bool(given and given.finish_in_budget)}
        if len(grammar.encode(errors="replace")) > _MOST_GRAMMAR_BYTES:
            raise InvalidRequest(f"tools: must fit a grammar of at most {_MOST_GRAMMAR_BYTES:,} bytes", "tools")
        return StructuredOutputs.model_construct(grammar=grammar, **options)

    def _special_tags(self, thinking: Thinking | None) -> list[str]:
        """Those of the formats, which the text of a reply would otherwise leave out."""
        tags = tags_of(self._vocabulary)
        formats = [self._format if self._use else None, thinking]
        texts = _texts([dataclasses.astuple(each) for each in formats if each])
        texts += [text.replace("\\", "") for text in _texts(self._parser_template())]  # some are regexes
        found = {tag for text in texts for tag in tags.within(text)}
        return sorted(tag for tag in found if tags.ids[tag] in self._vocabulary.special_token_ids)

    def _parser_template(self) -> dict[str, Any] | None:
        """The model's own parser knows neither a request's markers, nor an answer that a grammar has shaped."""
        params = self._params
        is_usual = not (params.thinking_start or params.thinking_end or params.structured_outputs)
        return prose_template(self._vocabulary) if self._separates and is_usual else None

    def _prose(self, prompt_ids: list[int], skipped: list[str]) -> Callable[[], Prose]:
        if self._parser_template():
            return partial(ParsedProse, self._vocabulary, reply_so_far(prompt_ids, self._vocabulary))
        return SeparatedProse if self._separates else partial(Prose, skipped)


def _answer_schema(params: SamplingParams) -> Any:
    if not (language := params.structured_outputs):
        return None
    if not language.json_object and language.json_schema is None:
        raise InvalidRequest(
            "structured_outputs: must be json or json_object when the model may call tools", "structured_outputs"
        )
    return {"type": "object"} if language.json_object else language.json_schema


def _texts(data: Any) -> list[str]:
    if isinstance(data, dict | list | tuple):
        return [text for each in (data.values() if isinstance(data, dict) else data) for text in _texts(each)]
    return [data] if isinstance(data, str) else []
