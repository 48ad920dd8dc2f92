"""Runs requests through a back end, and holds what comes back to the reference."""

import math
import os
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch

from logitsmith import Processor, Sampler, SamplingParams
from tests.kernels import reference

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
EOS = 0
LARGEST = float(np.finfo(np.float32).max)


class Editor(Processor):
    """Stands for any processor: it makes the edits that its request lists."""

    name = "editor"

    class Config(Processor.Config):
        biases: list[tuple[int, float]] = []  # noqa: RUF012
        banned: list[int] = []  # noqa: RUF012
        allowed: list[int] | None = None

    def edit(self, history, edits):
        for token, bias in self.config.biases:
            edits.bias({token: bias})
        edits.ban(self.config.banned)
        if self.config.allowed is not None:
            edits.allow(self.config.allowed)


@dataclass(frozen=True)
class Request:
    params: SamplingParams
    prompt_ids: list[int] = field(default_factory=list)
    output_ids: list[int] = field(default_factory=list)

    def expect(self, row):
        edits = Editor.Config(**(self.params.processors or {}).get("editor", {}))
        biases = {}
        for token, bias in edits.biases:
            biases[token] = biases.get(token, 0) + bias
        outside = [] if edits.allowed is None else np.setdiff1d(np.arange(len(row)), edits.allowed).tolist()
        return reference.expect(
            row.double().cpu().numpy(),
            self.params,
            prompt_ids=self.prompt_ids,
            output_ids=self.output_ids,
            eos_token_ids=[EOS],
            banned=[*edits.banned, *outside],
            biases=biases,
        )


@dataclass(frozen=True)
class Target:
    backend: str
    device: str = "cpu"

    def __str__(self):
        return self.backend if self.device == "cpu" else f"{self.backend}-{self.device}"

    def sampler(self, vocab_size, requests=(), **options):
        """A sampler that holds the requests under the ids 0, 1, ..."""
        options = {"eos_token_ids": [EOS], "processors": [Editor], **options}
        sampler = Sampler(vocab_size, backend=self.backend, device=self.device, **options)
        for index, request in enumerate(requests):
            sampler.add(index, request.params, prompt_ids=request.prompt_ids, output_ids=request.output_ids)
        return sampler

    def tensor(self, rows, dtype=torch.float32):
        return torch.as_tensor(np.asarray(rows, np.float64)).to(self.device, dtype)

    def here(self, logits):
        """A copy is contiguous: on a GPU each layout costs a build of the kernels, so only test_rows.py tries them."""
        return logits if logits.device.type == self.device else logits.contiguous().to(self.device)

    def step(self, logits, requests):
        return self.sampler(logits.shape[1], requests).step(self.here(logits), range(len(requests)))

    def probabilities(self, logits, requests):
        sampler = self.sampler(logits.shape[1], requests)
        return sampler.probabilities(self.here(logits), range(len(requests))).double().cpu().numpy()


# Triton's interpreter and compiler cannot share a process, so gpu/test_without_a_gpu.py runs these in another.
TARGETS = [Target("triton")] if INTERPRETED else [Target("cpu"), Target("portable")]
if torch.cuda.is_available() and not INTERPRETED:
    TARGETS += [Target("portable", "cuda"), Target("triton", "cuda")]


def effort(count, interpreted):
    """How many cases to run: the interpreter is a hundred times slower than any back end."""
    return interpreted if INTERPRETED else count * int(os.environ.get("LOGITSMITH_TEST_EFFORT", "1"))


def check_step(step, logits, requests, probabilities=None):
    """Hold every row of a step to the reference. Returns the rows' expectations, with None for those that fail."""
    expectations = []
    for row, (token, request) in enumerate(zip(step.token_ids.tolist(), requests, strict=True)):
        try:
            expected = request.expect(logits[row])
        except reference.RowFailure:
            assert token == -1 and row in step.errors, f"row {row} must fail"
            assert probabilities is None or not probabilities[row].any()
            expectations.append(None)
            continue
        assert token in expected.acceptable, f"row {row}: {token}, not {expected.token}; {step.errors}"
        check_detail(step.detail(row), expected)
        if probabilities is not None:
            check_probabilities(probabilities[row], expected)
        expectations.append(expected)
    return expectations


def check_probabilities(actual, expected):
    versions = np.array([version.probabilities for version in (expected.final, *expected.rivals)])
    assert not actual[~(expected.final.support | expected.doubtful)].any(), "mass outside the support"
    np.testing.assert_array_less(actual, versions.max(0) * (1 + 1e-4) + 1e-30)
    np.testing.assert_array_less(versions.min(0) * (1 - 1e-4) - 1e-30, actual)


def check_detail(actual, expected):
    wanted, params = expected.detail(actual.token_id), expected.params
    for name in ("logit", "entropy", "log_z", "log_z_temperature"):
        assert _capped(getattr(actual, name)) == _near(getattr(wanted, name)), name
    processed = params.logprobs_mode == "processed"
    if processed and expected.doubtful.any():
        return
    rel = 1e-4 if processed and params.dynatemp_range else 1e-6
    assert (_capped(actual.logprob), actual.rank) == (_near(wanted.logprob, rel), wanted.rank)
    assert (actual.top is None) == (wanted.top is None)
    assert [(token, _capped(value)) for token, value in (actual.top or {}).items()] == [
        (token, _near(value, rel)) for token, value in (wanted.top or {}).items()
    ]


def _capped(value):
    """Past float32's range a value need only be finite."""
    assert value is None or math.isfinite(value)
    return value and min(max(value, -LARGEST), LARGEST)


def _near(value, rel=1e-6):
    return None if value is None else pytest.approx(_capped(value), abs=1e-4, rel=rel)
