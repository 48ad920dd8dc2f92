"""At a very high temperature the weights differ by less than float32 can hold, and the cuts still fall exactly."""

import numpy as np
import pytest
import torch

from logitsmith import SamplingParams
from tests.kernels.harness import Request, check_step

SIZE = 270  # so that each share below is the weight of a whole number of tokens, to within a millionth
RULES = [
    {"typical_p": 0.1},
    {"typical_p": 0.5},
    {"typical_p": 0.9},
    {"top_p": 0.1},
    {"top_p": 0.100000001},
    {"top_k": 100, "top_p": 0.5, "typical_p": 0.5},
    {"epsilon_cutoff": 1 / SIZE},
    {"eta_cutoff": 1 / SIZE},
    {"min_p": 0.999999},
    {"top_n_sigma": 1},
    {"xtc_probability": 1, "xtc_threshold": 1 / SIZE},
]


@pytest.fixture
def logits(target):
    if target.backend == "triton":
        pytest.skip("it is float32 throughout, and leaves typical_p to the portable path")
    return torch.randn(24, SIZE, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("temperature", [1e3, 1e6, 1e9])
@pytest.mark.parametrize("rule", RULES, ids=str)
def test_no_row_differs_from_the_reference_even_at_a_near_tie(target, logits, rule, temperature):
    request = Request(SamplingParams(temperature=temperature, **rule))
    kept = target.probabilities(logits, [request] * len(logits)) > 0
    np.testing.assert_array_equal(kept, [request.expect(row).final.support for row in logits])


@pytest.mark.parametrize(("spread", "temperature"), [(1e-6, 1), (1e-4, 1), (1e-3, 100)])
def test_logits_that_lie_close_together_are_as_hot(target, logits, spread, temperature):
    request, logits = Request(SamplingParams(temperature=temperature, typical_p=0.1)), logits * spread
    kept = target.probabilities(logits, [request] * len(logits)) > 0
    np.testing.assert_array_equal(kept, [request.expect(row).final.support for row in logits])


@pytest.mark.parametrize("temperature", [101, 1e6, 1e20, 1e38, 1e300])
@pytest.mark.parametrize("rule", ["top_p", "typical_p", "epsilon_cutoff", "eta_cutoff"])
def test_ties_masks_and_huge_logits(target, logits, rule, temperature):
    logits[:6] = logits[:6].round()
    logits[3:9, ::3] = -torch.inf
    logits[9:12, ::7] = torch.finfo(torch.float32).min
    logits[12:18] *= min(temperature, 1e37)
    shares = np.resize([1e-9, 0.003, 0.37, 0.999], len(logits)).tolist()
    requests = [Request(SamplingParams(temperature=temperature, seed=0, **{rule: share})) for share in shares]
    check_step(target.step(logits, requests), logits, requests, target.probabilities(logits, requests))
