"""`observe_token`, and the records and stops that it leaves."""

import dataclasses
import math
import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from logitsmith import InvalidRequest, Processor, SamplingParams, TokenDetail
from logitsmith.contracts.records import Records, RecordStore, pack
from tests.kernels import reference
from tests.kernels.harness import TARGETS
from tests.records.parts import SIZE, Cooler, Recorder, logits_after, output_of, run, sampler_with

COOLED = SamplingParams(seed=3, processors={"cooler": {}})


def keeping(value_at):
    class Keeper(Processor):
        name = "keeper"

        def observe_token(self, history, token):
            token.keep(value_at(history))

    return Keeper


def solo(steps, params=COOLED):
    sampler = sampler_with()
    sampler.add("a", params)
    run(sampler, "a", steps)
    return sampler.snapshot("a")


def same(first, second):
    return (first.output_ids, first.records) == (second.output_ids, second.records)


@pytest.mark.parametrize("target", TARGETS, ids=str)
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"temperature": 0},
        {"temperature": 0.6, "top_p": 0.7, "logit_bias": {5: 6}, "logprobs": 1, "logprobs_mode": "temperature"},
        {"temperature": 3, "temperature_last": True, "min_p": 0.1, "logprobs": 9, "logprobs_mode": "processed"},
    ],
)
def test_a_token_is_described_exactly_and_the_reply_is_as_without_the_observer(target, fields):
    sampler, logits = target.sampler(SIZE, processors=[Recorder]), logits_after([])
    plain = SamplingParams(seed=1, **fields)
    sampler.add("observed", plain.replace(processors={"recorder": {}}))
    sampler.add("plain", plain)
    step = sampler.step(logits.expand(2, -1).to(target.device), ["observed", "plain"])
    observed, unobserved = (dataclasses.asdict(step.detail(row)) for row in range(2))
    assert observed.pop("top") == pytest.approx(unobserved.pop("top"), abs=1e-5)
    assert observed.pop("notes") == unobserved.pop("notes")
    assert observed == pytest.approx(unobserved, abs=1e-5)

    [record] = sampler.snapshot("observed").records["recorder"]
    expected, token = reference.expect(logits.numpy(), plain), step.detail(0).token_id
    raw = expected.raw
    assert dict(record.pop("top")) == pytest.approx({each: raw.logprobs[each] for each in raw.order[:3]}, abs=1e-5)
    wanted = {"logprob": raw.logprobs[token], "entropy": raw.entropy, "log_z": raw.log_z, "token_id": token}
    assert record == pytest.approx({**wanted, "sampled_logprob": expected.final.logprobs[token], "length": 0}, abs=1e-5)


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_raw_values_take_no_second_pass_and_reach_only_a_reply_that_asks(target, monkeypatch):
    class Raw(Processor):
        name = "raw"

        def observe_token(self, history, token):
            token.keep([token.logprob, token.entropy, token.log_z])

    sampler, logits = target.sampler(SIZE, processors=[Raw]), logits_after([])
    plain = SamplingParams(seed=1, temperature=0.6, top_p=0.7, logit_bias={5: 6})
    for stats in (False, True):
        sampler.add(stats, plain.replace(stats=stats, processors={"raw": {}}))
    backend, passes = sampler._pipeline._backend, []
    sample = backend.sample
    monkeypatch.setattr(backend, "sample", lambda *arguments: passes.append(1) or sample(*arguments))
    step = sampler.step(logits.expand(2, -1).to(target.device), [False, True])
    assert len(passes) == 1
    for column in (step.logits, step.entropy, step.log_z, step.log_z_temperature):
        assert column.isnan().tolist() == [True, False]
    raw, token = reference.expect(logits.numpy(), plain).raw, step.detail(1).token_id
    assert step.detail(0) == TokenDetail(token)
    for stats in (False, True):
        [record] = sampler.snapshot(stats).records["raw"]
        assert record == pytest.approx([raw.logprobs[token], raw.entropy, raw.log_z], abs=1e-5)


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_every_back_end_gives_the_same_tokens_beside_a_plain_request(target):
    sampler = target.sampler(SIZE, processors=[Cooler])
    sampler.add("a", COOLED)
    sampler.add("b", SamplingParams(presence_penalty=1))
    for _ in range(5):
        sampler.step(logits_after(output_of(sampler, "a")).expand(2, -1).to(target.device), ["b", "a"])
    assert output_of(sampler, "a") == solo(5).output_ids.tolist()


