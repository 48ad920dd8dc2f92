"""Loads a model, and builds the engine around it."""

import os
from collections.abc import Iterable
from typing import Any, Literal

import torch

from logitsmith import defaults
from logitsmith.engine.blocks.manager import BlockManager
from logitsmith.engine.blocks.states import StateManager
from logitsmith.engine.loop import Engine
from logitsmith.engine.model.cache import DEFAULT_BYTES, KVCache
from logitsmith.engine.model.loading import Model
from logitsmith.engine.model.recommended import recommended_settings
from logitsmith.engine.scheduler import Scheduler
from logitsmith.registry.registry import Registry
from logitsmith.sampler import Sampler
from logitsmith.telemetry import Telemetry

_DEFAULT_CONTEXT = 8192  # for a model that has no limit; a request without `max_tokens` must still end


def load_engine(
    model: str | os.PathLike[str],
    *,
    dtype: str | torch.dtype = "auto",
    device: str | torch.device = "cpu",
    max_batch_size: int = defaults.MAX_BATCH_SIZE,
    max_model_len: int | None = None,
    kv_cache_tokens: int | None = None,
    prefill_tokens: int = defaults.PREFILL_TOKENS,
    processors: Iterable[Any] = (),
    seed: int | None = None,
    backend: Literal["cpu", "portable", "triton"] | None = None,
    telemetry: Telemetry | None = None,
    speculation: bool = True,
    prefix_cache: bool = True,
    generation_config: bool = False,
) -> Engine:
    """The engine behind an `LLM` with these arguments, for a caller that steps it itself."""
    _check_sizes(max_batch_size=max_batch_size, prefill_tokens=prefill_tokens)
    _check_sizes(optional=True, max_model_len=max_model_len, kv_cache_tokens=kv_cache_tokens)
    recommended = recommended_settings(model) if generation_config else {}
    loaded = Model(model, dtype, device)
    context, budget = _context_and_budget(loaded, max_model_len, kv_cache_tokens, max_batch_size)
    registry = Registry(processors)
    sampler = Sampler(
        loaded.vocab_size,
        eos_token_ids=loaded.eos_token_ids,
        tokenizer=loaded.tokenizer,
        processors=registry,
        device=loaded.device,
        seed=seed,
        backend=backend,
        telemetry=telemetry,
    )
    scheduler = Scheduler(_cache_manager(loaded, budget, max_batch_size), max_batch_size, prefill_tokens)
    speculation = speculation and not registry.batch_processors  # those know one row for each request
    return Engine(
        loaded,
        sampler,
        scheduler,
        context,
        seed=seed,
        speculation=speculation,
        prefix_cache=prefix_cache,
        recommended=recommended,
    )


def _cache_manager(model: Model, budget: int, max_batch_size: int) -> BlockManager | StateManager:
    if model.serial:
        return StateManager(budget, max_batch_size, model.serial.most_new_tokens)
    return BlockManager(KVCache(model.config, budget, model.dtype, model.device))


def _check_sizes(*, optional: bool = False, **sizes: int | None) -> None:
    for name, size in sizes.items():
        if not (optional and size is None) and (not isinstance(size, int) or size < 1):
            raise ValueError(f"{name}: must be a whole number of at least 1, got {size!r}")


def _context_and_budget(model: Model, length: int | None, budget: int | None, max_batch_size: int) -> tuple[int, int]:
    """The context and the KV budget. One sequence always fits the budget, so preemption always makes progress."""
    context = model.context or length or _DEFAULT_CONTEXT
    limit = min(context, budget or context)
    if length is not None and length > limit:
        source = "the model's context" if limit == context else "kv_cache_tokens"
        raise ValueError(f"max_model_len: must be at most {source} ({limit:,}), got {length:,}")
    if budget is None:
        wanted = max_batch_size * (length or limit)
        affordable = DEFAULT_BYTES // max(model.token_bytes, 1)  # a recurrent model's cache does not grow
        budget = max(min(wanted, affordable), length or 1)
    return length or min(limit, budget), budget
