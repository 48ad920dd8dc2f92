"""Fields of OpenAI's and vLLM's protocols that mean nothing here. None that would change the answer is ignored."""

from collections.abc import Mapping
from typing import Any

from logitsmith.params.errors import refusal

HARMLESS = frozenset(
    {
        *("user", "safety_identifier", "metadata", "store", "service_tier", "parallel_tool_calls"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
        *("priority", "request_id", "session_id", "stream_interval", "include_reasoning"),
        *("guided_decoding_backend", "spaces_between_special_tokens"),
    }
)

# What each field asks for, and the values besides null with which it asks for nothing.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "tools": ("tool calling", []),
    "tool_choice": ("tool calling", "none", "auto"),
    "functions": ("tool calling", []),
    "function_call": ("tool calling", "none", "auto"),
    "modalities": ("output other than text", ["text"]),
    "audio": ("audio",),
    "web_search_options": ("web search",),
    "moderation": ("moderation",),
    "reasoning_effort": ("a reasoning effort (see thinking_token_budget)",),
    "verbosity": ("a verbosity", "medium"),
    "suffix": ("insertion before a suffix", ""),
    "use_beam_search": ('this way to ask for beams (see search, with the method "beam")', False),
    "length_penalty": ('a length penalty of its own (see search, with the method "beam")', 1),
    "early_stopping": ('an early end of the beams (see search, with the method "beam")', False),
    "prompt_embeds": ("a prompt of embeddings",),
    "documents": ("a list of documents", []),
    "chat_template": ("a template in the request",),
    "logits_processors": ("code named in the request (see processors)", []),
    "logprob_token_ids": ("a choice of the tokens to report",),
    "guided_whitespace_pattern": ("a whitespace pattern",),
    "structural_tag": ("a structural tag",),
    "kv_transfer_params": ("cache transfer",),
    "mm_processor_kwargs": ("input other than text", {}),
}

# The same for the keys of vLLM's `structured_outputs`, which a client that serialises its dataclass always sends.
_UNSUPPORTED_IN_STRUCTURED: dict[str, tuple[Any, ...]] = {
    "disable_any_whitespace": ("a choice of whitespace", False),
    "whitespace_pattern": ("a whitespace pattern",),
    "disable_additional_properties": ("a change to the schema (see additionalProperties)", False),
    "structural_tag": ("a structural tag",),
    "disable_fallback": ("a choice of back end", False, True),
}


def without_unsupported(body: Mapping[str, Any]) -> dict[str, Any]:
    """The rest of a request's fields. Refuses one that asks for what the server lacks."""
    rest = {name: value for name, value in _supported(body, UNSUPPORTED).items() if name not in HARMLESS}
    if isinstance(structured := rest.get("structured_outputs"), dict):
        rest["structured_outputs"] = _supported(structured, _UNSUPPORTED_IN_STRUCTURED, "structured_outputs.")
    return rest


def _supported(fields: Mapping[str, Any], unsupported: dict[str, tuple[Any, ...]], path: str = "") -> dict[str, Any]:
    for name, (feature, *neutral) in unsupported.items():
        if fields.get(name) not in (None, *neutral):
            raise refusal(path + name, fields[name], f"{feature} is not supported")
    return {name: value for name, value in fields.items() if name not in unsupported}
