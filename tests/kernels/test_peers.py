"""Where the rules coincide, the distribution equals that of transformers' and llama.cpp's own code."""

import numpy as np
import pytest
import torch
from scipy.special import softmax
from transformers.generation import logits_process as hf

from benchmarks.peers import llama_cpp
from logitsmith import SamplingParams
from tests.kernels.harness import EOS, Request
from tests.kernels.strategies import make_row

SIZE = 1500
PROMPT, OUTPUT = [5, 9, 700, 5], [9, 31, 31, 1200]
WARM = hf.TemperatureLogitsWarper(2.5)

TRANSFORMERS = [
    ({}, [WARM]),
    ({"top_k": 40}, [WARM, hf.TopKLogitsWarper(40)]),
    ({"top_p": 0.8}, [WARM, hf.TopPLogitsWarper(0.8)]),
    ({"min_p": 0.3}, [WARM, hf.MinPLogitsWarper(0.3)]),
    ({"top_k": 300, "top_p": 0.5}, [WARM, hf.TopKLogitsWarper(300), hf.TopPLogitsWarper(0.5)]),
    ({"typical_p": 0.6}, [WARM, hf.TypicalLogitsWarper(0.6)]),
    ({"epsilon_cutoff": 9e-4}, [WARM, hf.EpsilonLogitsWarper(9e-4)]),
    ({"eta_cutoff": 0.3}, [WARM, hf.EtaLogitsWarper(0.3)]),
    ({"repetition_penalty": 1.7}, [hf.RepetitionPenaltyLogitsProcessor(1.7), WARM]),
    ({"logit_bias": {9: 2.5}}, [hf.SequenceBiasLogitsProcessor({(9,): 2.5}), WARM]),
    ({"bad_words_ids": [[4], [1200, 6], [31, 7]]}, [hf.NoBadWordsLogitsProcessor([[4], [1200, 6], [31, 7]]), WARM]),
    ({"min_tokens": 5}, [hf.MinNewTokensLengthLogitsProcessor(len(PROMPT), 5, EOS), WARM]),
    ({"min_tokens": 4}, [hf.MinNewTokensLengthLogitsProcessor(len(PROMPT), 4, EOS), WARM]),
]
LLAMA_CPP = [
    {"top_n_sigma": 1.5},
    {"top_n_sigma": 2.5, "temperature": 4},
    {"typical_p": 0.6},
    {"xtc_probability": 1, "xtc_threshold": 0.005},
    {"dynatemp_range": 0.7},
    {"dynatemp_range": 2, "dynatemp_exponent": 2.5},
    {"temperature_last": True, "min_p": 0.05},
    {"temperature_last": True, "top_k": 20, "dynatemp_range": 1},
    {"min_p": 0.01, "top_k": 100, "top_p": 0.9},
    {"repetition_penalty": 1.4, "frequency_penalty": 0.3, "presence_penalty": 0.5, "penalty_last_n": 3},
]


@pytest.fixture(scope="module")
def logits():
    generator = np.random.default_rng(5)
    return torch.stack([make_row(shape, SIZE, generator) for shape in ("peaked", "flat", "ramp") * 2])


@pytest.mark.parametrize(("fields", "processors"), TRANSFORMERS, ids=[str(fields) for fields, _ in TRANSFORMERS])
def test_agrees_with_transformers(target, logits, fields, processors):
    history = torch.tensor([PROMPT + OUTPUT] * len(logits))
    theirs = hf.LogitsProcessorList(processors)(history, logits.double()).softmax(-1)
    requests = [Request(SamplingParams(temperature=2.5, **fields), PROMPT, OUTPUT)] * len(logits)
    np.testing.assert_allclose(target.probabilities(logits, requests), theirs, rtol=1e-4)


@pytest.mark.skipif(not llama_cpp.available(), reason=f"{llama_cpp.VARIABLE} does not name libllama")
@pytest.mark.parametrize("fields", LLAMA_CPP, ids=str)
def test_agrees_with_llama_cpp(target, logits, fields):
    params = SamplingParams(**{"temperature": 1.5, **fields})
    theirs = [softmax(llama_cpp.Chain(params, SIZE, OUTPUT).logits(row).astype(float)) for row in logits.numpy()]
    ours = target.probabilities(logits, [Request(params, [], OUTPUT)] * len(logits))
    np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-30)
