"""A request's `tools`, `tool_choice` and `parallel_tool_calls`, checked."""

import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from logitsmith.params import InvalidRequest, limits
from logitsmith.params.errors import one_line, refusal
from logitsmith.params.types import plain_json

MAX_TOOLS = 512
_NAME = re.compile(r"[\w.:-]{1,128}")
_CHOICES = 'must be "none", "auto", "required", or {"type": "function", "function": {"name": ...}}'


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str
    parameters: dict[str, Any]  # a JSON schema
    is_strict: bool

    def as_json(self) -> dict[str, Any]:
        """The form that chat templates take."""
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


@dataclass(frozen=True, slots=True)
class ToolUse:
    shown: list[Tool]  # to the model
    allowed: list[Tool]  # in this reply
    is_required: bool
    is_parallel: bool


def tool_use(tools: Any, choice: Any, parallel: Any) -> ToolUse | None:
    """None if the reply can call no tool. Raises `InvalidRequest`."""
    shown = _tools([] if tools is None else tools)
    if not isinstance(parallel, bool | None):
        raise refusal("parallel_tool_calls", parallel, "must be true or false")
    if choice == "none" or (choice in (None, "auto") and not shown):
        return None
    if not shown:
        raise refusal("tool_choice", choice, "needs at least one tool in tools")
    if choice in (None, "auto", "required"):
        return ToolUse(shown, shown, choice == "required", parallel is not False)
    if isinstance(choice, Mapping) and isinstance(subset := choice.get("allowed_tools"), Mapping):
        return ToolUse(shown, _subset(subset, shown), subset["mode"] == "required", parallel is not False)
    return ToolUse(shown, [_named(choice, shown)], is_required=True, is_parallel=False)


def _tools(given: Any) -> list[Tool]:
    if not isinstance(given, list | tuple) or len(given) > MAX_TOOLS:
        raise refusal("tools", given, f"must be a list of at most {MAX_TOOLS} tools")
    described = [_described(tool, f"tools[{at}]") if inspect.isroutine(tool) else tool for at, tool in enumerate(given)]
    try:
        plain = plain_json(described, limits.MAX_GRAMMAR_BYTES)
    except ValueError as error:
        raise InvalidRequest(f"tools: {error}", "tools") from None
    tools: dict[str, Tool] = {}
    for at, each in enumerate(plain):
        tool = _tool(each, f"tools[{at}]")
        if tools.setdefault(tool.name, tool) is not tool:
            raise refusal(f"tools[{at}].function.name", tool.name, "must differ from the other tools' names")
    return list(tools.values())


def _described(function: Any, path: str) -> dict[str, Any]:
    """A Python function as a tool, from its annotations and its docstring."""
    from transformers.utils.chat_template_utils import get_json_schema

    try:
        return get_json_schema(function)
    except Exception as error:  # transformers' errors for annotations and docstrings have no other common base
        raise InvalidRequest(f"{path}: {one_line(error)}", "tools") from None


def _tool(given: Any, path: str) -> Tool:
    if isinstance(given, dict) and given.get("type", "function") != "function":
        raise refusal(f"{path}.type", given["type"], 'must be "function"')
    if not isinstance(given, dict) or not isinstance(function := given.get("function", given), dict):
        raise refusal(path, given, 'must be {"type": "function", "function": {"name": ..., "parameters": ...}}')
    name, description, strict = function.get("name"), function.get("description"), function.get("strict")
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise refusal(f"{path}.function.name", name, "must be 1 to 128 letters, digits or characters of '_.:-'")
    if not isinstance(description, str | None):
        raise refusal(f"{path}.function.description", description, "must be text")
    if not isinstance(strict, bool | None):
        raise refusal(f"{path}.function.strict", strict, "must be true or false")
    if "input_schema" in function:  # or else the tool would silently have no arguments
        raise refusal(f"{path}.function.input_schema", function["input_schema"], "must be named parameters")
    return Tool(name, description or "", _parameters(function.get("parameters"), path), bool(strict))


def _parameters(schema: Any, path: str) -> dict[str, Any]:
    if schema is None or schema == {}:
        return {"type": "object", "properties": {}}
    if not isinstance(schema, dict) or schema.get("type", "object") not in ("object", ["object"]):
        raise refusal(f"{path}.function.parameters", schema, "must be the JSON schema of an object")
    return {"type": "object"} | schema


def _subset(subset: Mapping[str, Any], tools: list[Tool]) -> list[Tool]:
    names = subset.get("tools")
    if subset.get("mode") not in ("auto", "required") or not isinstance(names, list) or not 0 < len(names) <= MAX_TOOLS:
        allowed = f'must have the mode "auto" or "required", and a list of 1 to {MAX_TOOLS} tools'
        raise refusal("tool_choice.allowed_tools", subset, allowed)
    wanted = {_named(name, tools).name for name in names}
    return [tool for tool in tools if tool.name in wanted]


def _named(choice: Any, tools: list[Tool]) -> Tool:
    if not isinstance(choice, Mapping) or not isinstance(function := choice.get("function"), Mapping):
        raise refusal("tool_choice", choice, _CHOICES)
    for tool in tools:
        if tool.name == function.get("name"):
            return tool
    raise refusal("tool_choice", function.get("name"), "must name a function that is in tools")