def test_records_change_the_tokens_so_the_other_tests_can_fail():
    sampler = sampler_with()
    sampler.add("a", COOLED, output_ids=solo(6).output_ids)
    assert sampler.snapshot("a").records == {"cooler": [None] * 6}
    assert run(sampler, "a", 14) != solo(20).output_ids.tolist()


def test_a_rewind_cuts_the_records():
    sampler = sampler_with()
    sampler.add("a", COOLED)
    run(sampler, "a", 9)
    sampler.rewind("a", 4)
    assert same(sampler.snapshot("a"), solo(5))
    sampler.sync("a", output_of(sampler, "a")[:3])
    run(sampler, "a", 9)
    assert same(sampler.snapshot("a"), solo(12))


def test_a_pickled_snapshot_carries_them_and_forks_do_not_share_them():
    saved, sampler = pickle.loads(pickle.dumps(solo(6))), sampler_with()
    sampler.restore("same", saved)
    sampler.restore("fork", saved, seed=99)
    run(sampler, "fork", 6), run(sampler, "same", 6)
    assert same(sampler.snapshot("same"), solo(12)) and same(saved, solo(6))
    assert sampler.snapshot("fork").records["cooler"][:6] == saved.records["cooler"]
    assert output_of(sampler, "fork") != output_of(sampler, "same")


def test_a_snapshot_restored_with_other_tokens_keeps_the_records_of_the_common_start():
    saved, sampler = solo(6), sampler_with()
    other = [*saved.output_ids[:3], (saved.output_ids[3] + 1) % SIZE, *saved.output_ids[4:]]
    sampler.restore("a", dataclasses.replace(saved, output_ids=other))
    assert sampler.snapshot("a").records["cooler"] == [*saved.records["cooler"][:3], None, None, None]


def test_a_stored_snapshot_of_version_2_is_read():
    saved = pickle.loads((Path(__file__).parents[1] / "surface/samples/snapshot-v2.pickle").read_bytes())
    sampler = sampler_with()
    sampler.restore("a", saved)
    sampler.commit(["a"], saved.uncommitted_ids)
    assert output_of(sampler, "a") == [7, 8, 8, 9] and sampler.stop_reason("a") == "repetition_detected"
    records = sampler.snapshot("a").records
    assert records["mirostat"] == [10.5, 11, 11.5, 12]
    assert [record["token_id"] for record in records["recorder"]] == [7, 8, 8, 9]


@pytest.mark.parametrize("how", ["commit", "sync", "process", "snapshot between"])
def test_committing_what_the_last_uncommitted_step_drew_counts_as_seen(how):
    sampler = sampler_with()
    sampler.add("a", COOLED)
    for _ in range(8):
        output = output_of(sampler, "a")
        sampler.step(torch.randn(1, SIZE), ["a"], commit=False)  # a sample that is thrown away
        if how == "process":
            processed = sampler.process(logits_after(output)[None], ["a"])
            [[_, token]] = processed.logits.isfinite().nonzero().tolist()
            assert processed.drawn_rows == [0]
        else:
            token = int(sampler.step(logits_after(output)[None], ["a"], commit=False).token_ids)
        if how == "snapshot between":
            saved, sampler = pickle.loads(pickle.dumps(sampler.snapshot("a"))), sampler_with()
            sampler.restore("a", saved)
        sampler.commit(["a"], [token]) if how == "commit" else sampler.sync("a", [*output, token])
    assert same(sampler.snapshot("a"), solo(8))


def test_another_token_than_the_one_drawn_has_no_record():
    sampler = sampler_with()
    sampler.add("a", COOLED)
    run(sampler, "a", 2)
    drawn = int(sampler.step(logits_after([1])[None], ["a"], commit=False).token_ids)
    sampler.commit(["a"], [[(drawn + 1) % SIZE, drawn]])
    assert sampler.snapshot("a").records["cooler"] == [*solo(2).records["cooler"], None, None]


@pytest.mark.parametrize("call", ["step", "process"])
@pytest.mark.parametrize("right", [0, 1, 3])
def test_drafts_give_the_tokens_and_records_of_an_ordinary_run(call, right):
    wanted, sampler = solo(20), sampler_with()
    sampler.add("a", COOLED)
    sampler.add("other", COOLED)
    while len(output := output_of(sampler, "a")) < 12:
        true = wanted.output_ids[len(output) : len(output) + 3].tolist()
        drafts = [token if depth < right else (token + 1) % SIZE for depth, token in enumerate(true)]
        logits = torch.stack([logits_after([]), *(logits_after(output + drafts[:depth]) for depth in range(4))])
        result = getattr(sampler, call)(logits, ["other", "a"], drafts={"a": drafts})
        tokens = result.token_ids if call == "step" else result.logits.argmax(1)
        assert output_of(sampler, "a") == output
        sampler.commit(["a"], [tokens[1 : right + 2].tolist()])
    assert same(sampler.snapshot("a"), solo(12))


