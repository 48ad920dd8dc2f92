"""The standard workloads, and a sampler loaded with one."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from logitsmith.bench.timing import Contender
from logitsmith.params import SamplingParams
from logitsmith.sampler import Sampler


def workloads(vocab_size: int) -> dict[str, SamplingParams]:
    warm = SamplingParams(temperature=0.8)
    biased = np.random.default_rng(0).choice(vocab_size, min(100, vocab_size), replace=False).tolist()
    full = warm.replace(
        top_p=0.95,
        min_p=0.02,
        repetition_penalty=1.1,
        frequency_penalty=0.2,
        presence_penalty=0.2,
        logit_bias=dict.fromkeys(biased, 1.0),
        logprobs=5,
    )
    return {
        "greedy": SamplingParams(temperature=0),
        "temperature": warm,
        "top-k": warm.replace(top_k=50),
        "min-p": warm.replace(min_p=0.05),
        "top-p": warm.replace(top_p=0.95),
        "top-k, top-p": warm.replace(top_k=50, top_p=0.95),
        "full": full,
        "full, stats": full.replace(stats=True),
    }


def history(row: int, vocab_size: int, prompt: int = 512, output: int = 256) -> tuple[list[int], list[int]]:
    """A prompt and an output whose ids follow Zipf's law, as those of text do."""
    ids = (vocab_size ** np.random.default_rng(row).random(prompt + output)).astype(np.int64) - 1
    return ids[:prompt].tolist(), ids[prompt:].tolist()


def stepper(requests: Sequence[SamplingParams], vocab_size: int, prompt_length: int = 512, **options: Any) -> Contender:
    """`Sampler.step` over one request for each of `requests`, each with a history behind it."""
    sampler, ids = Sampler(vocab_size, seed=0, **options), list(range(len(requests)))
    for row, params in enumerate(requests):
        prompt, output = history(row, vocab_size, prompt_length)
        sampler.add(row, params, prompt_ids=prompt, output_ids=output)
    return lambda logits: sampler.step(logits, ids)
