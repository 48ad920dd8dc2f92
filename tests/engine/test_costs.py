"""What a request can make large is paid for once, and groups of requests share the engine fairly."""

import dataclasses
import json
import pickle
import threading
import tracemalloc
from collections import Counter
from unittest import mock

import pytest
import torch

from logitsmith import InvalidRequest, Processor, Sampler, SamplingParams, TokenDetail
from logitsmith.contracts import Vocabulary
from logitsmith.engine import loop, runner
from logitsmith.params.turns import on_give_way
from logitsmith.sampler.admission.footprint import spelled_out
from logitsmith.text.stops import StopChecker
from tests.engine.tiny import VOCAB, drain, make_tokenizer, random_prompts

ENDLESS = SamplingParams(ignore_eos=True, seed=1)


def submit(engine, prompt, params, group=None, **changes):
    request = dataclasses.replace(engine.request(prompt, params, group=group), **changes)
    engine.submit(request)
    return request


def held_by(work):
    """What `work` returns, and the bytes that it leaves allocated."""
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


def tokens_by_choice(deltas, request):
    own = [delta for delta in deltas if delta.request_id == request.id]
    return [[t for delta in own if delta.index == index for t in delta.token_ids] for index in range(request.params.n)]


def test_stop_ids_cost_once_for_all_choices():
    vocabulary, params = Vocabulary(49_152), SamplingParams(stop_token_ids=range(3, 49_152))
    checkers, size = held_by(lambda: [StopChecker(params, vocabulary) for _ in range(1024)])
    assert size < 4 * 2**20
    checkers[0].push(7)
    assert [(checker.has_stopped, checker.stop_reason) for checker in checkers[:2]] == [(True, 7), (False, None)]


def test_a_waiting_choice_holds_no_copy_of_its_request(llm):
    engine, params = llm._engine, SamplingParams(n=256, stop_token_ids=range(3, VOCAB), stop=["a"], prompt_logprobs=5)
    requests = [engine.request(prompt, params) for prompt in random_prompts(*[250] * 4)]
    _, size = held_by(lambda: [engine.submit(request) for request in requests])
    assert size < 1024 * 700
    assert sum(len(engine.abort(request.id)) for request in requests) == 1024


def test_stop_strings_read_a_tokenizer_once_until_it_grows():
    tokenizer, params, size = make_tokenizer(), SamplingParams(stop="new"), VOCAB + 1
    StopChecker(params, Vocabulary(size, tokenizer=tokenizer))
    checker = StopChecker(params, later := Vocabulary(size, tokenizer=tokenizer))
    assert (checker.push(256), "token_bytes" in vars(later)) == ("hi", False)
    tokenizer.add_tokens(["new"])
    checker = StopChecker(params, Vocabulary(size, tokenizer=tokenizer))
    assert (checker.push(VOCAB), checker.stop_reason) == ("", "new")


@pytest.mark.parametrize("scored", [False, True])
def test_a_logprob_is_held_in_12_bytes_and_read_as_a_dict(scored):
    sampler, logits = Sampler(2000), torch.randn(64, 2000, generator=torch.Generator().manual_seed(0))
    for row in range(64):
        sampler.add(row, SamplingParams(logprobs=1024))
    step = sampler.step(logits, range(64))
    details, size = held_by(
        lambda: sampler.score(logits, [0] * 64, logprobs=1024) if scored else [step.detail(row) for row in range(64)]
    )
    assert size < 13 * 64 * 1024
    values, ids = logits[0].log_softmax(0).topk(1024)
    assert type(details[0].top) is dict and details[0].top is details[0].top
    assert (list(details[0].top), list(details[0].top.values())) == (ids.tolist(), pytest.approx(values.tolist()))
    assert TokenDetail(**dataclasses.asdict(details[1])) == dataclasses.replace(details[1])
    assert pickle.loads(pickle.dumps(details[2])).top == details[2].top


