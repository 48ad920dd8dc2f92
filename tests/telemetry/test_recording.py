"""One record for each committed token, whatever the caller does to a sequence."""

import gc
import random

import numpy as np
import pytest
import torch

from logitsmith import InvalidRequest, Processor, Sampler, SamplingParams
from logitsmith.sampler.observers.telemetry import TelemetryObserver
from logitsmith.telemetry import JsonLinesSink, Telemetry, ValkeySink, read_jsonl, read_valkey
from tests.telemetry.parts import VOCAB, Gate, advance, assert_stats, logged, row


@pytest.mark.parametrize("backend", ["cpu", "portable"])
@pytest.mark.parametrize("temperature", [0, 0.7])
def test_only_the_logged_row_is_recorded_and_of_its_raw_logits(make_sampler, path, backend, temperature):
    sampler = make_sampler(JsonLinesSink(path), backend=backend)
    sampler.add("plain")
    sampler.add("a", logged("x", temperature=temperature, top_k=3, logit_bias={4: 5}, presence_penalty=1))
    tokens = [sampler.step(torch.cat([row(99), row(at)]), ["plain", "a"]).token_ids[1].item() for at in range(4)]
    assert (sampler.finish("plain"), sampler.finish("a")) == (0, 0)
    (trace,) = read_jsonl(path)
    assert (trace.req_id, trace.choice, trace.start, trace.token_ids.tolist()) == ("x", 0, 0, tokens)
    assert trace.logit.tolist() == [row(at)[0, token].item() for at, token in enumerate(tokens)]
    assert_stats(trace, range(4), temperature)


def test_a_step_without_a_logged_request_never_reaches_telemetry(sampler, monkeypatch):
    sampler.add("plain")
    sampler.add("a", logged("x"))
    sampler.finish("a")
    monkeypatch.setattr(TelemetryObserver, "observe_step", None)
    assert sampler.step(row(0), ["plain"]).detail(0).entropy is None
    assert sampler.finish_later("plain") is None


@pytest.mark.parametrize("seed", range(6))
def test_under_churn_both_sinks_hold_exactly_the_output(make_sampler, valkey, path, seed):
    sampler, rng = make_sampler(ValkeySink(valkey.url), JsonLinesSink(path)), random.Random(seed)
    outputs = {name: [] for name in "abc"}  # each token, and the row that it came from
    for name in outputs:
        sampler.add(name, logged(name))
    for at in range(200):
        name, action = (
            rng.choice("abc"),
            rng.choice(["step"] * 4 + ["look", "commit", "rewind", "sync", "preempt", "flush"]),
        )
        output = outputs[name]
        if action in ("step", "look", "commit"):
            token = sampler.step(row(at), [name], commit=action == "step").token_ids.item()
            if action == "commit":
                sampler.commit([name], [token := rng.randrange(VOCAB)])
            output += [(token, at)] * (action != "look")
        elif action == "flush":
            assert sampler.flush()
        else:
            count = rng.randint(0, min(len(output), 2))
            del output[len(output) - count :]
            if action == "rewind":
                sampler.rewind(name, count, seed=at)
            elif action == "sync":
                sampler.sync(name, [token for token, _ in output])
            else:
                sampler.remove(name)
                sampler.add(name, logged(name), output_ids=[token for token, _ in output])
    assert [sampler.finish(name) for name in outputs] == [0, 0, 0]
    assert sampler.telemetry.lost == 0
    traces = {trace.req_id: trace for trace in read_jsonl(path)}.values()  # `add` with no output starts a new run
    assert {trace.req_id: trace.token_ids.tolist() for trace in traces} == {
        name: [token for token, _ in output] for name, output in outputs.items()
    }
    for trace in (*traces, *(read_valkey(valkey.url, name) for name in outputs)):
        assert_stats(trace, [at for _, at in outputs[trace.req_id]])


