"""With no `draft_probs`, drafts change nothing but the number of calls."""

import numpy as np
import pytest
import torch

from logitsmith import SamplingParams
from logitsmith.sampler.observers.explained import NOTE, Explained
from logitsmith.telemetry import JsonLinesSink, Telemetry, read_jsonl
from tests.verify.parts import (
    KINDS,
    PROMPT,
    drafted_run,
    model,
    ordinary_run,
    output_of,
    params_of,
    records_of,
    rows_for,
    sampler_with,
)

LENGTH = 16


def assert_same_runs(requests, steps, drafted, seed=0):
    expected, stops = ordinary_run(steps, requests, LENGTH)
    details, stopped, accepted = drafted_run(drafted, requests, LENGTH, expected, seed)
    assert accepted and (details, stopped) == (expected, stops)
    for request_id in requests:
        assert output_of(drafted, request_id) == output_of(steps, request_id)
        assert records_of(drafted, request_id) == records_of(steps, request_id)
        assert drafted.stop_reason(request_id) == steps.stop_reason(request_id)
    return details, stopped


@pytest.mark.parametrize("kind", KINDS)
def test_each_sampler_and_processor(kind):
    requests = {seed: params_of(kind, seed) for seed in range(4)}
    _, stopped = assert_same_runs(requests, sampler_with(requests), sampler_with(requests))
    assert bool(stopped) == (kind in ("confidence", "loop", "observing"))


@pytest.mark.parametrize(("backend", "seed"), [("cpu", 0), ("cpu", 1), ("portable", 2)])
def test_every_kind_in_one_batch_with_telemetry(tmp_path, backend, seed):
    requests = {kind: params_of(kind, seed, extra_args={"req_id": kind, "entropy": True}) for kind in KINDS}
    paths = tmp_path / "steps.jsonl", tmp_path / "drafts.jsonl"
    with Telemetry(JsonLinesSink(paths[0]), deadline=30) as one, Telemetry(JsonLinesSink(paths[1]), deadline=30) as two:
        samplers = [sampler_with(requests, backend=backend, telemetry=telemetry) for telemetry in (one, two)]
        details, _ = assert_same_runs(requests, *samplers, seed)
        assert not any(sampler.finish(kind) for sampler in samplers for kind in KINDS)
    expected, traces = ({trace.req_id: trace for trace in read_jsonl(path)} for path in paths)
    for kind in KINDS:
        assert traces[kind].token_ids.tolist() == [each.token_id for each in details[kind]]
        for name in ("logit", "entropy", "log_z", "log_z_temperature"):
            np.testing.assert_array_equal(getattr(traces[kind], name), getattr(expected[kind], name))


def test_explained_requests():
    requests = {kind: Explained.of(params_of(kind)) for kind in ("window", "mirostat", "dense")}
    details, _ = assert_same_runs(requests, sampler_with(requests), sampler_with(requests))
    assert all(NOTE in each.notes for own in details.values() for each in own)


def test_a_new_seed_that_starts_among_the_drafts():
    sampler = sampler_with({"a": SamplingParams(seed=1, temperature=3, ignore_eos=True)})
    sampler.commit(["a"], [PROMPT[:2]])
    sampler.rewind("a", 0, seed=2)
    sampler.rewind("a", 2)
    sampler.restore("b", sampler.snapshot("a"))
    tokens = []
    for _ in range(5):
        tokens += sampler.step(model(tokens)[None], ["b"]).token_ids.tolist()
    drafts = {"a": tokens[:4]}
    assert sampler.verify(rows_for({"a": []}, drafts), ["a"], drafts).token_ids == [tokens]


def test_details_are_made_once_and_only_if_read_and_outlive_the_logits(monkeypatch):
    requests = {"a": params_of("top_p")}
    expected = ordinary_run(sampler_with(requests), requests, 3)[0]["a"]
    drafts = {"a": [each.token_id for each in expected[:2]]}
    sampler, logits = sampler_with(requests), rows_for({"a": []}, drafts)
    with monkeypatch.context() as patch:
        patch.setattr("logitsmith.TokenDetail.__init__", None)
        done = sampler.verify(logits, ["a"], drafts)
    logits.fill_(torch.nan)
    done.token_ids[0].clear()
    sampler.remove("a")
    assert done.details == [expected] and done.details is done.details