@pytest.mark.parametrize(("length", "max_tokens"), [(5, 0), (5, 2), (70, 0), (70, 2)])
def test_choices_score_their_prompt_once(make_llm, length, max_tokens):
    llm, (prompt,) = make_llm(max_batch_size=3, prefill_tokens=8), random_prompts(length)
    params, sampler = ENDLESS.replace(prompt_logprobs=2, max_tokens=max_tokens), llm._engine.sampler
    (alone,) = llm.generate(prompt, params)
    with mock.patch.object(sampler, "score", wraps=sampler.score) as score:
        firsts = [delta for delta in llm.stream(prompt, params.replace(n=5)) if delta.prompt_details]
    assert sum(len(call.args[1]) for call in score.call_args_list) == length - 1
    assert sorted(delta.index for delta in firsts) == list(range(5))
    expected = pytest.approx([detail.logprob for detail in alone.prompt_details[1:]], abs=1e-4)
    assert all([detail.logprob for detail in delta.prompt_details[1:]] == expected for delta in firsts)


def test_a_step_scores_a_bounded_number_of_logits(make_llm, monkeypatch):
    monkeypatch.setattr(runner, "_SCORED_LOGITS", 100 * VOCAB)
    llm = make_llm()
    with mock.patch.object(llm._engine.sampler, "score", wraps=llm._engine.sampler.score) as score:
        llm.generate([1] * 250, SamplingParams(max_tokens=0, prompt_logprobs=0))
    assert [len(call.args[1]) for call in score.call_args_list] == [100, 100, 49]


@pytest.mark.parametrize("full", [{"max_batch_size": 4}, {"kv_cache_tokens": 128}])
def test_a_new_group_gets_a_place_at_once_and_nobody_gets_other_tokens(make_llm, monkeypatch, full):
    monkeypatch.setattr(loop, "ADMISSION_SECONDS", 60)
    llm = make_llm(**full)
    engine, large = llm._engine, submit(llm._engine, "a", ENDLESS.replace(n=12, max_tokens=6), "large")
    deltas = engine.step()
    small = submit(engine, "b", ENDLESS.replace(max_tokens=2), "small")
    deltas += (joined := engine.step())
    assert Counter(delta.request_id for delta in joined) == {large.id: 3, small.id: 1}
    deltas += drain(engine)
    for request in (large, small):
        (solo,) = llm.generate(request.prompt_ids, request.params)
        assert tokens_by_choice(deltas, request) == [choice.token_ids for choice in solo.choices]


def test_groups_that_come_together_get_their_places_in_one_step(make_llm, monkeypatch):
    monkeypatch.setattr(loop, "ADMISSION_SECONDS", 60)
    engine = make_llm(max_batch_size=4)._engine
    submit(engine, "a", ENDLESS.replace(n=4, max_tokens=3), "large")
    engine.step()
    small = [submit(engine, "b", ENDLESS.replace(max_tokens=1), group) for group in range(3)]
    assert {delta.request_id for delta in engine.step()} > {request.id for request in small}
    drain(engine)


def test_a_short_prompt_does_not_wait_for_long_ones(make_llm):
    engine = make_llm(prefill_tokens=16)._engine
    for prompt in random_prompts(100, 100):
        submit(engine, prompt, ENDLESS.replace(max_tokens=1), "long")
    engine.step()
    short = submit(engine, [1] * 8, ENDLESS.replace(max_tokens=1), "short")
    assert [delta.request_id for delta in engine.step()] == [short.id]
    assert len(drain(engine)) == 2


def test_slow_admission_is_spread_over_steps(llm, monkeypatch):
    monkeypatch.setattr(loop, "ADMISSION_SECONDS", -1)
    submit(llm._engine, "a", ENDLESS.replace(n=3, max_tokens=3), "group")
    assert [len(llm._engine.step()) for _ in range(5)] == [1, 2, 3, 2, 1]