def test_a_host_that_accepts_an_undrawn_draft_gets_the_records_of_an_ordinary_run():
    sampler = sampler_with()
    sampler.add("a", COOLED)
    undrawn = (int(sampler.step(logits_after([])[None], ["a"], commit=False).token_ids) + 1) % SIZE
    sampler.restore("b", sampler.snapshot("a"))
    sampler.commit(["b"], [undrawn])
    output = run(sampler, "b", 2)
    sampler.step(torch.stack([logits_after(output[:depth]) for depth in range(3)]), ["a"], drafts={"a": output[:2]})
    assert len(sampler.snapshot("a").uncommitted_ids) == 1
    sampler.commit(["a"], [output])
    records = sampler.snapshot("a").records["cooler"]
    assert records == sampler.snapshot("b").records["cooler"] and records[0] is None and records[2] > 0


def test_records_as_floats_have_nan_where_none_was_kept():
    sampler = sampler_with()
    sampler.add("a", COOLED, output_ids=[1])
    run(sampler, "a", 2)
    sampler.commit(["a"], [1])
    records = sampler.snapshot("a").records["cooler"]
    np.testing.assert_array_equal(np.asarray(records, float), [np.nan, records[1], records[2], np.nan])


def test_the_likeliest_tokens_cannot_be_had_without_the_raw_values():
    class Blind(Recorder):
        name, observes_raw = "blind", False

    with pytest.raises(InvalidRequest, match="observed_top must be 0 when observes_raw is False"):
        sampler_with(Blind).add("a", SamplingParams(processors={"blind": {}}))


def test_probabilities_after_a_draft_rest_on_its_record():
    sampler, [first] = sampler_with(), solo(1).output_ids
    sampler.add("a", COOLED)
    sampler.restore("b", solo(1))
    logits = torch.stack([logits_after([]), logits_after([first])])
    with_draft = sampler.probabilities(logits, ["a"], drafts={"a": [first]})
    assert torch.equal(with_draft[1:], sampler.probabilities(logits[1:], ["b"]))


def test_a_stop_is_reported_kept_and_undone():
    sampler, params = sampler_with(), SamplingParams(seed=3, processors={"cooler": {"stop_at": 3}})
    sampler.add("a", params)
    sampler.add("plain")
    logits = logits_after(run(sampler, "a", 2)).expand(2, -1)
    assert sampler.step(logits, ["plain", "a"], commit=False).stopped == {"a": "long enough"}
    assert sampler.stop_reason("a") is None
    step = sampler.step(logits, ["plain", "a"])
    assert (step.stopped, step.row_stops) == ({"a": "long enough"}, {1: "long enough"})
    assert sampler.step(logits, ["plain", "a"]).stopped == {}  # the sampler itself ends nothing
    sampler.restore("b", pickle.loads(pickle.dumps(sampler.snapshot("a"))))
    sampler.rewind("a", 2)
    assert [sampler.stop_reason(each) for each in ("a", "b", "plain")] == [None, "long enough", None]


def test_a_stop_counts_only_after_drafts_that_matched():
    sampler, true = sampler_with(), solo(2).output_ids.tolist()
    sampler.add("a", SamplingParams(seed=3, processors={"cooler": {"stop_at": 3}}))
    logits = torch.stack([logits_after(true[:depth]) for depth in range(3)])
    assert sampler.step(logits, ["a"], drafts={"a": true}).row_stops == {2: "long enough"}
    assert sampler.process(logits, ["a"], {"a": true}).row_stops == {2: "long enough"}
    assert sampler.step(logits, ["a"], drafts={"a": [(true[0] + 1) % SIZE, true[1]]}).stopped == {}


@pytest.mark.parametrize(("min_tokens", "reason"), [(3, "long enough"), (4, None)])
def test_min_tokens_holds_back_a_stop(min_tokens, reason):
    sampler = sampler_with()
    sampler.add("a", SamplingParams(min_tokens=min_tokens, processors={"cooler": {"stop_at": 3}}))
    run(sampler, "a", 3)
    assert sampler.stop_reason("a") == reason


