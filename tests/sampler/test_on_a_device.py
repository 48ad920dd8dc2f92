"""The portable back end on a stand-in device, which the host trails. Its tokens must be those of the CPU kernel."""

import numpy as np
import pytest
import torch

from logitsmith import Sampler, SamplingParams
from logitsmith.kernels import state
from tests.hosts.parts import PROCESSORS
from tests.kernels.stand_in import CUDA, StandIn
from tests.leaks import live_slots

SIZE = 257
PENALISED = {"repetition_penalty": 1.4, "frequency_penalty": 0.5, "presence_penalty": 0.3}
KINDS = [
    {"temperature": 0, **PENALISED},
    {"top_p": 0.9, "logit_bias": {1: 1, 2: -100}, **PENALISED},
    {"min_tokens": 3, "logit_bias": {0: 2}, "penalty_exempt_ids": [0], **PENALISED},
    {"typical_p": 0.8, "xtc_probability": 0.5, "allowed_token_ids": range(1, SIZE, 2)},
]


@pytest.fixture
def device():
    with StandIn().installed() as device:
        yield device


def new(device, *fields):
    sampler = Sampler(SIZE, eos_token_ids=[0], processors=PROCESSORS, device=device)
    for index, own in enumerate(fields):
        sampler.add(index, SamplingParams(seed=index, **own))
    return sampler


def peaked(rows, seed=0):
    """The same few tokens are likely at every step, so that counts matter."""
    return torch.from_numpy(np.random.default_rng(seed).normal(size=(rows, SIZE)) + 7 * (np.arange(SIZE) < 4)).float()


def test_the_stand_in_logs_each_kind_of_wait(device):
    values = torch.zeros(3, 2, device="cuda")
    index = torch.tensor([0]).pin_memory().to("cuda", non_blocking=True)
    values[index] = values[:, 0].sum()
    assert not device.waits
    waiting = [
        *(values.tolist, values.cpu, values.nonzero, values.sum().item, lambda: bool(values.any())),
        *(lambda: values[[0]], lambda: values[values > 0], lambda: values.__setitem__(index, 1.0)),
        *(lambda: values.new_tensor([1]), lambda: torch.ones(1).to("cuda", non_blocking=True)),
        lambda: (values + 1, torch.cuda.current_stream().record_event().synchronize()),
    ]
    for count, call in enumerate(waiting, 1):
        call()
        assert len(device.waits) == count


def test_steps_run_ahead_through_churn_with_no_wait(device):
    samplers, live, drawn, ends = (new("cpu"), new(CUDA)), [], [], [0] * state.MAX_LAG
    for at in range(24):
        device.finished = ends[-state.MAX_LAG]  # as slow as it can be
        logits = peaked(4, at)
        on_device = logits.pin_memory().to(CUDA, non_blocking=True)
        for sampler in samplers:
            if at < 4 or at % 3 == 0:
                sampler.add(at, SamplingParams(seed=at, **KINDS[at % 4]), prompt_ids=[1, 3])
            if len(live) > 4:
                sampler.remove(live[0])
        live = [key for key in range(at + 1) if key in samplers[0]]
        ids = np.random.default_rng(at).permutation(live)[:4].tolist()
        pairs = zip(samplers, (logits, on_device), strict=True)
        drawn.append([sampler.step(given[: len(ids)], ids).token_ids for sampler, given in pairs])
        ends.append(device.queued)
    assert not device.waits
    assert [ours.tolist() for _, ours in drawn] == [wanted.tolist() for wanted, _ in drawn]
    assert [samplers[1].snapshot(key) for key in live] == [samplers[0].snapshot(key) for key in live]
    assert live_slots(samplers[1]) == len(live)


def test_a_failed_row_stays_failed_while_the_host_does_not_know_and_leaves_its_slot_clean(device):
    fields = {"temperature": 0, "frequency_penalty": 2}
    sampler, good = new(CUDA, fields, fields), -torch.arange(SIZE, device=CUDA).expand(2, SIZE) / 10
    bad = good.clone()
    bad[0, 9] = torch.nan
    steps = [sampler.step(logits, range(2)) for logits in (good, bad, good)]
    assert [step.token_ids.tolist() for step in steps] == [[0, 0], [-1, 1], [-1, 2]]
    assert steps[1].errors == {0: "the logits hold NaN or plus infinity"}
    sampler.add("next", SamplingParams(**fields))
    assert [sampler.step(good, ["next", 1]).token_ids.tolist() for _ in range(2)] == [[0, 3], [1, 4]]


def test_a_call_for_one_sequence_does_not_wait_for_anothers_step(device):
    sampler, logits = new(CUDA, {}, {}), torch.zeros(1, SIZE, device=CUDA)
    sampler.step(logits, [0])
    sampler.sync(1, [5])
    processed = sampler.process(logits * torch.nan, [1])
    assert list(sampler.snapshot(1).output_ids) == [5] and not processed.drawn_rows and not device.waits
    assert processed.row_errors == {0: "the logits hold NaN or plus infinity"}
    assert len(sampler.snapshot(0).output_ids) == 1


@pytest.mark.parametrize("drafts", [None, {0: [1], 3: [2, 1]}], ids=["plain", "drafts"])
def test_dense_processors_in_slices_give_the_same_step(device, monkeypatch, drafts):
    monkeypatch.setattr("logitsmith.sampler.pipeline.pipeline.SLICE_LOGITS", 2 * SIZE)
    top_two = {"processors": {"top_two": {}}, "logprobs": 1}
    failing = {"processors": {"top_two": {}, "fail_at": {"position": 0}}}
    stopping = {"processors": {"top_two": {}, "doubt": {"stop_after": 1}}}
    fields = [top_two, {"top_k": 3}, failing, {"adaptive_target": 0.2}, stopping, top_two]
    logits, results = peaked(9 if drafts else 6), []
    for where in ("cpu", CUDA):
        sampler = new(where, *fields)
        step = sampler.step(logits.to(where), range(6), drafts=drafts)
        outputs = [list(sampler.snapshot(key).output_ids) for key in range(6)]
        results.append((step.token_ids.tolist(), step.row_errors, step.stopped, step.top_token_ids.tolist(), outputs))
    assert results[1] == results[0]
    assert sampler.max_rows_at_once == 2 and len(step.errors) == len(step.stopped) == 1


def test_warm_up_runs_every_operation_that_a_step_does(device):
    """CUDA loads a kernel when it first runs, and the host compiles its own when it first commits a token."""
    sampler, logits = new(CUDA, *KINDS), peaked(4).to(CUDA)
    state._tally_kernel.cache_clear()
    sampler.warm_up(torch.float32)
    assert state._tally_kernel.cache_info().currsize == 1
    warmed = set(device.operations)
    for _ in range(2):
        sampler.step(logits, range(4))
    sampler.process(logits, range(4), final=True)
    assert device.operations == warmed
