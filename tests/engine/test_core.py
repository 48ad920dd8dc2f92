"""The step loop, driven as a server drives it."""

import math
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from logitsmith import LLM, InvalidRequest, Processor, SamplingParams
from logitsmith.engine.results import add_delta, empty_result
from tests.engine.tiny import counting_passes, drain, random_prompts
from tests.leaks import assert_idle

ENDLESS = SamplingParams(ignore_eos=True)


def submit(engine, prompt, params):
    request = engine.request(prompt, params)
    engine.submit(request)
    return request


def tokens_of(result):
    return [choice.token_ids for choice in result.choices]


@pytest.fixture(scope="module")
def cramped(folder):
    return LLM(folder, max_batch_size=4, kv_cache_tokens=96, prefill_tokens=16)


ARRIVALS = st.tuples(st.sampled_from([1, 29, 31, 32, 60]), st.integers(0, 7), st.integers(1, 2), st.integers(0, 2))


@settings(max_examples=20)
@given(st.lists(st.tuples(ARRIVALS, st.none() | st.integers(0, 7)), min_size=3, max_size=8))
def test_under_churn_every_request_equals_its_solo_run(cramped, events):
    engine, requests, deltas = cramped._engine, [], []
    for seed, ((length, max_tokens, n, steps), victim) in enumerate(events):
        fields = {"repetition_penalty": 1.3, "top_k": 20, "prompt_logprobs": 0 if seed % 2 else None}
        params = SamplingParams(seed=seed, max_tokens=max_tokens, n=n, **fields)
        requests.append(submit(engine, random_prompts(length)[0], params))
        for _ in range(steps):
            deltas += engine.step()
        if victim is not None and victim < len(requests):
            deltas += engine.abort(requests[victim].id)
    deltas += drain(engine)
    assert_idle(engine)
    assert sum(bool(delta.finish_reason) for delta in deltas) == sum(request.params.n for request in requests)
    for request in requests:
        result, (solo,) = empty_result(request), cramped.generate(request.prompt_ids, request.params)
        for delta in deltas:
            if delta.request_id == request.id:
                add_delta(result, delta)
        for choice, whole in zip(result.choices, tokens_of(solo), strict=True):
            assert choice.token_ids == (whole[: len(choice.token_ids)] if choice.finish_reason == "abort" else whole)


def test_a_request_joins_a_running_batch_and_its_prefill_does_not_stall_the_stream(make_llm):
    engine = make_llm(prefill_tokens=10)._engine
    stream = submit(engine, "a", ENDLESS)
    engine.step()
    long = submit(engine, [1] * 35, SamplingParams(max_tokens=1))
    served = [[delta.request_id for delta in engine.step()] for _ in range(5)]
    assert served == [[stream.id]] * 3 + [[stream.id, long.id], [stream.id]]
    assert [delta.finish_reason for delta in engine.abort(stream.id)] == ["abort"]
    assert engine.abort(stream.id) == engine.abort("unknown") == []


@pytest.mark.parametrize("prefix_cache", [False, True])
@pytest.mark.parametrize(
    ("length", "max_tokens", "options", "again"),
    [
        (70, 6, {}, 0),
        (3, 6, {}, 0),
        (65, 6, {"prefill_tokens": 8}, 0),  # a chunk of one token, and a block that is only begun
        (70, 1, {}, 0),  # the reader ends with its first token
        (70, 6, {"max_batch_size": 2}, 1),  # later choices need the prompt's last logits again
        (60, 9, {"kv_cache_tokens": 256}, None),  # preempted choices come back
    ],
)
def test_choices_read_each_distinct_token_once(make_llm, prefix_cache, length, max_tokens, options, again):
    llm, (prompt,) = make_llm(speculation=False, prefix_cache=prefix_cache, **options), random_prompts(length)
    params = ENDLESS.replace(n=4, seed=1, max_tokens=max_tokens, logprobs=0)
    llm._engine._scheduler.blocks.cache._pool.fill_(math.nan)
    with counting_passes(llm) as sizes:
        (shared,) = llm.generate(prompt, params)
    starts = {tuple(choice.token_ids[:count]) for choice in shared.choices for count in range(1, max_tokens)}
    assert llm._engine.counts().preemptions if again is None else sum(sizes) == length + len(starts) + again
    for choice in shared.choices:
        scoring = SamplingParams(max_tokens=0, prompt_logprobs=0)
        alone = make_llm().generate(prompt + choice.token_ids, scoring)[0].prompt_details[length:]
        assert [d.logprob for d in choice.details] == pytest.approx([d.logprob for d in alone], abs=1e-4)


