"""Messages that hold tool calls and their results, in the form that a model's template takes."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from logitsmith.chat.calls.format import DESCRIBED, NAME
from logitsmith.chat.tools import Tool
from logitsmith.contracts import Vocabulary
from logitsmith.contracts.chat import render_text
from logitsmith.contracts.vocabulary import once_per_vocabulary
from logitsmith.params import InvalidRequest
from logitsmith.params.errors import refusal
from logitsmith.params.turns import give_way, to_json
from logitsmith.params.types import parse_json

Message = dict[str, Any]

_INSTRUCTIONS = """\
You have these tools, one on each line:
{tools}

To call tools, write a list of one or more calls:
{example}
The user will then give you their results. If you need no tool, just answer."""
_AFTER_RESULTS = "\n\nUse this to answer me."  # a small model otherwise takes the results for the end of the chat


def has_encoded_calls(messages: Any) -> bool:
    """Whether some call's arguments are JSON text, as OpenAI has them. A template would encode them again."""
    conversation = messages if isinstance(messages, list | tuple) else ()
    lists = (message.get("tool_calls") for message in conversation if isinstance(message, Mapping))
    calls = (call for each in lists if isinstance(each, list) for call in each if isinstance(call, Mapping))
    functions = (call.get("function") for call in calls)
    return any(isinstance(each, Mapping) and isinstance(each.get("arguments"), str) for each in functions)


def for_template(messages: Sequence[Any]) -> list[Message]:
    """As transformers has them: a call's arguments are an object, and a result has the name of its tool."""
    names: dict[str, str] = {}  # by the id of a call
    converted = []
    for at, given in enumerate(messages):
        give_way()
        message = _decoded(given, f"messages[{at}]")
        names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ()) if "id" in call}
        if message["role"] == "tool" and isinstance(call_id := message.get("tool_call_id"), str) and call_id in names:
            message.setdefault("name", names[call_id])
        converted.append(message)
    return converted


def as_plain_text(messages: list[Message], tools: list[Tool], vocabulary: Vocabulary) -> list[Message]:
    """For a template that knows no tools: their description, the calls and the results all become content."""
    plain: list[Message] = []
    results: list[str] = []
    for message, following in zip(messages, [*messages[1:], {}], strict=True):
        if message["role"] != "tool":
            plain.append(_with_calls_as_text(message))
            continue
        results.append(f"The result of {message.get('name', 'the call')}: {message['content']}")
        if following.get("role") != "tool":  # many templates refuse two turns of the user in a row
            plain.append({"role": "user", "content": "\n".join(results) + _AFTER_RESULTS})
            results = []
    return _with_instructions(plain, _instructions(tools), vocabulary) if tools else plain


def _decoded(message: Any, path: str) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise refusal(path, message, "must have a role and a content, both text")
    calls, content = message.get("tool_calls") or [], message.get("content")
    if not isinstance(calls, list) or (calls and message["role"] != "assistant"):
        raise refusal(f"{path}.tool_calls", calls, "must be a list, and only the assistant may have one")
    if not isinstance(content, str) and not (calls and content is None):
        raise refusal(f"{path}.content", content, "must be text")
    decoded = {key: value for key, value in message.items() if key != "tool_calls"} | {"content": content or ""}
    if calls:
        decoded["tool_calls"] = [_decoded_call(call, f"{path}.tool_calls[{at}]") for at, call in enumerate(calls)]
    return decoded


def _decoded_call(call: Any, path: str) -> dict[str, Any]:
    give_way()
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise refusal(path, call, 'must be {"id": ..., "function": {"name": ..., "arguments": ...}}')
    arguments = function.get("arguments") or {}
    try:
        arguments = parse_json(arguments) if isinstance(arguments, str) else arguments
    except ValueError as error:
        raise InvalidRequest(f"{path}.function.arguments: {error}", "messages") from None
    if not isinstance(arguments, dict):
        raise refusal(f"{path}.function.arguments", arguments, "must be a JSON object")
    identity = {"id": call["id"]} if isinstance(call.get("id"), str) else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _with_calls_as_text(message: Message) -> Message:
    functions = [call["function"] for call in message.get("tool_calls", ())]
    calls = [(each["name"], to_json(each["arguments"], ensure_ascii=False)) for each in functions]
    content = "\n".join(filter(None, [message["content"], _calls_text(calls) if calls else ""]))
    return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": content}


def _calls_text(calls: list[tuple[str, str]]) -> str:
    texts = (DESCRIBED.head.replace(NAME, name) + arguments for name, arguments in calls)
    return DESCRIBED.opening + (DESCRIBED.ending.more or "").join(texts) + DESCRIBED.ending.last


def _instructions(tools: list[Tool]) -> str:
    listed = "\n".join(json.dumps(tool.as_json()["function"], ensure_ascii=False) for tool in tools)
    return _INSTRUCTIONS.format(tools=listed, example=_calls_text([("the tool's name", "{its arguments as JSON}")]))


def _with_instructions(messages: list[Message], instructions: str, vocabulary: Vocabulary) -> list[Message]:
    first, *rest = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{instructions}"}, *rest]
    if _shows_system_message(vocabulary):
        return [{"role": "system", "content": instructions}, *messages]
    return [first | {"content": f"{instructions}\n\n{first['content']}"}, *rest]


@once_per_vocabulary
def _shows_system_message(vocabulary: Vocabulary) -> bool:
    messages = [{"role": "system", "content": "Sx7"}, {"role": "user", "content": "Qx7"}]
    try:
        return "Sx7" in render_text(vocabulary, messages, {"add_generation_prompt": True})
    except ValueError:
        return False
