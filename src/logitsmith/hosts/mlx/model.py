"""What logitsmith needs of an mlx-lm model: its vocabulary, its context, and its logits as a tensor."""

from collections.abc import Iterable
from typing import Any

import mlx.core as mx
import numpy as np
import torch
from mlx_lm.models.cache import make_prompt_cache

from logitsmith.params.errors import brief
from logitsmith.sampler import Sampler

_ASSUMED_CONTEXT = 2**17  # for a model whose config states none


def sampler_for(model: Any, tokenizer: Any, processors: Iterable[Any], given: Sampler | None) -> Sampler:
    # MLX is lazy, so a call of the model tells the logits' width and computes nothing.
    width = model(mx.array([[0]]), cache=make_prompt_cache(model)).shape[-1]
    if given is None:
        listed = getattr(tokenizer, "eos_token_ids", None)
        eos_token_ids = sorted(listed) if isinstance(listed, set) else tokenizer.eos_token_id
        seed = mx.random.randint(0, 2**31 - 1).item()  # so that `mx.random.seed` repeats a run
        return Sampler(width, eos_token_ids=eos_token_ids, tokenizer=tokenizer, processors=processors, seed=seed)
    if not isinstance(given, Sampler):
        raise TypeError(f"sampler must be logitsmith's Sampler, got {brief(given)}: settings go in SamplingParams")
    if processors:
        raise ValueError("pass processors to the Sampler, when you pass a sampler")
    if given.vocabulary.size != width or given.vocabulary.tokenizer is None:
        raise ValueError(f"sampler must have the model's tokenizer, and the width of its logits, {width}")
    return given


def context_of(model: Any) -> int:
    return getattr(getattr(model, "args", None), "max_position_embeddings", None) or _ASSUMED_CONTEXT


def as_tensor(logits: Any) -> torch.Tensor:
    """The same memory as a CPU tensor. The buffer protocol gives that under Metal too, but it lacks bfloat16."""
    if logits.dtype == mx.bfloat16:
        return torch.from_numpy(np.asarray(logits.view(mx.int16))).view(torch.bfloat16)
    return torch.from_numpy(np.asarray(logits))
