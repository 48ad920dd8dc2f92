"""What the interpreter cannot stand in for: a stream that is busy, and a capture in progress."""

import numpy as np
import pytest
import torch

from logitsmith import SamplingParams
from logitsmith.kernels.state import MAX_LAG
from tests.kernels.harness import Request

GREEDY = SamplingParams(temperature=0, frequency_penalty=2, logprobs=1)
LOGITS = [-np.arange(50) / 100]  # with that penalty, the tokens come in order of id


def keep_busy():
    """Queue two seconds or so of work, and return an event that marks its end."""
    torch.cuda._sleep(4 * 10**9)
    return torch.cuda.current_stream().record_event()


def test_the_host_queues_steps_behind_a_busy_device_and_then_waits_for_the_right_tokens(gpu):
    """torch's own check for waits misses those on an event, and those inside the driver."""
    sampler, logits = gpu.sampler(50), gpu.tensor(LOGITS)
    ran_ahead = []
    for request_id in range(3):  # the first rounds compile, and fill the allocators' caches, either of which may wait
        sampler.add(request_id, GREEDY)
        end = keep_busy()
        steps = [sampler.step(logits, [request_id]) for _ in range(MAX_LAG)]
        ran_ahead.append(not end.query())
        assert [step.detail(0).token_id for step in steps] == list(range(MAX_LAG))
        assert end.query()
    assert ran_ahead[-1]


def test_requests_that_join_behind_a_busy_device_keep_their_own_settings(gpu):
    """The host lets go of each upload's source long before the device copies it."""
    sampler, logits = gpu.sampler(50, [Request(GREEDY)]), gpu.tensor(LOGITS)
    assert not sampler.step(logits, [0]).errors
    keep_busy()
    steps = []
    for token in range(1, MAX_LAG + 1):
        sampler.add(token, GREEDY.replace(logit_bias={token: 9}))
        steps.append(sampler.step(logits, [token]))
    assert [step.detail(0).token_id for step in steps] == list(range(1, MAX_LAG + 1))


def test_a_step_refuses_to_be_captured_and_then_samples_a_graphs_output(gpu):
    sampler, source = gpu.sampler(50, [Request(GREEDY)]), gpu.tensor(LOGITS)
    assert not sampler.step(source * 2, [0]).errors
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = source * 2
        with pytest.raises(RuntimeError, match="call it outside the graph"):
            sampler.step(logits, [0])
    steps = []
    for _ in range(2 * MAX_LAG):
        graph.replay()
        steps.append(sampler.step(logits, [0]))
    assert [step.detail(0).token_id for step in steps] == list(range(1, 2 * MAX_LAG + 1))
