"""Rows built to mislead the CPU kernel's guesses, on which only its speed may rest."""

import numpy as np
import pytest
import torch

from logitsmith import SamplingParams
from tests.kernels.harness import Request, Target, check_step

SIZE = 40_000
RULES = [
    *({"top_p": share} for share in (0.01, 0.3, 0.6, 0.95, 0.9999)),
    *({"top_k": count} for count in (200, 313, 5_000, 39_999)),
    {"typical_p": 0.8},
]


def check(logits, requests):
    target = Target("cpu")
    check_step(target.step(logits, requests), logits, requests, target.probabilities(logits, requests))


@pytest.mark.parametrize("shift", [-np.inf, -30, -1.5, 0, 1.5, 6])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_sampled_blocks_are_unlike_the_rest(shift, dtype):
    row = np.random.default_rng(0).standard_normal(SIZE)
    row[np.arange(SIZE) // 128 % 31 == 0] += shift
    logits = torch.from_numpy(row).to(dtype).repeat(len(RULES), 1)
    check(logits, [Request(SamplingParams(seed=3, **rule)) for rule in RULES])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("bias", [-np.inf, -0.5, 0.01, 4])
def test_edits_that_leave_or_move_the_largest_logit_of_a_block(dtype, bias):
    generator = np.random.default_rng(1)
    logits = torch.from_numpy(generator.standard_normal((3, 1280))).to(dtype)
    tokens = [*(logits[0].view(10, 128).argmax(1) + torch.arange(10) * 128).tolist()[::2], 0, 127, 128, 1279]
    edit = {"logit_bias": dict.fromkeys(tokens, bias)} if bias > -np.inf else {"bad_words_ids": [[t] for t in tokens]}
    after = {"editor": {"biases": [(127, 1.0), (tokens[0], -0.25)]}}
    common = {"seed": 0, "repetition_penalty": 1.4, "logprobs": 4, "logprobs_mode": "processed", **edit}
    own = [{"temperature": 0}, {"processors": after}, {"top_k": 9, "min_tokens": 99}]
    history = generator.integers(1280, size=(2, 40)).tolist()
    check(logits[:1].repeat(3, 1), [Request(SamplingParams(**common, **fields), *history) for fields in own])


@pytest.mark.parametrize(
    "fields",
    [
        {"logit_bias": {900: 30}},
        {"logit_bias": {5: -30}},
        {"bad_words_ids": [[5]]},
        {"frequency_penalty": 2},
        {"frequency_penalty": -2, "penalty_exempt_ids": [5]},
        {"repetition_penalty": 0.01, "penalty_exempt_ids": [5]},
        {"presence_penalty": 1, "min_tokens": 99, "stop_token_ids": [5]},
        {"presence_penalty": 1, "processors": {"editor": {"biases": [(900, 30.0)]}}},
    ],
    ids=str,
)
def test_a_block_far_below_the_peak_can_still_win(fields):
    logits = torch.zeros(3, 1280)
    logits[:, 5], logits[:, 900] = 20, 1
    rules = [{"temperature": 0}, {"min_p": 0.5}, {"min_p": 0.5, "temperature": 0.01, "temperature_last": True}]
    requests = [Request(SamplingParams(seed=0, **fields, **rule), [], [5, 900] * 12 + [5] * 9) for rule in rules]
    check(logits, requests)
    assert 5 not in Target("cpu").step(logits, requests).token_ids


def test_typical_tells_neighbouring_floats_apart():
    """The mean lies 0.4 of the way from one float32 to the next, so the one below them both is the farthest."""
    logits = (3000 + torch.tensor([[-1.0, 0, 1, 1, 1]]) * 2.0**-12).float()
    kept = Target("cpu").probabilities(logits, [Request(SamplingParams(typical_p=0.5))])[0] > 0
    assert kept.tolist() == [False, True, True, True, True]
