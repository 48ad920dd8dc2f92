"""The CPU kernel bounds the weight of light blocks, and sums them only if it must. In these rows it must."""

import math

import numpy as np
import pytest
import torch

from logitsmith import SamplingParams
from tests.kernels.harness import Request, Target, check_step

SIZE = 2**17 - 3
DEPTHS = [11.9, 12.1, 14.5, 17, 19, 21]  # nats below the peak, on both sides of each attempt's reach


def row_with_tail(depth, temperature=1.0, *, full=True):
    """Three likely tokens, in a tail whose blocks weigh as much as their maxima allow, or else as little."""
    row = np.full(SIZE, -depth if full else -np.inf, np.float64)
    row[::128] = -depth
    row[[70_000, 300, SIZE - 1]] = 0, -0.5, -1
    return torch.from_numpy(row * temperature).float()


def check(logits, requests):
    target = Target("cpu")
    check_step(target.step(logits, requests), logits, requests, target.probabilities(logits, requests))


@pytest.mark.parametrize("full", [True, False])
@pytest.mark.parametrize("depth", DEPTHS)
@pytest.mark.parametrize("rule", ["top_p", "epsilon_cutoff"])
def test_a_cut_that_the_tail_decides(rule, depth, full):
    """Each setting lies halfway between those at which the tail's two bounds would change the cut."""
    row, head = row_with_tail(depth, 0.8, full=full), 1 + math.exp(-0.5) + math.exp(-1)
    halfway = head + SIZE / 2 * math.exp(-depth)
    setting = (1 if rule == "top_p" else math.exp(-0.5)) / halfway
    request = Request(SamplingParams(temperature=0.8, seed=0, **{rule: setting}))
    check(row[None], [request])
    kept = np.count_nonzero(Target("cpu").probabilities(row[None], [request]))
    assert (kept > 1) == (full == (rule == "top_p"))


@pytest.mark.parametrize("depth", [12.1, 13, 15])
def test_a_draw_that_the_tail_decides(depth):
    logits, requests = row_with_tail(depth).repeat(200, 1), [Request(SamplingParams(seed=seed)) for seed in range(200)]
    tokens = Target("cpu").step(logits, requests).token_ids
    in_float64 = Target("portable").step(logits, requests).token_ids
    assert (tokens - in_float64).abs().max() <= 1, "float32's rounding can move a draw in the tail to the next token"
    assert len(tokens.unique()) > 3, "some draws fall in the tail"


@pytest.mark.parametrize("spread", [1.5, 2.5, 4])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_tails_of_every_weight(spread, dtype):
    generator = np.random.default_rng(2)
    rows = generator.normal(0, spread, (12, 30_001))
    rows[np.arange(12), generator.integers(30_001, size=12)] = rows.max(1) + np.linspace(0, 14, 12)
    rules = [{}, {"top_p": 0.95}, {"top_p": 0.9999}, {"epsilon_cutoff": 1e-5}]
    for seed, rule in enumerate(rules):
        check(torch.from_numpy(rows).to(dtype), [Request(SamplingParams(seed=seed, temperature=0.9, **rule))] * 12)


@pytest.mark.parametrize("sunk", [1, 5, 31, 33, 200])
@pytest.mark.parametrize("rule", [{"temperature": 0}, {"min_p": 0.1}], ids=str)
def test_penalties_sink_many_of_the_largest_logits(sunk, rule):
    generator = np.random.default_rng(sunk)
    logits = torch.from_numpy(generator.normal(0, 3, (1, 30_001))).float()
    output = logits[0].topk(sunk).indices.tolist() * 4 + generator.integers(30_001, size=9_000).tolist()
    fields = {"frequency_penalty": 2, "repetition_penalty": 1.2, "logit_bias": {int(logits[0].argsort()[-300]): 2}}
    params = SamplingParams(seed=1, logprobs=5, logprobs_mode="processed", **fields, **rule)
    check(logits, [Request(params, [], output)])
