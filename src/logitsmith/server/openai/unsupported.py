"""Fields of other servers' protocols that mean nothing here. None that would change the answer is ignored."""

from collections.abc import Mapping
from typing import Any

from logitsmith.params import InvalidRequest, StructuredOutputs
from logitsmith.params.bulk import field_keys, limit_unknown_keys
from logitsmith.params.errors import refusal

HARMLESS = frozenset(
    {
        *("user", "safety_identifier", "metadata", "store", "service_tier", "parallel_tool_calls"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
        *("priority", "request_id", "session_id", "stream_interval", "include_reasoning"),
        *("guided_decoding_backend", "spaces_between_special_tokens"),
        # Speed, caching and progress, in llama.cpp and text-generation-webui; SillyTavern's address of the server.
        *("cache_prompt", "id_slot", "n_cache_reuse", "timings_per_token", "return_progress", "backend_sampling"),
        *("max_tokens_second", "prompt_lookup_num_tokens", "static_cache", "speculative_ngram", "api_server"),
        *("smoothing_curve", "negative_prompt"),  # they act only with smoothing_factor and guidance_scale
        # How Ollama loads a model, and what it or llama.cpp keeps of a context that overflows, as ours never does.
        *("keep_alive", "num_ctx", "num_batch", "num_gpu", "num_thread", "use_mmap", "use_mlock"),
        *("num_keep", "n_keep", "n_discard"),
    }
)

# What each field asks for, and the values besides null with which it asks for nothing.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "tools": ("tool calling outside a chat", []),
    "tool_choice": ("tool calling outside a chat", "none", "auto"),
    "separate_reasoning": ("separate reasoning outside a chat", False),
    "top_logprobs": ("this field outside a chat (use logprobs)", 0),
    "functions": ("this field (use tools)", []),
    "function_call": ("this field (use tool_choice)", "none", "auto"),
    "modalities": ("output other than text", ["text"]),
    "audio": ("audio",),
    "web_search_options": ("web search",),
    "moderation": ("moderation",),
    "reasoning_effort": ("a reasoning effort (see thinking_token_budget)", "none"),
    "finish_in_budget": ("this field (use structured_outputs.finish_in_budget)", False),
    "lenient": ("this field (use structured_outputs.lenient)", False),
    "verbosity": ("a verbosity", "medium"),
    "suffix": ("insertion before a suffix", ""),
    "use_beam_search": ('this field (use search with the method "beam")', False),
    "length_penalty": ('a length penalty outside a search (see search with the method "beam")', 1),
    "early_stopping": ('an early end of the beams (see search with the method "beam")', False),
    "prompt_embeds": ("a prompt of embeddings",),
    "documents": ("a list of documents", []),
    "chat_template": ("a template in the request",),
    "logits_processors": ("code named in the request (see processors)", []),
    "logprob_token_ids": ("choosing the tokens to report",),
    "guided_whitespace_pattern": ("a whitespace pattern",),
    "structural_tag": ("a structural tag",),
    "kv_transfer_params": ("cache transfer",),
    "mm_processor_kwargs": ("input other than text", {}),
    # llama.cpp, text-generation-webui, KoboldCpp, Ollama and SillyTavern.
    "tfs": ("tail-free sampling", 1),
    "tfs_z": ("tail-free sampling", 1),
    "top_a": ("top-a sampling (see min_p)", 0),
    "min_keep": ("keeping more than one token through truncation", 0, 1),
    "smoothing_factor": ("quadratic sampling", 0),
    "skew": ("skew sampling", 0),
    "penalty_alpha": ("contrastive search", 0),
    "guidance_scale": ("classifier-free guidance", 1),
    "encoder_repetition_penalty": ("a penalty on tokens that the prompt lacks", 1),
    "rep_pen_slope": ("a repetition penalty that fades", 1),
    "repetition_decay": ("a repetition penalty that fades", 0),
    "num_beams": ('this field (use search with the method "beam")', 1),
    "min_length": ("a minimum length that counts the prompt (see min_tokens)", 0),
    "auto_max_new_tokens": ("this field (use a max_tokens of -1)", False),
    "add_bos_token": ("a chat without its template's special tokens", True),
    "trim_stop": ("this field (use include_stop_str_in_output)", True),
    "grammar_lazy": ("a grammar that waits for a trigger", False),
    "grammar_retain_state": ("a grammar that goes on from the last request", False),
    "post_sampling_probs": ("this field (use logprobs_mode)", False),
    "return_tokens": ("this field (use return_token_ids)", False),
    "reasoning_format": ("this field (use separate_reasoning)", "none", "auto"),
    "think": ("this field (use chat_template_kwargs)",),
    "enable_thinking": ("this field (use chat_template_kwargs)",),
    "format": ("this field (use response_format)", ""),
    "n_indent": ("a minimum indentation", 0),
    "t_max_predict_ms": ("a time limit", 0, -1),
    "lora": ("a LoRA adapter", []),
}

# The same for the keys of vLLM's `structured_outputs`, which a client that serialises its dataclass always sends.
_UNSUPPORTED_IN_STRUCTURED: dict[str, tuple[Any, ...]] = {
    "disable_any_whitespace": ("a choice of whitespace", False),
    "whitespace_pattern": ("a whitespace pattern",),
    "disable_additional_properties": ("a change to the schema (see additionalProperties)", False),
    "structural_tag": ("a structural tag",),
    "disable_fallback": ("a choice of back end", False, True),
}


def without_unsupported(body: Mapping[str, Any], faults: list[InvalidRequest]) -> dict[str, Any]:
    """The rest of a request's fields. Each that asks for what the server lacks is added to `faults`."""
    faults += _refusals(body, UNSUPPORTED)
    rest = {name: value for name, value in body.items() if name not in UNSUPPORTED and name not in HARMLESS}
    if isinstance(structured := rest.get("structured_outputs"), dict):
        faults += _refusals(structured, _UNSUPPORTED_IN_STRUCTURED, "structured_outputs.")
        limited = limit_unknown_keys(structured, {*field_keys(StructuredOutputs), *_UNSUPPORTED_IN_STRUCTURED})
        rest["structured_outputs"] = {key: limited[key] for key in limited if key not in _UNSUPPORTED_IN_STRUCTURED}
    return rest


def _refusals(fields: Mapping[str, Any], table: dict[str, tuple[Any, ...]], path: str = "") -> list[InvalidRequest]:
    return [
        refusal(path + name, fields[name], _not_supported(feature))
        for name, (feature, *neutral) in table.items()
        if fields.get(name) not in (None, *neutral)
    ]


def _not_supported(feature: str) -> str:
    """The advice in brackets comes last, as in "top-a sampling is not supported (see min_p)"."""
    name, bracket, advice = feature.partition(" (")
    return f"{name} is not supported{bracket}{advice}"
