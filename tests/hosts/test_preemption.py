"""What is kept of a request that has left a host's batch."""

import pickle

import torch

from logitsmith import Sampler, SamplingParams
from logitsmith.hosts.common.preemption import RemovedRequests, Saved, request_digest


def saved_of(params, prompt, output):
    sampler = Sampler(100, backend="portable")
    sampler.add(0, params, prompt_ids=prompt, output_ids=output)
    return Saved.of(sampler.snapshot(0), request_digest(params, prompt), None)


def test_it_is_small_however_large_the_request():
    params = SamplingParams(extra_args={"unused": "x" * 100_000})
    assert len(pickle.dumps(saved_of(params, [1] * 100_000, [2] * 100_000))) < 1000


def test_a_request_with_records_claims_only_the_twin_that_drew_its_last_token():
    sampler, params, removed = Sampler(100, backend="portable"), SamplingParams(mirostat=2), RemovedRequests(4)
    digest, twins = request_digest(params, [1]), {}
    for token in (5, 6):
        sampler.add(token, params, prompt_ids=[1])
        sampler.step(torch.eye(100)[token, None].log(), [token], commit=False)
        removed.add(twins.setdefault(token, Saved.of(sampler.snapshot(token), digest, None)))
    outputs = ([7], [5, 5], [5], [6])
    assert [removed.claim(digest, output, ()) for output in outputs] == [None, None, twins[5], twins[6]]


def test_only_the_same_request_claims_it_and_only_once():
    params, removed = SamplingParams(top_k=3), RemovedRequests(4)
    removed.add(saved := saved_of(params, [1], [2, 3]))
    others = [
        (SamplingParams(), [1], [2, 3, 4]),
        (params, [1, 2], [3, 4]),
        (params, [1], [2]),
        (params, [1], [2, 4, 4]),
    ]
    for other, prompt, output in others:
        assert removed.claim(request_digest(other, prompt), output, ()) is None
    assert [removed.claim(request_digest(params, [1]), [2, 3, 4], ()) for _ in range(2)] == [saved, None]
