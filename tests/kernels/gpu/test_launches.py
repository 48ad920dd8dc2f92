"""What a step costs the device: a few launches, no wait, no copy of the batch. And those launches can be replayed."""

import contextlib
from dataclasses import replace

import numpy as np
import pytest
import torch

from logitsmith import SamplingParams
from logitsmith.kernels.backend import Rows
from logitsmith.kernels.gpu.fused import Fused
from logitsmith.kernels.state import MAX_LAG
from tests.kernels.gpu.watching import Graph, Watch
from tests.kernels.harness import Request, check_step

FULL = {"top_k": 40, "top_p": 0.9, "min_p": 0.01, "frequency_penalty": 1.5, "logit_bias": {3: 1}, "logprobs": 2}


def batch(gpu, fields, size=50):
    logits = gpu.tensor(np.random.default_rng(0).standard_normal((len(fields), size)), torch.bfloat16)
    return gpu.sampler(size, [Request(SamplingParams(seed=1, **own)) for own in fields]), logits


@contextlib.contextmanager
def waits_forbidden(device):
    """On a GPU, torch itself raises at a call that waits."""
    with contextlib.ExitStack() as stack:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("error")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        yield stack.enter_context(Watch())


@pytest.mark.parametrize(
    ("fields", "names"),
    [
        ([{"temperature": 0}], "survey draw advance"),
        ([{"top_p": 0.9}, {"top_k": 5}, {"min_p": 0.1}], "survey draw advance"),
        ([FULL], "patch survey draw describe advance"),
        ([FULL, {"stats": True}, {"temperature": 0}] * 2, "patch survey draw describe advance"),
        ([{"typical_p": 0.5}], ""),
    ],
)
def test_the_launches_do_not_depend_on_the_batch(gpu, fields, names):
    sampler, logits = batch(gpu, fields)
    with Watch() as watch:
        sampler.step(logits, range(len(fields)))
    assert " ".join(watch.names) == names


def test_a_long_row_is_split_between_programs_and_never_copied_or_sorted(gpu):
    sampler, logits = batch(gpu, [FULL], 20_000)
    with Watch() as watch:
        sampler.step(logits, [0])
    assert watch.launches[watch.names.index("survey")].grid == (1, 5)
    assert watch.largest < logits.numel() / 8
    assert not {"sort", "argsort", "topk", "float"} & set(watch.calls)


def test_a_batch_too_large_for_the_scratch_is_launched_in_slices(gpu, monkeypatch):
    monkeypatch.setattr("logitsmith.kernels.gpu.launch._SCRATCH_BLOCKS", 1)
    fields = [FULL, *[{"temperature": 0}] * 15, FULL | {"logit_bias": {4: 9}}, {"top_k": 2, "stats": True}]
    sampler, logits = batch(gpu, fields)
    with Watch() as watch:
        step = sampler.step(logits, range(len(fields)))
    assert [launch.grid for launch in watch.launches if launch.kernel.__name__ == "draw"] == [(16,), (2,)]
    check_step(step, logits, [Request(SamplingParams(seed=1, **own)) for own in fields])


def test_steps_and_admissions_read_nothing_back(gpu):
    sampler, logits = batch(gpu, [FULL, {"temperature": 0}])
    sampler.step(logits, range(2)).detail(0)
    with waits_forbidden(gpu.device) as watch:
        for index in range(MAX_LAG):
            sampler.add(2 + index, SamplingParams(**FULL), prompt_ids=[1, 2])
            step = sampler.step(logits, [0, 2 + index])
            assert step.token_ids.device == step.logprobs.device == step.top_token_ids.device == logits.device
    assert watch.names.count("draw") == MAX_LAG and not watch.reads
    with Watch() as watch:
        assert not step.errors
    assert watch.reads


def test_the_host_waits_only_for_old_steps_and_for_those_that_are_read(gpu):
    sampler, logits = batch(gpu, [{}])
    steps = [sampler.step(logits, [0]) for _ in range(MAX_LAG + 1)]
    assert len(sampler._pipeline.queue.steps) == MAX_LAG
    steps[-2].detail(0)
    assert len(sampler._pipeline.queue.steps) == 1


def test_a_step_over_the_same_rows_sends_nothing(gpu, monkeypatch):
    sampler, logits = batch(gpu, [FULL, {}])
    sampler.step(logits, range(2))
    for module in ("launch", "mirror", "fused"):
        monkeypatch.setattr(f"logitsmith.kernels.gpu.{module}.send", None)
    assert not sampler.step(logits, range(2)).errors


def replayable(gpu, requests, logits):
    """The launches of a step, captured after one run of them. Also returns the tensor that each replay fills."""
    state, fused = gpu.sampler(logits.shape[1], requests)._state, Fused(logits.shape[1], logits.device)
    rows = Rows(np.arange(len(requests)), top=2)
    launch = fused.prepare(logits, state, rows)

    def work():
        fused.advance(rows.slots, launch.run().tokens)

    work()
    return Graph(work, gpu.device).replay, launch.outcome.tokens


def test_a_captured_step_follows_new_logits_and_its_own_tokens(gpu):
    generator = np.random.default_rng(1)
    requests = [Request(SamplingParams(seed=seed, temperature=seed, **FULL)) for seed in range(2)]
    logits = gpu.tensor(generator.standard_normal((2, 8)))
    replay, tokens = replayable(gpu, requests, logits)
    for _ in range(5):
        for row, token in enumerate(tokens.tolist()):
            assert token in requests[row].expect(logits[row]).acceptable
            requests[row] = replace(requests[row], output_ids=[*requests[row].output_ids, token])
        logits.copy_(gpu.tensor(generator.standard_normal((2, 8))))
        replay()


def test_a_replay_that_runs_out_of_room_ends_the_row_and_overwrites_nothing(gpu, monkeypatch):
    monkeypatch.setattr("logitsmith.kernels.gpu.mirror._SPARE_ENTRIES", 2)
    requests = [Request(SamplingParams(temperature=0, presence_penalty=2))]
    replay, tokens = replayable(gpu, requests, gpu.tensor([-np.arange(8) / 10]))
    drawn = []
    for _ in range(3):
        replay()
        drawn += tokens.tolist()
    assert drawn == [1, 2, -1]
