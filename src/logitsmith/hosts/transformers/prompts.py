"""From transformers' padded batches to one prompt and one set of parameters for each row."""

from collections.abc import Sequence
from typing import Any

import torch

from logitsmith.params import SamplingParams
from logitsmith.params.errors import brief, refusal


def unpadded(input_ids: torch.Tensor, attention_mask: torch.Tensor | None) -> list[list[int]]:
    """Only the mask tells padding from text, since the padding token is often EOS."""
    if attention_mask is None or attention_mask.shape != input_ids.shape:
        return input_ids.tolist()
    return [row[kept].tolist() for row, kept in zip(input_ids.cpu(), attention_mask.cpu().bool(), strict=True)]


def for_each_prompt(sampling_params: Any, prompts: int) -> list[SamplingParams]:
    given = [sampling_params] * prompts if isinstance(sampling_params, SamplingParams) else sampling_params
    if not isinstance(given, Sequence) or not all(isinstance(params, SamplingParams) for params in given):
        raise TypeError(f"sampling_params must be logitsmith's SamplingParams or a list of them, got {brief(given)}")
    if len(given) != prompts:
        raise ValueError(f"got {prompts} prompts but {len(given)} sampling_params")
    if search := next((params.search for params in given if params.search), None):
        raise refusal("search", search.method, "cannot run in generate() (use logitsmith.LLM or hosts.vllm.search)")
    return list(given)


def shared_seed() -> int:
    """The sampler's seed. It comes from torch, so that `set_seed` repeats a run and ranks can agree."""
    return int(torch.randint(2**62, ()))
