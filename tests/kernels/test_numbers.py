"""Small inputs whose right values can be worked out on paper, from the reference and from every back end."""

import math

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from logitsmith import SamplingParams
from tests.kernels.harness import Request

INF = math.inf
SUPPORTS = [
    (np.log([0.6, 0.25, 0.15]), {"top_p": 0.7}, [0, 1]),
    ([1, 1, 1, 1], {"top_p": 0.4}, [0, 1]),
    ([1, 1, 1, 1], {"top_p": 0.5}, [0, 1]),
    (np.log([0.4, 0.3, 0.2, 0.1]), {"top_k": 2, "top_p": 0.5}, [0]),
    ([0, 2, 1, 2, 1, 1], {"top_k": 3}, [1, 2, 3]),
    ([0, 2, 1], {"top_k": 4294967296}, [0, 1, 2]),
    ([-0.0, 0.0, -1], {"top_k": 1}, [0]),
    ([0, 2, 1], {"top_k": 1, "temperature": 1e308}, [1]),
    ([0, 2, 1, 2], {"temperature": 5e-324}, [1, 3]),
    ([0, 2, 1, 2], {"temperature": 0, "dynatemp_range": 1, "xtc_probability": 1}, [1]),
    ([0, 2, 1, 2], {"min_p": 1}, [1, 3]),
    ([0, 150], {"temperature": 0, "logit_bias": {0: 200}}, [1]),
    ([5, 1], {"temperature": 0, "min_tokens": 2}, [1]),
    ([5, -INF], {"min_tokens": 2}, [0]),
    ([4, 2, 0, -INF], {"top_n_sigma": 1.25}, [0, 1]),  # sigma is 1.633
    ([4, 2, 0, -INF], {"top_n_sigma": 1.2}, [0]),
    (np.log([0.4, 0.2, 0.2, 0.2]), {"typical_p": 0.1}, [1, 2, 3]),
    ([1, 0, 1], {"epsilon_cutoff": 0.9}, [0, 2]),
    (np.log([0.7, 0.2, 0.1]), {"eta_cutoff": 0.16}, [0, 1]),
    (np.log([0.7, 0.2, 0.1]), {"eta_cutoff": 0.25}, [0]),  # the cutoff is 0.5 x exp(-0.802) = 0.224
    (np.log([0.45, 0.25, 0.25, 0.05]), {"xtc_probability": 1, "xtc_threshold": 0.2}, [1, 3]),
    (np.log([0.9, 0.1]), {"xtc_probability": 1, "xtc_threshold": 0.2}, [0, 1]),
    ([2, 1, 0], {"temperature": 10, "min_p": 0.3}, [0, 1, 2]),
    ([2, 1, 0], {"temperature": 10, "min_p": 0.3, "temperature_last": True}, [0, 1]),
    ([0, -2000], {"dynatemp_range": 1}, [0]),
]
PENALISED = [
    ([-3, 3, 1], Request(SamplingParams(repetition_penalty=1.5), [], [0, 1, 1]), [-4.5, 2, 1]),
    (
        [4, 4, 4],
        Request(SamplingParams(repetition_penalty=2, frequency_penalty=0.5, presence_penalty=0.25), [0], [1, 1]),
        [2, 0.75, 4],
    ),
    ([-1, 1, 0], Request(SamplingParams(logit_bias={0: 3}, repetition_penalty=2), [0]), [1, 1, 0]),
    ([4, 4, 4], Request(SamplingParams(repetition_penalty=2, penalty_last_n=2), [0, 1], [2]), [4, 2, 2]),
    ([4, 4, 4], Request(SamplingParams(presence_penalty=1, penalty_exempt_ids=[1]), [], [0, 1]), [3, 4, 4]),
]


def processed(target, row, request):
    """The distribution drawn from, as the step itself reports it."""
    params = request.params.replace(logprobs=len(row), logprobs_mode="processed")
    top = target.step(target.tensor([row]), [Request(params, request.prompt_ids, request.output_ids)]).detail(0).top
    return np.exp([top.get(token, -INF) for token in range(len(row))])


@pytest.mark.parametrize(("row", "fields", "kept"), SUPPORTS, ids=[str(fields) for _, fields, _ in SUPPORTS])
def test_survivors(target, row, fields, kept):
    request, logits = Request(SamplingParams(**fields)), target.tensor([row])
    assert np.flatnonzero(request.expect(logits[0]).final.probabilities).tolist() == kept
    assert np.flatnonzero(target.probabilities(logits, [request])[0]).tolist() == kept
    assert np.flatnonzero(processed(target, row, request)).tolist() == kept


@pytest.mark.parametrize("count", [2, 7, 100, 1024])
def test_top_logprobs_come_likeliest_first_and_then_by_id(target, count):
    row = np.random.default_rng(0).integers(-20, 20, 1100).tolist()
    top = target.step(target.tensor([row]), [Request(SamplingParams(logprobs=count))]).detail(0).top
    assert list(top) == sorted(range(len(row)), key=lambda token: -row[token])[:count]


@pytest.mark.parametrize(("row", "asked", "edited"), PENALISED)
def test_penalties(target, row, asked, edited):
    assert asked.expect(torch.tensor(row)).edited.logits.tolist() == edited
    assert processed(target, row, asked) == pytest.approx(np.exp(edited) / np.exp(edited).sum(), rel=1e-5)


@pytest.mark.parametrize(
    ("mode", "logprob"), [("raw", -0.407606), ("temperature", -0.142932), ("processed", -0.126928)]
)
def test_logprob_modes_and_statistics(target, mode, logprob):
    request = Request(SamplingParams(temperature=0.5, top_k=2, logprobs=1, logprobs_mode=mode, stats=True))
    logits = target.tensor([[2, 1, 0]])
    for detail in (target.step(logits, [request]).detail(0), request.expect(logits[0]).detail(0)):
        values = (detail.top[0], detail.entropy, detail.log_z, detail.log_z_temperature)
        assert values == pytest.approx((logprob, 0.832396, 2.407606, 4.142932), abs=2e-6)


def test_a_greedy_row_with_a_masked_token_beside_a_sampled_one(target):
    observed = {"logprobs": 3, "logprobs_mode": "temperature", "stats": True}
    requests = [Request(SamplingParams(temperature=temperature, **observed)) for temperature in (0, 0.7)]
    detail = target.step(target.tensor([[-INF, 1, 0], [0, 1, 2]]), requests).detail(0)
    assert (detail.token_id, detail.rank, list(detail.top)) == (1, 1, [1, 2])
    values = (detail.logprob, detail.entropy, detail.log_z, detail.log_z_temperature)
    assert values == pytest.approx((-0.313262, 0.582203, 1.313262, 1.313262), abs=2e-6)


def test_logits_that_bfloat16_cannot_tell_apart_are_a_tie(target):
    requests = [Request(SamplingParams(top_k=1, seed=seed)) for seed in range(6)]
    assert target.step(target.tensor([[20.0, 20.01, 3]] * 6, torch.bfloat16), requests).token_ids.tolist() == [0] * 6


def test_ids_that_the_tokenizer_lacks_are_masked(target):
    words = Tokenizer(models.WordLevel({letter: index for index, letter in enumerate("abcdef")}, "a"))
    sampler = target.sampler(
        8, [Request(SamplingParams(temperature=0))], tokenizer=PreTrainedTokenizerFast(tokenizer_object=words)
    )
    assert sampler.step(target.tensor([[0, 1, 0, 0, 0, 0, 0, 9]]), [0]).token_ids.tolist() == [1]
