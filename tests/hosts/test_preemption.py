"""What is kept of a request that has left a host's batch."""

import pickle

from logitsmith import Sampler, SamplingParams
from logitsmith.hosts.common.preemption import RemovedRequests, Saved, request_digest


def saved_of(params, prompt, output):
    sampler = Sampler(100, backend="portable")
    sampler.add(0, params, prompt_ids=prompt, output_ids=output)
    return Saved.of(sampler.snapshot(0), request_digest(params, prompt), None)


def test_it_is_small_however_large_the_request():
    params = SamplingParams(extra_args={"unused": "x" * 100_000})
    assert len(pickle.dumps(saved_of(params, [1] * 100_000, [2] * 100_000))) < 1000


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
