"""What we need to know of a vLLM engine, read from its config."""

import copy
import importlib
from collections.abc import Mapping
from typing import Any

from logitsmith.hosts.common.settings import Settings
from logitsmith.hosts.vllm.v1_plug_ins import optional_module


class VllmSettings(Settings):
    alias_v1: bool = False  # supply vllm.v1.sample.logits_processor where vLLM has removed it


def read_settings(vllm_config: Any) -> VllmSettings:
    additional = getattr(vllm_config, "additional_config", None)
    given = additional.get("logitsmith", {}) if isinstance(additional, Mapping) else {}
    return VllmSettings.read(given, "additional_config.logitsmith")


def vocabulary_options(vllm_config: Any) -> dict[str, Any]:
    """The arguments of `Sampler` that describe the model's tokens."""
    model = vllm_config.model_config
    module = optional_module("vllm.tokenizers") or importlib.import_module("vllm.transformers_utils.tokenizer")
    loaded, size = module.cached_tokenizer_from_config(model), model.get_vocab_size()
    # A fast tokenizer is copied, since vLLM's threads change its truncation. The other kinds have no such state.
    tokenizer = copy.deepcopy(loaded) if hasattr(loaded, "backend_tokenizer") else loaded
    listed = model.try_get_generation_config().get("eos_token_id")
    found = [getattr(tokenizer, "eos_token_id", None), *(listed if isinstance(listed, list) else [listed])]
    eos_token_ids = [token for token in found if token is not None and 0 <= token < size]
    return {"vocab_size": size, "tokenizer": tokenizer, "eos_token_ids": eos_token_ids}


def replica_name(vllm_config: Any) -> str:
    """Seeds the requests that have no seed. It is the same on ranks that sample the same rows, and on no others."""
    parallel = vllm_config.parallel_config
    name = f"{vllm_config.model_config.seed}/{getattr(parallel, 'data_parallel_index', parallel.data_parallel_rank)}"
    return f"{name}/{parallel.rank}" if _shards_sampling(vllm_config) else name


def writes_telemetry(vllm_config: Any) -> bool:
    """True on one of the ranks of a replica that sample."""
    groups = importlib.import_module("vllm.distributed.parallel_state")
    if not groups.model_parallel_is_initialized():
        return bool(vllm_config.parallel_config.rank == 0)
    shares_context = getattr(vllm_config.parallel_config, "prefill_context_parallel_size", 1) > 1
    first = groups.get_tp_group().is_first_rank and (not shares_context or groups.get_pcp_group().is_first_rank)
    return bool(first and groups.get_pp_group().is_last_rank)


def obstacle_to_telemetry(vllm_config: Any) -> str | None:
    if vllm_config.speculative_config:
        return "speculative decoding, which does not tell a plug-in which rows became tokens"
    return "batch-sharded sampling, where no rank sees every row" if _shards_sampling(vllm_config) else None


def _shards_sampling(vllm_config: Any) -> bool:
    return bool(getattr(vllm_config.parallel_config, "enable_batch_sharded_sampling", False))


def watermark(vllm_config: Any) -> Any:
    """The settings of vLLM's watermark, or None if it is off."""
    return getattr(vllm_config, "watermark_config", None)


def is_ours(entry: Any) -> bool:
    """Whether a class, or the name of one, is from this package."""
    return str(getattr(entry, "__module__", entry)).startswith("logitsmith.hosts.vllm")


def obstacle_to_worker(vllm_config: Any) -> str | None:
    """Why `Worker` must leave vLLM's sampler in place, as far as the config tells."""
    model = vllm_config.model_config
    allowed = vllm_config.device_config.device_type == "cpu" or read_settings(vllm_config).backend
    obstacles = {
        "on a GPU it is opt-in: set LOGITSMITH_BACKEND to portable or triton": not allowed,
        "speculative decoding is on": vllm_config.speculative_config,
        "this is a pooling model": model.runner_type == "pooling",
        f"logprobs_mode is {model.logprobs_mode}": model.logprobs_mode != "raw_logprobs",
        "vLLM's watermark is on": watermark(vllm_config),
        "return_sampling_mask is on": getattr(model, "return_sampling_mask", False),
        "batch-sharded sampling is on": _shards_sampling(vllm_config),
        "--logits-processors names other classes": not all(map(is_ours, model.logits_processors or ())),
    }
    return next((reason for reason, found in obstacles.items() if found), None)


def obstacle_to_search(vllm_config: Any) -> str | None:
    """Why `search` cannot use this engine. It needs one row for each token, which every rank must see."""
    model, parallel = vllm_config.model_config, vllm_config.parallel_config
    if not any(map(is_ours, model.logits_processors or ())):
        return 'a search needs vllm.LLM(..., logits_processors=["logitsmith.hosts.vllm:Processors"])'
    obstacles = {
        "speculative decoding": vllm_config.speculative_config,
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "data parallelism": parallel.data_parallel_size > 1,
        "batch-sharded sampling": _shards_sampling(vllm_config),
        "vLLM's watermark, which its tokens would lack": watermark(vllm_config),
        "skip_tokenizer_init": model.skip_tokenizer_init,
    }
    return next((f"a search cannot run with {name}" for name, found in obstacles.items() if found), None)