def test_counts_and_the_idle_check(make_llm):
    engine = make_llm(max_batch_size=2, kv_cache_tokens=128)._engine
    request = submit(engine, "abc", ENDLESS.replace(n=3))
    assert engine.counts().waiting == 3
    engine.step()
    counts = engine.counts()
    assert (counts.running, counts.waiting, counts.cache_usage) == (2, 1, 0.5)
    assert (counts.prompt_tokens, counts.generated_tokens) == (3, 2)
    with pytest.raises(AssertionError, match="running=2"):
        assert_idle(engine)
    with pytest.raises(ValueError, match="already in the engine"):
        engine.submit(request)
    assert len(engine.abort(request.id)) == 3


def test_golden_tokens_survive_chunked_prefill_and_preemption(make_llm):
    llm = make_llm(kv_cache_tokens=96, prefill_tokens=24)
    golden = SamplingParams(max_tokens=3, extra_args={"golden_token_injector": {"expected_token_ids": [1, 2, 3]}})
    _, result = llm.generate([[5] * 10, [6] * 64], [ENDLESS.replace(max_tokens=5), golden])
    assert tokens_of(result) == [[1, 2, 3]]
    assert llm._engine.counts().preemptions == 1


def test_others_keep_streaming_while_a_request_is_prepared(make_llm):
    release = threading.Event()

    class Slow(Processor):
        name = "slow"

        @classmethod
        def prepare(cls, config, vocabulary):
            release.wait(30)

        def edit(self, history, edits):
            edits.force(7)

    engine = make_llm([Slow])._engine
    slow = submit(engine, "a", SamplingParams(max_tokens=1, processors={"slow": {}}))
    plain = submit(engine, "a", ENDLESS.replace(max_tokens=4))
    assert [delta.request_id for _ in range(6) for delta in engine.step()] == [plain.id] * 4
    cancelled = submit(engine, "b", slow.params)
    cancelled.ready.cancel()
    assert [(delta.request_id, delta.finish_reason) for delta in engine.step()] == [(cancelled.id, "abort")]
    release.set()
    assert [(delta.request_id, delta.token_ids) for delta in drain(engine)] == [(slow.id, [7])]


@pytest.mark.parametrize("stage", ["prepare", "__init__"])
def test_a_late_refusal_ends_all_choices_of_that_request_alone(make_llm, stage):
    def refuse(*arguments):
        raise ValueError("not today")

    method = classmethod(refuse) if stage == "prepare" else refuse
    broken = type("Broken", (Processor,), {"name": "broken", "edit": lambda *arguments: None, stage: method})
    llm = make_llm([broken], max_batch_size=2)
    deltas = list(
        llm.stream(["a", "b"], [SamplingParams(n=3, processors={"broken": {}}), ENDLESS.replace(max_tokens=2)])
    )
    failed = [delta for delta in deltas if delta.request_id == 0]
    assert [(delta.index, delta.finish_reason) for delta in failed] == [(index, "error") for index in range(3)]
    assert all("not today" in delta.error and isinstance(delta.refusal, InvalidRequest) for delta in failed)
    assert [delta.finish_reason for delta in deltas if delta.request_id == 1] == [None, "length"]


def test_a_row_with_no_token_left_fails_alone(llm):
    plain = ENDLESS.replace(max_tokens=4, seed=1)
    stuck, healthy = llm.generate(["a", "b"], [SamplingParams(allowed_token_ids=[2], bad_words_ids=[[2, 2]]), plain])
    assert (stuck.choices[0].token_ids, stuck.choices[0].finish_reason) == ([2], "error")
    assert stuck.choices[0].error
    assert healthy == llm.generate("b", plain)[0]