@pytest.mark.parametrize("target", TARGETS, ids=str)
@pytest.mark.parametrize(
    ("record", "cause"),
    [("x" * 2000, "at most 1,024 bytes"), (math.nan, "no NaN"), (object(), "JSON"), (10**2000, "at most 1,024")],
    ids=["long", "nan", "object", "huge"],
)
def test_a_bad_record_fails_only_its_own_request(target, record, cause):
    sampler = target.sampler(SIZE, processors=[keeping(lambda _: record), Cooler])
    sampler.add("bad", SamplingParams(processors={"keeper": {}}))
    sampler.add("good", COOLED)
    logits = logits_after([]).expand(2, -1).to(target.device)
    processed = sampler.process(logits, ["bad", "good"])
    assert list(processed.row_errors) == [0] and not processed.logits[0].isfinite().any()
    step = sampler.step(logits, ["bad", "good"])
    assert step.token_ids.tolist() == [-1, *solo(1).output_ids]
    assert list(step.errors) == ["bad"] and "'keeper'" in step.errors["bad"] and cause in step.errors["bad"]
    assert output_of(sampler, "bad") == []


def test_a_record_is_a_copy_and_arrays_become_numbers():
    shared = []
    values = [shared, np.float32(0.5), torch.tensor(2), True, None, 2**70]
    sampler = sampler_with(keeping(lambda history: values[len(history.output_ids)]))
    sampler.add("a", SamplingParams(processors={"keeper": {}}))
    run(sampler, "a", len(values))
    shared.append(1)
    records = sampler.snapshot("a").records["keeper"]
    records[0].append(2)
    assert repr(records) == repr([[], 0.5, 2, True, None, 2**70])


def test_a_number_takes_a_few_bytes():
    store = RecordStore()
    tracemalloc.start()
    for position in range(10_000):
        store.put(position, position / 7 if position % 2 else position)
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size < 11 * 10_000


VALUES = st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | st.lists(st.text(max_size=2), max_size=2)


@given(st.lists(st.tuples(VALUES, st.sampled_from([0, 0, 0, 1, 3]))), st.slices(12))
def test_the_store_reads_as_a_list(changes, part):
    store, plain = RecordStore(), []
    for value, dropped in changes:
        if value is not None:
            store.put(len(plain), pack(value))
        plain.append(value)
        del plain[max(len(plain) - dropped, 0) :]
        store.cut(len(plain))
    records = Records(store, plain)
    assert repr(records) == repr(list(records)) == repr(plain) and records[part] == plain[part]
    assert store.last() == next((value for value in reversed(plain) if value is not None), None)
    assert len(store.texts) == sum(isinstance(pack(value), str) for value in plain)


def test_an_interrupted_sync_puts_the_records_back():
    class Interrupted(Processor):
        name = "interrupted"

        def accept(self, token_id):
            if token_id == SIZE - 1:
                raise KeyboardInterrupt

    sampler = sampler_with(Interrupted)
    sampler.add("a", SamplingParams(seed=3, processors={"cooler": {}, "interrupted": {}}))
    with pytest.raises(KeyboardInterrupt):
        sampler.sync("a", [*run(sampler, "a", 6)[:2], SIZE - 1])
    assert same(sampler.snapshot("a"), solo(6))


def test_bad_declarations_and_reasons_name_their_cause():
    class Greedy(Recorder):
        name, observed_top = "greedy", 10**6

    class Rude(Processor):
        name = "rude"

        def observe_token(self, history, token):
            token.stop("\x1b[2J")

    sampler = sampler_with(Greedy, Rude)
    with pytest.raises(InvalidRequest, match="observed_top must be from 0 to 1024"):
        sampler.add("a", SamplingParams(processors={"greedy": {}}))
    sampler.add("a", SamplingParams(processors={"rude": {}}))
    assert "printable" in sampler.step(torch.zeros(1, SIZE), ["a"]).errors["a"]


def test_a_users_processor_may_have_the_name_of_a_newer_built_in():
    sampler = sampler_with(type("Own", (Cooler,), {"name": "mirostat"}))
    sampler.add("own", SamplingParams(seed=3, processors={"mirostat": {}}))
    assert run(sampler, "own", 4) == solo(4).output_ids.tolist()
    with pytest.raises(InvalidRequest, match="same name"):
        sampler.add("both", SamplingParams(mirostat=2, processors={"mirostat": {}}))
