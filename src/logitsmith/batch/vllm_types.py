"""Restates our parameters and updates in vLLM's own types, for classes that derive from its base class.

vLLM is never imported here: it has been already, or the alias for it, if such a class exists.
"""

import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

from logitsmith.batch.protocol import BatchUpdate
from logitsmith.params import SamplingParams
from logitsmith.params.frozen import thawed

V1_MODULE = "vllm.v1.sample.logits_processor"
V2_MODULE = "vllm.v1.worker.gpu.sample.logits_processor"

# The fields that mean the same in vLLM.
_SHARED = (
    *("n", "max_tokens", "min_tokens", "stop", "stop_token_ids", "ignore_eos"),
    *("skip_special_tokens", "include_stop_str_in_output", "logprobs", "prompt_logprobs"),
    *("allowed_token_ids", "bad_words", "logit_bias", "structured_outputs", "thinking_token_budget", "extra_args"),
    *("repetition_penalty", "frequency_penalty", "presence_penalty", "temperature", "min_p", "top_k", "top_p", "seed"),
)


def derives_from_vllm(processor: type) -> bool:
    base = getattr(sys.modules.get(V1_MODULE), "LogitsProcessor", None)
    return isinstance(base, type) and issubclass(processor, base)


def vllm_params(params: SamplingParams, eos_token_ids: Sequence[int] = ()) -> Any:
    """Fields are set after the constructor, which would refuse values that we allow, such as `top_p=0`."""
    restated = importlib.import_module("vllm").SamplingParams()
    for name in _SHARED:
        if hasattr(restated, name):  # older releases lack some
            value = getattr(params, name)
            setattr(restated, name, list(value) if isinstance(value, tuple) else thawed(value))
    restated.extra_args = restated.extra_args or None  # classes often test `extra_args and ...` against None
    restated.all_stop_token_ids.update(params.stop_token_ids, eos_token_ids)
    if eos_token_ids:
        restated.update_from_generation_config({}, eos_token_ids[0])
    return restated


def vllm_update(update: BatchUpdate, restate_params: Callable[[Any], Any]) -> Any:
    """A class compares directions with vLLM's own enum, to which ours are never equal."""
    added = [(row, restate_params(params), prompt, output) for row, params, prompt, output in update.added]
    if (types := sys.modules.get(V1_MODULE)) is None:
        return BatchUpdate(update.batch_size, update.removed, added, update.moved)
    moved = [(source, target, types.MoveDirectionality[way.name]) for source, target, way in update.moved]
    return types.BatchUpdate(batch_size=update.batch_size, removed=list(update.removed), added=added, moved=moved)
