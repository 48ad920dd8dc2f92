"""What any host needs of the sampler: `process`, `sync`, `snapshot`, `restore`, `warm_up` and `row_errors`."""

import gc
import pickle
import subprocess
import sys
import weakref
from array import array
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from logitsmith import ByteTokenizer, InvalidRequest, Processor, Sampler, SamplingParams
from logitsmith.batch import BatchProcessor, RowTracker
from tests.leaks import live_slots
from tests.testing.specimens import Sharpen

SIZE = 40
ROW = torch.randn(1, SIZE, generator=torch.Generator().manual_seed(0))
FLAT = torch.zeros(1, SIZE)


class Summer(Processor):
    """Favours a token that depends on all that it has accepted, notes its first random number, and refuses 13."""

    name = "summer"

    def __init__(self):
        self.tokens = []

    def edit(self, history, edits):
        edits.bias({sum(self.tokens) % SIZE: 1 + history.random()})
        edits.ban(13)
        self.note(history.random(0))

    def accept(self, token_id):
        if token_id == 13:
            raise ValueError("unlucky")
        self.tokens.append(token_id)


BUSY = SamplingParams(frequency_penalty=1, penalty_last_n=4, no_repeat_ngram_size=3, processors={"summer": {}})


@pytest.fixture(params=["cpu", "portable"])
def new(request):
    return lambda **options: Sampler(SIZE, processors=[Summer, Sharpen], backend=request.param, **options)


def started(params=BUSY, **tokens):
    sampler = Sampler(SIZE, processors=[Summer])
    sampler.add("a", params, **tokens)
    return sampler


def run(sampler, name, count):
    return [sampler.step(FLAT, [name]).token_ids.item() for _ in range(count)]


def first_random(sampler, name):
    return sampler.step(FLAT, [name], commit=False).detail(0).notes["summer"]


def test_process_stops_before_the_temperature_and_commits_nothing(new):
    sampler, logits = new(), ROW.bfloat16()
    params = SamplingParams(temperature=0.5, top_k=2, logit_bias={1: 3}, presence_penalty=2, bad_words_ids=[[0]])
    sampler.add("a", params, output_ids=[2])
    wanted = logits.float()
    wanted[0, :3] += torch.tensor([-torch.inf, 3, -2])
    for _ in range(2):
        out = sampler.process(logits, ["a"])
        assert torch.equal(out.logits, wanted) and out.row_errors == {}
    assert torch.equal(logits, ROW.bfloat16()) and list(sampler.snapshot("a").output_ids) == [2]


def test_a_processor_that_runs_after_the_temperature_is_only_in_the_final_logits(new):
    sampler, params = new(), SamplingParams(temperature=0.5, processors={"sharpen": {}})
    sampler.add("a", params)
    assert sampler.has_processor_after_temperature(params) and not sampler.has_processor_after_temperature(BUSY)
    assert torch.equal(sampler.process(ROW, ["a"]).logits, ROW)
    torch.testing.assert_close(sampler.process(ROW, ["a"], final=True).logits, (ROW * 4).log_softmax(1))


def test_row_errors_name_the_rows_after_a_refused_draft_and_fail_no_request(new):
    sampler = new()
    sampler.add("a", BUSY)
    sampler.add("b")
    logits, drafts = torch.cat([ROW.repeat(4, 1), ROW * np.nan]), {"a": [1, 13, 2]}
    wanted = dict.fromkeys([2, 3], "processor 'summer' failed: ValueError: unlucky")
    wanted[4] = "the logits hold NaN or plus infinity"
    out = sampler.process(logits, ["a", "b"], drafts=drafts)
    assert out.row_errors == sampler.step(logits, ["a", "b"], drafts=drafts, commit=False).row_errors == wanted
    assert out.logits.isneginf().all(1).tolist() == [False, False, True, True, True]
    assert not sampler.step(ROW.repeat(2, 1), ["a", "b"]).errors


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.integers(0, 6), st.lists(st.integers(10, 14), max_size=4), st.booleans()), max_size=8),
    st.sampled_from([lambda ids: ids, tuple, np.array, lambda ids: array("i", ids)]),
)
def test_sync_leaves_what_a_fresh_add_of_that_output_gives(changes, form):
    params, output = BUSY.replace(seed=1), []
    sampler = started(params, prompt_ids=[10, 11])
    for dropped, added, steps in changes:
        output[max(len(output) - dropped, 0) :] = added  # in place, as a host's own list changes
        cause = sampler.sync("a", form(output))
        assert cause == ("processor 'summer' failed: ValueError: unlucky" if 13 in output else None)
        if not cause:
            fresh = started(params, prompt_ids=[10, 11], output_ids=output)
            assert torch.equal(sampler.process(ROW, ["a"]).logits, fresh.process(ROW, ["a"]).logits)
            assert run(sampler, "a", steps) == run(fresh, "a", steps)
    assert live_slots(sampler) <= 1


