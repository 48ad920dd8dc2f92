"""What logitsmith needs of an mlx-lm model: its vocabulary, its context, and its logits as a tensor."""

from collections.abc import Iterable
from typing import Any

import mlx.core as mx
import numpy as np
import torch
from mlx_lm.models.cache import make_prompt_cache

from logitsmith.contracts.vocabulary import eos_tuple
from logitsmith.params.errors import brief
from logitsmith.sampler import Sampler

_CONTEXT_FIELDS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_sequence_length", "seq_length")
_ASSUMED_CONTEXT = 2**17  # for a model whose config states none


def sampler_for(model: Any, tokenizer: Any, processors: Iterable[Any], given: Sampler | None) -> Sampler:
    # MLX is lazy, so a call of the model tells the logits' width and computes nothing.
    width = model(mx.array([[0]]), cache=make_prompt_cache(model)).shape[-1]
    listed = getattr(tokenizer, "eos_token_ids", None)  # mlx-lm's wrapper adds those of the model's config
    eos_token_ids = eos_tuple(sorted(listed) if isinstance(listed, set) else tokenizer.eos_token_id)
    if given is None:
        seed = mx.random.randint(0, 2**31 - 1).item()  # so that `mx.random.seed` repeats a run
        return Sampler(width, eos_token_ids=eos_token_ids, tokenizer=tokenizer, processors=processors, seed=seed)
    if not isinstance(given, Sampler):
        raise TypeError(f"sampler must be logitsmith's Sampler, got {brief(given)}: settings go in SamplingParams")
    if processors:
        raise ValueError("pass processors to the Sampler, when you pass a sampler")
    vocabulary = given.vocabulary
    if vocabulary.size != width or vocabulary.tokenizer is None or set(eos_token_ids) - set(vocabulary.eos_token_ids):
        raise ValueError(f"sampler must be Sampler({width}, eos_token_ids={list(eos_token_ids)}, tokenizer=tokenizer)")
    return given


def context_of(model: Any) -> int:
    args = getattr(model, "args", None)
    text_config = getattr(args, "text_config", None) or args  # a model that also takes images nests its config
    config = text_config if isinstance(text_config, dict) else getattr(text_config, "__dict__", {})
    return next((config[name] for name in _CONTEXT_FIELDS if config.get(name)), _ASSUMED_CONTEXT)


def window_of(model: Any) -> int | None:
    """The tokens that its smallest sliding window holds, if it has one."""
    return min((layer.max_size for layer in make_prompt_cache(model) if hasattr(layer, "max_size")), default=None)


def as_tensor(logits: Any) -> torch.Tensor:
    """The same memory as a CPU tensor. The buffer protocol gives that under Metal too, but it lacks bfloat16."""
    if logits.dtype == mx.bfloat16:
        return torch.from_numpy(np.asarray(logits.view(mx.int16))).view(torch.bfloat16)
    return torch.from_numpy(np.asarray(logits))
