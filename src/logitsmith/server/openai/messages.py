"""OpenAI's messages, as the plain text ones that a chat template takes."""

from typing import Any, Literal

import pydantic

from logitsmith.params.errors import refusal
from logitsmith.params.turns import give_way

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_UNSUPPORTED_KEYS = {
    "function_call": "the old form of tool calling is not supported (use tool_calls)",
    "audio": "audio is not supported",
}


class Part(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True)

    type: Literal["text"]
    text: str


class Function(pydantic.BaseModel):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = pydantic.Field(None, description="The JSON schema of its arguments.")
    strict: bool | None = pydantic.Field(None, description="Refuse a schema that a grammar cannot enforce whole.")


class Tool(pydantic.BaseModel):
    type: Literal["function"]
    function: Function


class Message(pydantic.BaseModel):
    """One turn. Other keys, such as `tool_calls` and `reasoning_content`, go to the chat template."""

    model_config = pydantic.ConfigDict(strict=True, extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None


def plain_messages(messages: Any) -> list[dict[str, Any]]:
    """`Message` only describes the shape: pydantic's complaints about a union would not say what is unsupported."""
    if not isinstance(messages, list) or not messages:
        raise refusal("messages", messages, "must be a list of at least one message")
    return [_plain(message, f"messages[{at}]") for at, message in enumerate(messages)]


def _plain(message: Any, path: str) -> dict[str, Any]:
    give_way()
    if not isinstance(message, dict):
        raise refusal(path, message, "must be an object with a role and a content")
    for key, reason in _UNSUPPORTED_KEYS.items():
        if message.get(key):
            raise refusal(f"{path}.{key}", message[key], reason)
    role, content = _role(message.get("role"), f"{path}.role"), message.get("content")
    if content is None and role == "assistant":
        content = message.get("refusal") or ""
    given = {key: value for key, value in message.items() if value is not None and key not in _UNSUPPORTED_KEYS}
    return given | {"role": role, "content": _text(content, f"{path}.content")}


def _role(role: Any, path: str) -> str:
    if role == "function":
        raise refusal(path, role, 'must be "tool", since the old form of tool calling is not supported')
    if not isinstance(role, str) or role not in _ROLES:
        raise refusal(path, role, f"must be one of {', '.join(_ROLES)}")
    return _ROLES[role]


def _text(content: Any, path: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise refusal(path, content, "must be text or a list of text parts")
    return "\n".join(_part(part, f"{path}[{at}]") for at, part in enumerate(content))


def _part(part: Any, path: str) -> str:
    kind = part.get("type") if isinstance(part, dict) else None
    if kind is not None and kind not in ("text", "refusal"):
        raise refusal(f"{path}.type", kind, 'must be "text", since images, audio and files are not supported')
    if kind is None or not isinstance(text := part.get(kind), str):
        raise refusal(path, part, 'must be {"type": "text", "text": "..."}')
    return text