def test_slow_rows_take_turns(llm):
    engine = llm._engine
    slow = submit(engine, "a", ENDLESS.replace(n=3, max_tokens=2), is_slow=True)
    submit(engine, "b", ENDLESS.replace(max_tokens=6))
    steps = [engine.step() for _ in range(6)]
    assert [[delta.index for delta in step if delta.request_id == slow.id] for step in steps] == [[0], [1], [2]] * 2
    assert all(len(step) == 2 for step in steps)


def test_preparation_is_cancelled_for_a_request_that_is_aborted_or_never_starts(make_llm):
    release = threading.Event()

    class Stuck(Processor):
        name = "stuck"

        @classmethod
        def prepare(cls, config, vocabulary):
            release.wait(30)

        def edit(self, history, edits):
            pass

    llm, params = make_llm([Stuck]), SamplingParams(processors={"stuck": {}})
    request, futures, prepare = submit(llm._engine, "a", params), [], llm._engine.sampler.prepare
    llm._engine.abort(request.id)
    llm._engine.sampler.prepare = lambda params: futures.append(prepare(params)) or futures[-1]
    with pytest.raises(InvalidRequest, match="in request 1"):
        llm.generate(["a", ""], params)
    release.set()
    assert [future.cancelled() for future in (request.ready, *futures)] == [True, True]


def test_large_entries_reuse_the_room_of_a_closed_slot():
    sampler, logits = Sampler(5000), torch.zeros(2, 5000)
    biased = [SamplingParams(logit_bias=dict.fromkeys(range(5000), -100) | {token: 100}) for token in range(8)]
    for token in range(2):
        sampler.add(token, biased[token])
    entries = sampler._state.entries
    for token in range(2, 8):
        sampler.remove(token - 2)
        sampler.add(token, biased[token])
        assert sampler.step(logits, [token - 1, token]).token_ids.tolist() == [token - 1, token]
    assert sampler._state.entries is entries


def test_long_lists_give_way_while_they_are_checked():
    pauses, ids = [], [1, 2] * 2**16
    earlier = on_give_way.set(lambda: pauses.append(None))
    try:
        params = SamplingParams(allowed_token_ids=ids)
        checking = len(pauses)
        Sampler(3).prepare(params)
    finally:
        on_give_way.reset(earlier)
    assert params.allowed_token_ids == tuple(ids)
    assert checking >= 8 and len(pauses) - checking >= 8
    with pytest.raises(InvalidRequest, match=r"allowed_token_ids\[131072\]: .*, got -1"):
        SamplingParams(allowed_token_ids=[*ids, -1])


def test_a_long_bias_gives_way_while_it_is_checked():
    pauses, biases = [], {str(token): token % 400 - 200 for token in range(2**16)}
    earlier = on_give_way.set(lambda: pauses.append(None))
    try:
        params = SamplingParams(logit_bias=biases)
    finally:
        on_give_way.reset(earlier)
    assert params.logit_bias == {int(token): min(max(bias, -100), 100) for token, bias in biases.items()}
    assert len(pauses) >= 16
    with pytest.raises(InvalidRequest) as short:
        SamplingParams(logit_bias={"70000": "x"})
    with pytest.raises(InvalidRequest) as long:
        SamplingParams(logit_bias=biases | {"70000": "x"})
    assert str(long.value) == str(short.value)


@pytest.mark.parametrize("as_text", [False, True])
def test_long_custom_arguments_give_way_while_they_are_checked(as_text):
    pauses, config = [], {"expected_token_ids": [1, 2] * 2**15}
    fields = {"processors": {"golden_token_injector": config}, "extra_args": {"a": {7: (0.1, None, "\u00e9")}}}
    given = {"extra_args": fields["extra_args"] | {"logitsmith": json.dumps({"processors": fields["processors"]})}}
    earlier = on_give_way.set(lambda: pauses.append(None))
    try:
        params = SamplingParams(**given if as_text else fields)
        checking = len(pauses)
        spelling = spelled_out(params.processors)
    finally:
        on_give_way.reset(earlier)
    assert (params, spelling) == (SamplingParams(**fields), spelled_out(params.processors))
    assert checking >= 64 and len(pauses) - checking >= 64