@pytest.mark.parametrize("count", [1, 3])
def test_a_rewind_with_nothing_after_it_shortens_what_was_stored(make_sampler, valkey, path, count):
    sampler = make_sampler(ValkeySink(valkey.url), JsonLinesSink(path))
    sampler.add("a", logged("x"))
    advance(sampler, ["a"], range(3))
    assert sampler.flush()
    sampler.rewind("a", count)
    assert sampler.finish("a") == 0
    assert len(read_jsonl(path)[0]) == len(read_valkey(valkey.url, "x")) == 3 - count


def test_golden_tokens_through_a_discarded_prefill_row_and_a_preemption(sampler, path):
    params = logged("x", processors={"golden_token_injector": {"expected_token_ids": [1, 2, 3]}})
    sampler.add("a", params)
    sampler.step(row(50), ["a"], commit=False)
    tokens = advance(sampler, ["a"], [0])
    sampler.remove("a")
    sampler.add("another id", params, output_ids=tokens)
    advance(sampler, ["another id"], [1, 2])
    assert sampler.finish("another id") == 0
    assert len(path.read_text().splitlines()) == 3
    assert read_jsonl(path)[0].token_ids.tolist() == [1, 2, 3]


def test_given_output_has_no_records_and_sets_the_first_position(make_sampler, valkey, path):
    sampler = make_sampler(ValkeySink(valkey.url), JsonLinesSink(path))
    sampler.add("a", logged("x"), output_ids=[7, 8])
    advance(sampler, ["a"], range(3))
    assert sampler.flush()
    assert (read_jsonl(path)[0].start, len(read_valkey(valkey.url, "x"))) == (2, 3)
    sampler.rewind("a", 4)
    advance(sampler, ["a"], [5])
    assert sampler.finish("a") == 0
    assert read_jsonl(path)[0].start == 1
    assert_stats(read_jsonl(path)[0], [5])
    assert_stats(read_valkey(valkey.url, "x"), [5])


def test_accepted_drafts_get_the_numbers_of_their_rows(sampler, path):
    for name in "ab":
        sampler.add(name, logged(name))
    step = sampler.step(torch.cat([row(at) for at in range(5)]), ["a", "b"], drafts={"a": [5, 6, 7]})
    sampler.commit(["a"], [[5, 6, step.token_ids[2].item()]])
    assert (sampler.finish("a"), sampler.finish("b")) == (0, 0)
    traces = {trace.req_id: trace for trace in read_jsonl(path)}
    assert_stats(traces["a"], [0, 1, 2])
    assert_stats(traces["b"], [4])
    assert traces["a"].logit[2] == row(2)[0, step.token_ids[2]]


def test_a_token_whose_logits_were_never_seen_keeps_its_place_and_counts_as_lost(sampler, path, caplog):
    sampler.add("a", logged("x"))
    sampler.step(torch.cat([row(0), row(1)]), ["a"], drafts={"a": [5]})
    sampler.commit(["a"], [[6, 7]])  # the draft is rejected, so its row says nothing of 7
    sampler.step(row(2), ["a"], commit=False)
    advance(sampler, ["a"], [2])
    sampler.commit(["a"], [8])
    assert sampler.finish("a") == sampler.telemetry.lost == 2
    assert np.isnan(read_jsonl(path)[0].entropy).tolist() == [False, True, False, True]
    assert caplog.text.count("no step had seen") == 1


class Refuses(Processor):
    name = "refuses"
    seen = 0

    def accept(self, token_id):
        self.seen += 1
        assert self.seen < 3


def test_a_failed_row_adds_no_record(make_sampler, path):
    sampler = make_sampler(JsonLinesSink(path), processors=[Refuses])
    sampler.add("a", logged("a", processors={"refuses": {}}))
    sampler.add("b", logged("b"))
    advance(sampler, ["a", "b"], range(4))
    sampler.step(row(0) * np.nan, ["b"])
    assert (sampler.finish("a"), sampler.finish("b")) == (0, 0)
    assert {trace.req_id: len(trace) for trace in read_jsonl(path)} == {"a": 2, "b": 4}