def test_sync_replays_nothing_that_it_keeps(monkeypatch):
    sampler = started(output_ids=[1, 2, 3])
    monkeypatch.setattr(Summer, "__init__", None)
    assert [sampler.sync("a", output) for output in ([1, 2, 3], [1, 2, 3, 4, 5])] == [None, None]


def test_sync_does_not_read_the_unchanged_tokens():
    sampler = started(output_ids=[1, 2, 3, 4])
    sampler.sync("a", [-1, -1, 3, 5, 6], unchanged=2)
    assert list(sampler.snapshot("a").output_ids) == [1, 2, 3, 5, 6]
    for output, unchanged in [([1], 2), ([1] * 9, 6), ([1], -1)]:
        with pytest.raises(ValueError, match="unchanged must be from 0 to the shorter"):
            sampler.sync("a", output, unchanged=unchanged)


@pytest.mark.parametrize("output", [[1, 5, -1], [1, SIZE], [1.5], [[1]], "ab", None])
def test_sync_refuses_bad_tokens_and_changes_nothing(output):
    sampler = started(output_ids=[1, 2])
    with pytest.raises(InvalidRequest, match="output_ids: must be token ids"):
        sampler.sync("a", output)
    assert list(sampler.snapshot("a").output_ids) == [1, 2]


def test_a_batch_processor_sees_the_parameters_of_a_sequence_that_sync_has_revived():
    class Boost(BatchProcessor):
        def __init__(self, *_):
            self.tracker = RowTracker(lambda params, *_: params.seed)

        def is_argmax_invariant(self):
            return False

        def update_state(self, batch_update):
            self.tracker.update(batch_update)

        def apply(self, logits):
            for row, seed in self.tracker.rows.items():
                logits[row, seed] += 99
            return logits

    sampler = Sampler(SIZE, processors=[Summer, Boost])
    sampler.add("a", BUSY.replace(seed=7))
    assert sampler.sync("a", [13]) and run(sampler, "a", 1) == [-1]
    assert not sampler.sync("a", []) and run(sampler, "a", 1) == [7]


def test_an_unseeded_sequence_goes_on_the_same_in_another_sampler(new):
    sampler, other = new(), new()
    sampler.add("a", BUSY, prompt_ids=[3, 4], choice=2)
    run(sampler, "a", 5)
    saved = sampler.snapshot("a")
    later = run(sampler, "a", 12)
    other.restore("b", pickle.loads(pickle.dumps(saved)))
    sampler.restore("b", saved)
    assert run(other, "b", 12) == run(sampler, "b", 12) == later


def test_a_fork_with_a_new_seed_shares_the_past_and_not_the_future():
    sampler = started(BUSY.replace(seed=1))
    run(sampler, "a", 3)
    for name, seed in [("b", 2), ("c", 2), ("d", 3)]:
        sampler.restore(name, sampler.snapshot("a"), seed=seed)
    assert len({first_random(sampler, name) for name in "abcd"}) == 1
    a, b, c, d = (tuple(run(sampler, name, 10)) for name in "abcd")
    assert b == c and len({a, b, d}) == 3


def test_each_position_keeps_its_seed_through_rewinds_drafts_and_snapshots(new):
    sampler = new()
    sampler.add("a", SamplingParams(seed=1))
    first = run(sampler, "a", 8)
    sampler.rewind("a", 4, seed=2)
    output = first[:4] + run(sampler, "a", 4)
    assert output != first
    sampler.rewind("a", 6)
    sampler.restore("b", sampler.snapshot("a"))
    assert sampler.step(FLAT.repeat(6, 1), ["a"], drafts={"a": output[2:-1]}).token_ids.tolist() == output[2:]
    assert run(sampler, "a", 6) == run(sampler, "b", 6) == output[2:]


def test_a_new_seed_leaves_a_processors_earlier_random_numbers():
    sampler = started(output_ids=[1, 2])
    before = first_random(sampler, "a")
    sampler.rewind("a", 1, seed=2)
    assert first_random(sampler, "a") == before
    sampler.rewind("a", 1, seed=2)
    assert first_random(sampler, "a") != before


def test_every_kind_of_parameter_survives_pickling():
    fields = {"logit_bias": {3: 1.5}, "structured_outputs": {"json": {"type": "integer"}}, "stop": "a", "top_p": 0.5}
    saved = started(SamplingParams()).snapshot("a")
    vars(saved)["params"] = SamplingParams(**fields, extra_args={"x": [1]}, thinking_end=[[1, 2], "b"])
    assert pickle.loads(pickle.dumps(saved)) == saved


