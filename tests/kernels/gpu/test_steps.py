"""Runs of steps through `Sampler`, in which the device keeps its own state and the host trails it."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from logitsmith import Processor, SamplingParams
from logitsmith.kernels.portable import stages
from logitsmith.kernels.state import MAX_LAG
from tests.kernels.harness import Request, check_detail, check_step, effort

SIZE = 60
PENALISED = {"repetition_penalty": 1.4, "frequency_penalty": 0.5, "presence_penalty": 0.3}
CORE = [
    {"temperature": 0, **PENALISED},
    {"top_p": 0.9, "logprobs": 2, "logprobs_mode": "processed", **PENALISED},
    {"min_tokens": 3, "logit_bias": {0: 8}, "penalty_exempt_ids": [0], **PENALISED},
    {"top_k": 5, "allowed_token_ids": list(range(1, SIZE, 2)), "stats": True},
]
ON_THE_HOST = [
    {"typical_p": 0.8, **PENALISED},
    {"penalty_last_n": 2, **PENALISED},
    {"processors": {"editor": {"banned": [1, 2]}}, **PENALISED},
]


def extended(request, tokens):
    return replace(request, output_ids=[*request.output_ids, *tokens])


def random_logits(gpu, generator, rows):
    """The same few tokens are likely at every step, so that counts matter."""
    return gpu.tensor(generator.standard_normal((rows, SIZE)) + 4 * (np.arange(SIZE) < 6))


class Run:
    """Reads only each step's tensor of tokens as it goes, which leaves the host behind. `check` reads the rest."""

    def __init__(self, gpu, kinds):
        self.gpu, self.kinds, self.generator = gpu, kinds, np.random.default_rng(3)
        self.sampler, self.live, self.taken, self.added = gpu.sampler(SIZE), {}, [], 0

    def add(self):
        params = SamplingParams(seed=self.added, **self.kinds[self.added % len(self.kinds)])
        self.live[self.added] = Request(params, [1, 3])
        self.sampler.add(self.added, params, prompt_ids=[1, 3])
        self.added += 1

    def remove(self):
        oldest = min(self.live)
        self.sampler.remove(oldest)
        del self.live[oldest]

    def step(self):
        ids = self.generator.permutation(list(self.live))[:4].tolist()
        logits = random_logits(self.gpu, self.generator, len(ids))
        step = self.sampler.step(logits, ids)
        self.taken.append((step, logits, [self.live[key] for key in ids]))
        for key, token in zip(ids, step.token_ids.tolist(), strict=True):
            self.live[key] = extended(self.live[key], [token])

    def check(self):
        for taken in self.taken:
            check_step(*taken)


@pytest.mark.parametrize("kinds", [CORE, [*CORE[:2], *ON_THE_HOST]], ids=["core", "mixed"])
def test_churn(gpu, kinds):
    run, lags = Run(gpu, kinds), []
    for index in range(effort(80, 14)):
        if index < 5 or index % 6 == 0:
            run.add()
        run.step()
        lags.append(len(run.sampler._pipeline.queue.steps))
        if index % 6 == 5:
            run.remove()
    run.check()
    assert kinds is not CORE or max(lags) == MAX_LAG


def test_a_slot_outgrows_its_buffer_on_the_device(gpu, monkeypatch):
    monkeypatch.setattr("logitsmith.kernels.gpu.mirror._SPARE_ENTRIES", 1)
    sampler = gpu.sampler(6, [Request(SamplingParams(temperature=0, frequency_penalty=2))])
    steps = [sampler.step(gpu.tensor([-np.arange(6) / 10]), [0]) for _ in range(9)]
    assert [step.token_ids.item() for step in steps] == [0, 1, 2, 3, 4, 5, 0, 1, 2]


def test_a_row_that_fails_stays_failed_while_the_host_does_not_know(gpu):
    sampler = gpu.sampler(3, [Request(SamplingParams(temperature=0))] * 2)
    good, bad = gpu.tensor([[0, 1, 0]] * 2), gpu.tensor([[0, 1, np.nan], [0, 1, 0]])
    steps = [sampler.step(bad, range(2)), sampler.step(good, range(2)), sampler.step(good, range(2), commit=False)]
    assert [step.token_ids.tolist() for step in steps] == [[-1, 1]] * 3
    assert [step.errors for step in steps[::-1]] == [{0: "the logits hold NaN or plus infinity"}] * 3


