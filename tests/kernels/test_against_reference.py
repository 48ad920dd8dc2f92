"""Every back end gives the reference's token, distribution, logprobs and statistics, bar reported near-ties."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings

from logitsmith import SamplingParams
from tests.kernels.harness import INTERPRETED, Request, check_step, effort
from tests.kernels.strategies import cases, make_row

WORKLOADS = [
    {"temperature": 0},
    {},
    {"top_k": 50},
    {"top_k": 30_000, "top_p": 0.9},
    {"min_p": 0.05},
    {"top_p": 0.95},
    {"top_p": 0.01},
    {"top_p": 0.95, "min_p": 0.02, "repetition_penalty": 1.1, "frequency_penalty": 0.1, "logit_bias": {7: 3}},
    {"top_n_sigma": 1.5},
    {"typical_p": 0.9},
    {"eta_cutoff": 3e-4, "dynatemp_range": 0.5},
    {"epsilon_cutoff": 3e-5, "xtc_probability": 1, "xtc_threshold": 0.01, "temperature_last": True},
]


def check(target, logits, requests):
    before = logits.clone()
    probabilities = None if INTERPRETED else target.probabilities(logits, requests)
    expectations = check_step(target.step(logits, requests), logits, requests, probabilities)
    assert torch.equal(logits, before)
    return expectations


@settings(max_examples=effort(200, 25))
@given(case=cases())
def test_core_samplers(target, case):
    check(target, case.logits, case.requests)


@settings(max_examples=effort(150, 25))
@given(case=cases(edited=True))
def test_masks_bias_and_penalties(target, case):
    check(target, case.logits, case.requests)


@settings(max_examples=effort(200, 3))
@given(case=cases(further=True))
def test_further_samplers(target, case):
    check(target, case.logits, case.requests)


@settings(max_examples=effort(60, 5))
@given(case=cases(further=True, edited=True))
def test_everything_together(target, case):
    check(target, case.logits, case.requests)


@pytest.mark.parametrize(("shape", "dtype"), [("peaked", torch.float32), ("flat", torch.bfloat16)], ids=str)
def test_rows_of_a_real_vocabulary(target, shape, dtype):
    generator = np.random.default_rng(0)
    observed = {"temperature": 0.8, "logprobs": 5, "logprobs_mode": "processed", "stats": True}
    history = generator.integers(128_256, size=(2, 256)).tolist()
    workloads = WORKLOADS[5:8:2] if INTERPRETED else WORKLOADS
    requests = [Request(SamplingParams(seed=seed, **observed | w), *history) for seed, w in enumerate(workloads)]
    check(target, torch.stack([make_row(shape, 128_256, generator, dtype) for _ in requests]), requests)


def test_state_follows_the_committed_tokens(target):
    """Each step is held to a reference that starts afresh from the whole history."""
    generator = np.random.default_rng(1)
    penalties = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": -0.2, "top_k": 200}
    variants = [{}, {"penalty_last_n": 7}, {"penalty_exempt_ids": [3], "min_tokens": 9, "logit_bias": {0: 9, 3: 6}}]
    requests = [Request(SamplingParams(seed=4, **penalties, **variant), [3, 3, 8]) for variant in variants]
    sampler = target.sampler(300, requests)
    logits = target.tensor(generator.standard_normal((3, 300)) * 2)
    for _ in range(effort(60, 12)):
        step = sampler.step(logits, range(3))
        check_step(step, logits, requests)
        pairs = zip(requests, step.token_ids.tolist(), strict=True)
        requests = [replace(request, output_ids=[*request.output_ids, token]) for request, token in pairs]


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_a_bad_row_fails_alone(target, poison, dtype):
    """Wherever the bad logit lies, and even if it is masked."""
    logits = torch.randn(6, 2100, generator=torch.Generator().manual_seed(0)).to(dtype)
    for row, column in enumerate([0, 1029, 2099, 5], 1):
        logits[row, slice(None) if poison < 0 else column] = poison
    fields = [{}, {"temperature": 0}, {"top_p": 0.9}, {}, {"allowed_token_ids": [1]}, {"top_k": 3}]
    requests = [Request(SamplingParams(seed=1, logprobs=2, stats=True, **own)) for own in fields]
    step = target.step(logits, requests)
    check_step(step, logits, requests)
    assert list(step.errors) == [1, 2, 3, 4]
    assert step.logprobs[1:5].isnan().all() and (step.top_token_ids[1:5] == -1).all()
