import threading

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from logitsmith import InvalidRequest, Sampler, SamplingParams
from logitsmith.testing import check_processor
from tests.processors.repeats import banned_by_ngrams, detours, edited_zeros, texts, walk

USED, SIZE = 4, 6  # histories leave two tokens unused, so that no row is ever left empty


@pytest.fixture(scope="module")
def sampler():
    return Sampler(SIZE)


def banned(sampler, request_id="walker"):
    return set(np.flatnonzero(np.isneginf(edited_zeros(sampler, [request_id])[0])).tolist())


@pytest.mark.parametrize(
    ("history", "fields", "expected"),
    [
        ([0, 1, 2, 0, 1], {"no_repeat_ngram_size": 3}, {2}),
        ([0, 1, 2, 0, 1], {"no_repeat_ngram_size": 4}, set()),
        ([0, 1, 2, 0, 1], {"no_repeat_ngram_size": 1}, {0, 1, 2}),
        ([0, 1, 2, 0, 1], {"no_repeat_ngram_size": 2**31 - 1}, set()),
        ([0, 1, 2, 0, 1], {"no_repeat_ngram_size": 3, "no_repeat_ngram_window": 5}, {2}),
        ([0, 1, 2, 0, 1], {"no_repeat_ngram_size": 3, "no_repeat_ngram_window": 4}, set()),
        ([0, 1, 2, 0, 1], {"no_repeat_ngram_size": 1, "no_repeat_ngram_window": 0}, set()),
        ([0, 1, 0, 2, 0], {"no_repeat_ngram_size": 2, "no_repeat_ngram_exempt_ids": [1]}, {2}),
        ([3] * 30_000, {"no_repeat_ngram_size": 20_000}, {3}),
    ],
)
def test_known_cases(history, fields, expected):
    sampler = Sampler(SIZE)
    sampler.add("a", SamplingParams(**fields), prompt_ids=history[:2], output_ids=history[2:])
    assert banned(sampler, "a") == expected


@settings(max_examples=60)
@given(
    tokens=texts(USED, max_pieces=5),
    prompt_length=st.integers(0, 20),
    rewinds=detours(USED),
    size=st.integers(1, 5),
    window=st.none() | st.integers(0, 16),
    exempt=st.lists(st.integers(0, USED - 1), max_size=2),
)
def test_agrees_with_brute_force(sampler, tokens, prompt_length, rewinds, size, window, exempt):
    params = SamplingParams(no_repeat_ngram_size=size, no_repeat_ngram_window=window, no_repeat_ngram_exempt_ids=exempt)
    for history in walk(sampler, params, tokens, prompt_length, rewinds):
        assert banned(sampler) == banned_by_ngrams(history, params)


@settings(max_examples=40)
@given(tokens=texts(USED, max_pieces=5), prompt_length=st.integers(0, 20), size=st.integers(1, 5))
def test_agrees_with_transformers(sampler, tokens, prompt_length, size):
    from transformers import NoRepeatNGramLogitsProcessor

    for history in walk(sampler, SamplingParams(no_repeat_ngram_size=size), tokens, prompt_length, {}):
        theirs = NoRepeatNGramLogitsProcessor(size)(torch.tensor([history], dtype=torch.long), torch.zeros(1, SIZE))
        np.testing.assert_array_equal(edited_zeros(sampler, ["walker"]), theirs)


def test_conformance():
    pairs = SamplingParams(no_repeat_ngram_size=2)
    variants = [pairs, pairs.replace(no_repeat_ngram_window=5), pairs.replace(no_repeat_ngram_exempt_ids=[4])]
    assert check_processor(params=variants, favour=[[3, 4, 5]], schedules=6).changed > 0


def test_a_request_that_runs_out_of_tokens_fails_alone():
    sampler = Sampler(2)
    sampler.add("strict", SamplingParams(no_repeat_ngram_size=1, temperature=0))
    sampler.add("plain", SamplingParams(temperature=0))
    steps = [sampler.step(torch.tensor([[1.0, 0.0]] * 2), ["strict", "plain"]) for _ in range(3)]
    assert [step.token_ids.tolist() for step in steps] == [[0, 0], [1, 0], [-1, 0]]
    assert "no_repeat_ngram_size" in steps[-1].errors["strict"]


def test_a_prompt_that_leaves_no_first_token_is_refused():
    with pytest.raises(InvalidRequest, match=r"no_repeat_ngram_size.*start of the output"):
        Sampler(2).add("a", SamplingParams(no_repeat_ngram_size=1), prompt_ids=[0, 1])


@pytest.mark.parametrize("size", [0, 2])
def test_exempt_ids_must_be_in_the_vocabulary(size):
    sampler = Sampler(SIZE)
    with pytest.raises(InvalidRequest, match="from 0 to 5, got 6") as refused:
        sampler.add("a", SamplingParams(no_repeat_ngram_size=size, no_repeat_ngram_exempt_ids=[1, SIZE]))
    assert refused.value.field == "no_repeat_ngram_exempt_ids"
    assert "a" not in sampler


@pytest.mark.parametrize("fields", [{"no_repeat_ngram_size": 2}, {"dry_multiplier": 1}])
def test_the_kernels_compile_outside_the_deadline_for_preparation(fields, monkeypatch):
    sampler, threads = Sampler(4), []
    monkeypatch.setattr("importlib.import_module", lambda name: threads.append(threading.current_thread()))
    sampler.prepare(SamplingParams(**fields)).result()
    assert threads == [threading.current_thread()]