def test_a_failed_rows_slot_is_reused_while_its_steps_are_in_flight(gpu):
    params = SamplingParams(temperature=0, frequency_penalty=2)
    sampler, logits = gpu.sampler(3, [Request(params)]), gpu.tensor([[0.3, 0.2, 0.1]])
    failed, _ = sampler.step(logits * np.nan, [0]), sampler.step(logits, [0])
    assert list(failed.errors) == [0]
    sampler.add("next", params)
    assert [sampler.step(logits, ["next"]).detail(0).token_id for _ in range(3)] == [0, 1, 2]


def test_the_caller_may_overwrite_a_steps_tokens(gpu):
    sampler, logits = gpu.sampler(3, [Request(SamplingParams(temperature=0))]), gpu.tensor([[0, 0, 1]])
    sampler.step(logits, [0]).token_ids.zero_()
    assert list(sampler.snapshot(0).output_ids) == [2]


def test_commit_rewind_and_drafts_reach_the_device(gpu):
    request = Request(SamplingParams(seed=5, logprobs=6, logprobs_mode="processed", **PENALISED))
    sampler, logits = gpu.sampler(SIZE, [request]), random_logits(gpu, np.random.default_rng(0), 3)
    first = sampler.step(logits[:1], [0]).token_ids.item()
    sampler.commit([0], [[2, 2, 4]])
    check_step(sampler.step(logits[:1], [0]), logits[:1], [extended(request, [first, 2, 2, 4])])
    sampler.rewind(0, 3)
    drafted = sampler.step(logits, [0], drafts={0: [1, 1]})
    for row in range(3):
        check_detail(drafted.detail(row), extended(request, [first, 2, *[1] * row]).expect(logits[row]))
    check_step(sampler.step(logits[:1], [0]), logits[:1], [extended(request, [first, 2])])


def test_sync_snapshots_and_a_later_seed_reach_the_device(gpu):
    sampler, flat = gpu.sampler(SIZE, [Request(SamplingParams(seed=1, **PENALISED))]), gpu.tensor(np.zeros((1, SIZE)))

    def run(request_id, count):
        return [sampler.step(flat, [request_id]).token_ids.item() for _ in range(count)]

    output = run(0, 2)
    sampler.restore(1, sampler.snapshot(0), seed=2)
    output += run(1, 2)
    sampler.sync(1, output[:1])
    assert run(1, 3) == output[1:]


def test_a_processor_may_fail_a_row_after_a_step_in_inference_mode(gpu):
    class Refuser(Processor):
        name = "refuser"

        def accept(self, token):
            raise ValueError("refused")

    sampler = gpu.sampler(3, [Request(SamplingParams(processors={"refuser": {}}))], processors=[Refuser])
    with torch.inference_mode():
        step = sampler.step(gpu.tensor([[0, 1, 2]]), [0])
    assert "refused" in step.errors[0] and step.token_ids.tolist() == [-1]


def test_only_the_rows_that_need_it_take_the_portable_path(gpu, monkeypatch):
    seen, run = [], stages.run
    monkeypatch.setattr(stages, "run", lambda batch, stage: seen.append(batch.raw) or run(batch, stage))
    fields = [CORE[1], ON_THE_HOST[0], ON_THE_HOST[2], {"xtc_probability": 1}, {"temperature": 0, "typical_p": 0.5}]
    requests = [Request(SamplingParams(seed=2, **own)) for own in fields]
    logits = random_logits(gpu, np.random.default_rng(0), len(fields))
    check_step(gpu.step(logits, requests), logits, requests)
    assert torch.equal(torch.cat(seen), logits[[1, 3]])


def test_an_empty_step(gpu):
    sampler = gpu.sampler(3, [Request(SamplingParams())])
    sampler.step(gpu.tensor([[0, 1, 2]]), [0])
    assert sampler.step(gpu.tensor(np.zeros((0, 3))), []).token_ids.tolist() == []