def test_a_host_that_draws_for_itself_gets_one_record_for_each_position(sampler, path):
    sampler.add("plain")
    sampler.add("a", logged("x"))
    for at in (50, 0):  # a prefill chunk, and then the real row
        sampler.write_telemetry(torch.cat([row(99), row(at)]), ["plain", "a"])
        assert sampler.flush()
    sampler.commit(["a"], [3])
    sampler.write_telemetry(row(51), ["a"])
    sampler.remove("a")
    sampler.add("b", logged("x"), output_ids=[3])
    sampler.write_telemetry(row(1), ["b"])
    assert sampler.flush()
    (trace,) = read_jsonl(path)
    assert_stats(trace, [0, 1])
    assert (trace.token_ids.tolist(), sampler.telemetry.lost) == ([-1, -1], 0)


def test_a_removed_sequence_can_be_finished_and_only_so_many_are_kept(sampler, monkeypatch):
    monkeypatch.setattr("logitsmith.telemetry.suspended.MAX_SUSPENDED", 2)
    for name in "abc":
        sampler.add(name, logged(name))
        sampler.remove(name)
    assert [sampler.finish_later(name) is not None for name in "abcc"] == [False, True, True, False]


@pytest.mark.parametrize(
    "extra_args",
    [{"req_id": given} for given in ("", "x" * 257, "a\nb", "\x1b[2J", True, 1.5, ["a"])]
    + [{"req_id": "x", "entropy": "false"}, {"req_id": "x", "normalization_constants": 2}],
)
def test_bad_keys_are_refused_by_name(sampler, extra_args):
    for call in (sampler.prepare, lambda params: sampler.add("a", params)):
        with pytest.raises(InvalidRequest, match=f"extra_args.{list(extra_args)[-1]}: must be"):
            call(SamplingParams(extra_args=extra_args))
    assert not len(sampler)


def test_steps_go_on_while_a_sink_blocks_and_then_make_one_write(make_sampler):
    sampler = make_sampler(gate := Gate())
    sampler.add("a", logged("a"))
    assert gate.entered.wait(30)
    sampler.add("b", logged("b"))
    advance(sampler, ["a", "b"], range(20))
    receipt = sampler.finish_later("a")
    assert (receipt.wait(0), receipt.lost) == (False, 20)
    gate.opened.set()
    assert (receipt.wait(), receipt.lost) == (True, 0)
    assert [sum(len(update.records) for update in batch) for batch in gate.batches] == [0, 40]


def test_a_full_queue_loses_whole_runs_and_says_so(make_sampler, path, caplog):
    sampler = make_sampler(gate := Gate(), max_queued=10)
    for name in "ab":
        sampler.add(name, logged(name))
    advance(sampler, ["a"], range(8))
    advance(sampler, ["b"], range(8))
    gate.opened.set()
    assert (sampler.finish("a"), sampler.finish("b"), sampler.telemetry.lost) == (0, 8, 8)
    assert caplog.text.count("is full") == 1


def test_closing_writes_what_is_queued_and_later_records_are_lost(sampler, path):
    sampler.add("a", logged("x"))
    advance(sampler, ["a"], range(2))
    sampler.telemetry.close()
    assert len(read_jsonl(path)[0]) == 2
    advance(sampler, ["a"], [2])
    assert sampler.finish("a") == 3


def test_what_a_blocked_sink_holds_up_at_closing_is_counted(make_sampler):
    sampler = make_sampler(gate := Gate(), deadline=0.05)
    sampler.add("a", logged("x"))
    advance(sampler, ["a"], range(2))
    sampler.telemetry.close()
    gate.opened.set()
    assert sampler.telemetry.lost == 2


def test_dropped_telemetry_closes_its_sinks():
    Telemetry(gate := Gate(), deadline=30)
    gc.collect()
    assert gate.closed


def test_mistakes_in_setting_up_are_named():
    with pytest.raises(TypeError, match="must be a Telemetry"):
        Sampler(VOCAB, telemetry=Gate())
    with pytest.raises(TypeError, match="one or more sinks"):
        Telemetry([Gate()])
    with pytest.raises(ValueError, match="deadline: must be above 0"):
        Telemetry(Gate(), deadline=float("nan"))
