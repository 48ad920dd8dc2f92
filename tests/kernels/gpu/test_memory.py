"""No race, no access out of bounds, and no read of scratch memory that this step has not written."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings

from logitsmith import SamplingParams
from logitsmith.kernels.gpu.launch import Workspace
from logitsmith.kernels.gpu.records import CHUNK
from tests.kernels.gpu.sanitizer import Sanitizer
from tests.kernels.harness import Request, check_step
from tests.kernels.strategies import cases, make_row

EVERYTHING = {
    "top_k": 900,
    "top_p": 0.9,
    "min_tokens": 3,
    "repetition_penalty": 1.2,
    "logprobs": 150,
    "stats": True,
    "processors": {"editor": {"biases": [(5, 1.0), (4100, 2.0)], "banned": [7]}},
}
ONLY_EOS = {"min_tokens": 3, "processors": {"editor": {"allowed": [0]}}}


def sanitized(gpu, logits, requests):
    sampler = gpu.sampler(logits.shape[1], requests)
    with pytest.MonkeyPatch.context() as patch, Sanitizer(patch, sampler._state):
        step = sampler.step(logits, range(len(requests)))
    check_step(step, logits, requests)


def busy_step(gpu, fields=(EVERYTHING, ONLY_EOS), size=5000):
    requests = [Request(SamplingParams(seed=1, **own), list(range(0, size, 3))) for own in fields]
    sanitized(gpu, torch.stack([make_row("flat", size, np.random.default_rng(0))] * len(fields)), requests)


@settings(max_examples=4)
@given(case=cases(edited=True))
def test_assorted_steps_in_chunks_small_enough_that_a_row_has_many(target, case):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CHUNK, "value", 32)
        sanitized(target, case.logits, case.requests)


def test_a_step_that_takes_every_branch(gpu):
    busy_step(gpu, (EVERYTHING, ONLY_EOS, {"temperature": 0, "logprobs": 2, "logprobs_mode": "processed"}))


def test_missing_barriers_would_be_noticed(gpu, monkeypatch):
    monkeypatch.setattr(Sanitizer, "barrier", lambda _: None)
    with pytest.raises(AssertionError, match="patch has a race"):
        busy_step(gpu)


def test_an_overrun_would_be_noticed(gpu, monkeypatch):
    monkeypatch.setattr("tests.kernels.gpu.sanitizer._tensors", lambda args: ())
    with pytest.raises(AssertionError, match="out of bounds"):
        busy_step(gpu)


def test_a_read_of_stale_memory_would_be_noticed(gpu, monkeypatch):
    prepare = Workspace.prepare
    monkeypatch.setattr(Workspace, "prepare", lambda *args: prepare(*args)._replace(edited=False))
    monkeypatch.setattr(torch, "empty", torch.zeros)  # so that the stale indices are harmless
    with pytest.raises(AssertionError, match="survey reads stale memory"):
        busy_step(gpu)