def test_a_stored_snapshot_opens():
    saved = pickle.loads((Path(__file__).parents[1] / "surface/samples/snapshot-v1.pickle").read_bytes())
    sampler = Sampler(SIZE)
    sampler.restore("a", saved)
    assert saved.params == SamplingParams(top_p=0.9, logit_bias={3: 1.5}) and sampler.snapshot("a") == saved
    assert (list(saved.prompt_ids), list(saved.output_ids), saved.choice) == ([5, 6], [7, 8, 9], 1)


def test_a_snapshot_that_does_not_fit_is_refused_and_leaves_nothing():
    saved = started(output_ids=[SIZE - 1]).snapshot("a")
    for sampler, message in [
        (Sampler(SIZE), "must name a registered processor"),
        (Sampler(5, processors=[Summer]), "output_ids"),
    ]:
        with pytest.raises(InvalidRequest, match=message):
            sampler.restore("b", saved)
        assert len(sampler) == live_slots(sampler) == 0
    with pytest.raises(ValueError, match="already in the sampler"):
        started().restore("a", saved)
    with pytest.raises(TypeError, match="snapshot returns, got dict"):
        started().restore("b", {})


def test_a_step_holds_no_sequence(new):
    sampler = new()
    sampler.add("a", BUSY)
    sequence = weakref.ref(sampler._sequences["a"])
    step = sampler.step(ROW * np.nan, ["a"])
    sampler.remove("a")
    gc.collect()
    assert sequence() is None and step.errors == {"a": "the logits hold NaN or plus infinity"}


def test_an_id_that_is_used_again_has_its_new_parameters(new):
    sampler = new()
    for token in (3, 4):
        sampler.add("a", SamplingParams(allowed_token_ids=[token]))
        assert run(sampler, "a", 2) == [token] * 2
        sampler.remove("a")
    with pytest.raises(ValueError, match="not in the sampler"):
        run(sampler, "a", 1)


def test_warm_up_uses_no_seed_and_leaves_no_sequence(new):
    warm, cold = new(seed=1), new(seed=1)
    warm.warm_up()
    assert len(warm) == 0
    for sampler in (warm, cold):
        sampler.add("a")
    assert run(warm, "a", 5) == run(cold, "a", 5)


def test_after_warm_up_a_step_loads_no_kernel_and_no_grammar_library():
    code = """
import sys, torch
from logitsmith import ByteTokenizer, Sampler, SamplingParams
sampler = Sampler(3, tokenizer=ByteTokenizer([b"a", b"b", b"c"]))
sampler.warm_up()
before = set(sys.modules)
sampler.add(0, SamplingParams(dry_multiplier=1, presence_penalty=1, structured_outputs={"regex": "a+"}))
assert sampler.step(torch.zeros(1, 3).half(), [0]).token_ids.item() == 0
print(*(name for name in set(sys.modules) - before if name.startswith(("logitsmith", "numba", "llguidance"))))
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "\n"


def test_a_vocabulary_that_llguidance_cannot_read_fails_only_grammars():
    sampler = Sampler(2, tokenizer=ByteTokenizer([b"a", b"b" * 2000]))
    sampler.warm_up()
    with pytest.raises(InvalidRequest, match="llguidance cannot read this vocabulary"):
        sampler.add(0, SamplingParams(structured_outputs={"regex": "a"}))
    sampler.add(0, SamplingParams(allowed_token_ids=[1]))
    assert sampler.step(torch.zeros(1, 2), [0]).token_ids.item() == 1


@pytest.mark.parametrize("ids", [(np.int64(1), (1, 0)), (torch.zeros(2), torch.zeros(2))], ids=["numpy", "torch"])
def test_rows_follow_ids_that_cannot_be_compared_with_each_other(ids):
    sampler = Sampler(SIZE)
    for token, request_id in enumerate(ids):
        sampler.add(request_id, SamplingParams(allowed_token_ids=[token]))
    assert [sampler.step(FLAT.repeat(2, 1), each).token_ids.tolist() for each in (ids, ids[::-1])] == [[0, 1], [1, 0]]


class Tagged(SamplingParams):
    tag: int = 0


def test_a_snapshot_keeps_the_class_of_its_parameters():
    assert pickle.loads(pickle.dumps(started(Tagged(tag=2)).snapshot("a"))).params == Tagged(tag=2)


@pytest.mark.parametrize("is_deferred", [False, True])
def test_a_rollback_that_raises_leaves_the_drafts_tokens_and_fails_the_next_step(is_deferred):
    class Stubborn(Summer):
        def rollback(self, count):
            raise ValueError("no way back")

    sampler = Sampler(SIZE, processors=[Stubborn])
    sampler.add("a", BUSY)
    sampler._state.mirror = Mock() if is_deferred else None
    assert not sampler.step(FLAT.repeat(2, 1), ["a"], drafts={"a": [1]}).errors
    assert "no way back" in sampler.step(FLAT, ["a"]).errors["a"]
