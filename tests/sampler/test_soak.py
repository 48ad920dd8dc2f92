"""A short run of the soak benchmark."""

from benchmarks.soak import Soak
from benchmarks.soak_requests import random_request
from logitsmith import SamplingParams
from logitsmith.sampler.instance import ProcessorInstance
from tests.leaks import live_slots


def test_its_requests_use_every_parameter():
    requests = [random_request(number) for number in range(600)]
    used = {name for request in requests if not request.is_invalid for name in request.fields}
    assert used == set(SamplingParams.model_fields)


def test_every_request_equals_its_solo_run():
    soak = Soak(compare_every=1)
    soak.run(range(600))
    assert not soak.differences
    assert soak.host.counts["compared"] == 600 and live_slots(soak.host.sampler) == 0
    assert all(soak.host.counts[event] for event in ("refused", "failed", "drafted", "rewound", "preempted"))


def test_it_notices_a_processor_that_is_not_rolled_back(monkeypatch):
    monkeypatch.setattr(ProcessorInstance, "rollback", lambda self, count: None)
    soak = Soak(compare_every=1)
    soak.run(range(300))
    assert soak.differences
