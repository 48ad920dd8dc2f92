"""Mirostat 2 and adaptive-p equal llama.cpp's own at every step of an output, each side keeping its own state."""

import itertools
import os

import numpy as np
import pytest
import torch
from transformers.generation import logits_process as hf

from benchmarks.peers import llama_cpp
from logitsmith import Sampler, SamplingParams

pytestmark = pytest.mark.skipif(not llama_cpp.available(), reason=f"{llama_cpp.VARIABLE} does not name libllama")

SIZE, STEPS = 300, 100 * int(os.environ.get("LOGITSMITH_TEST_EFFORT", "1"))
MIROSTAT = {"mirostat": 2, "mirostat_tau": 2.5}
SETTINGS = [
    {"mirostat": 2, "top_k": 30},
    MIROSTAT,
    MIROSTAT | {"temperature": 1.6, "mirostat_eta": 0.5},
    MIROSTAT | {"temperature": 0.8, "min_p": 0.02, "top_p": 0.95},
    MIROSTAT | {"mirostat_tau": 0.2, "mirostat_eta": 1},  # mu often leaves only the likeliest token
    MIROSTAT | {"temperature": 1.5, "temperature_last": True, "top_k": 40},
    MIROSTAT | {"xtc_probability": 1, "xtc_threshold": 0.1},
    MIROSTAT | {"eta_cutoff": 0.02},
    {"adaptive_target": 0.3, "min_p": 0.05},
    {"adaptive_target": 0.6, "adaptive_decay": 0.5, "temperature": 0.7, "top_k": 10},
    {"adaptive_target": 0.05, "adaptive_decay": 0.99, "top_p": 0.8},
    {"adaptive_target": 1, "adaptive_decay": 0, "temperature": 1.5, "temperature_last": True, "top_k": 8},
    {"adaptive_target": 0.2, "eta_cutoff": 0.02},
]


def trajectory(params, steps):
    """Our probabilities and llama.cpp's at each step, on rows that range from flat to peaked."""
    generator = torch.Generator().manual_seed(5)
    sampler, chain = Sampler(SIZE), llama_cpp.Chain(params, SIZE)
    sampler.add("a", params, prompt_ids=[0])
    for _ in range(steps):
        logits = torch.randn(1, SIZE, generator=generator) * (1.5 + 4 * torch.rand(1, generator=generator))
        # llama.cpp has no eta cutoff, so transformers makes that cut for it.
        given = hf.EtaLogitsWarper(params.eta_cutoff)(None, logits) if params.eta_cutoff else logits
        token, theirs = chain.draw(given[0].numpy())
        yield sampler.probabilities(logits, ["a"])[0].numpy(), theirs
        draw(sampler, logits, token)


def draw(sampler, logits, token):
    """The two have different generators, and only a drawn token updates the state. So look for a seed that draws it."""
    for seed in itertools.count():
        sampler.rewind("a", 0, seed=seed)
        if int(sampler.step(logits, ["a"], commit=False).token_ids[0]) == token:
            sampler.commit(["a"], [token])
            return


@pytest.mark.parametrize("fields", SETTINGS, ids=str)
def test_every_step_agrees_with_llama_cpp(fields):
    for step, (ours, theirs) in enumerate(trajectory(SamplingParams(**fields), STEPS)):
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, err_msg=f"step {step}")  # so the supports are equal too
