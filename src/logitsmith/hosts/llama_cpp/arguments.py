"""Which of llama-cpp-python's own arguments may stand beside `sampling_params`."""

import inspect
from collections.abc import Callable
from typing import Any

from logitsmith.params import InvalidRequest, SamplingParams
from logitsmith.params.errors import refusal

COMPLETION = ("prompt", "stream", "model", "max_tokens", "stop", "stopping_criteria")
CHAT = ("messages", "stream", "model", "max_tokens", "stop", "tools", "tool_choice", "functions", "function_call")

_NO_GRAMMAR = "needs llama.cpp's own sampler (use structured_outputs in sampling_params)"
_REASONS = {
    "grammar": _NO_GRAMMAR,
    "response_format": _NO_GRAMMAR,
    "logits_processor": "needs llama.cpp's own sampler (register it with logitsmith.batch.from_callable)",
    "echo": "is not available with sampling_params",
    "suffix": "is not available with sampling_params",
}


def given_arguments(method: Callable[..., Any], allowed: tuple[str, ...], *args: Any, **named: Any) -> dict[str, Any]:
    """The arguments of a call to one of llama-cpp-python's methods, by name, if none of them would go unused."""
    given = inspect.signature(method).bind(*args, **named).arguments
    for name, value in given.items():
        changes_nothing = value is None or value is False or value == {"type": "text"}
        if name not in allowed and not changes_nothing:
            raise refusal(name, value, _REASONS.get(name, "must be set inside sampling_params, not beside it"))
    return {name: value for name, value in given.items() if name in allowed}


def check_chat(params: SamplingParams, given: dict[str, Any]) -> None:
    if params.ignore_eos:
        raise refusal("ignore_eos", True, "cannot be used in a chat, whose handler stops at EOS")
    if given.get("tool_choice") == "required":
        raise refusal("tool_choice", "required", _NO_GRAMMAR)


def from_chat_handler(named: dict[str, Any]) -> dict[str, Any]:
    """What counts of a chat handler's call for a completion. Its sampling arguments are only the host's defaults."""
    if named.get("grammar") is not None:
        raise InvalidRequest(f"tools: this chat format calls them with a grammar, which {_NO_GRAMMAR}", "tools")
    return {name: value for name, value in named.items() if name in COMPLETION}


def with_limits(params: SamplingParams, max_tokens: int | None, stop: str | list[str] | None) -> SamplingParams:
    """`params` with the call's own limits too: every stop string counts, and the smaller `max_tokens`."""
    changes: dict[str, Any] = {}
    if max_tokens is not None and max_tokens > 0:  # the host reads anything less as no limit
        changes["max_tokens"] = max_tokens if params.max_tokens is None else min(max_tokens, params.max_tokens)
    if stop:
        changes["stop"] = (*params.stop, *([stop] if isinstance(stop, str) else stop))
    return params.replace(**changes) if changes else params
