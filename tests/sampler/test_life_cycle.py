"""Joining, leaving, committing, rewinding and drafts, on small rows with known answers."""

import tracemalloc

import numpy as np
import pytest
import torch

from logitsmith import Sampler, SamplingParams

GREEDY = SamplingParams(temperature=0)
FLAT = torch.zeros(1, 1000)


@pytest.fixture(params=["cpu", "portable"])
def make(request):
    def make(vocab_size, options=None, **requests):
        sampler = Sampler(vocab_size, backend=request.param, **options or {})
        for name, params in requests.items():
            sampler.add(name, params)
        return sampler

    return make


def step(sampler, row, names, **options):
    rows = len(names) + sum(map(len, options.get("drafts", {}).values()))
    return sampler.step(torch.tensor([row], dtype=torch.float32).repeat(rows, 1), list(names), **options)


def tokens(sampler, row, names, **options):
    return step(sampler, row, names, **options).token_ids.tolist()


def run(sampler, name, count, logits=FLAT):
    return [sampler.step(logits, [name]).token_ids.item() for _ in range(count)]


def test_a_moved_request_keeps_its_mask_and_its_successor_has_none(make):
    sampler = make(4, a=GREEDY, b=GREEDY.replace(allowed_token_ids=[3]), d=GREEDY.replace(allowed_token_ids=[2]))
    assert tokens(sampler, [3, 2, 1, 0], "abd") == [0, 3, 2]
    sampler.remove("a")
    sampler.add("c", GREEDY)
    assert tokens(sampler, [3, 2, 1, 0], "dbc") == [2, 3, 0]
    sampler.remove("d")
    sampler.remove("d")
    sampler.add("e", GREEDY)
    assert tokens(sampler, [3, 2, 1, 0], "eb") == [0, 3]


@pytest.mark.parametrize(
    ("row", "fields", "wanted"),
    [
        ([5, 1], {"min_tokens": 2}, [1, 1, 0]),
        ([5, 4, 1], {"min_tokens": 1, "stop_token_ids": [1]}, [2, 0]),
        ([5, 1], {"min_tokens": 2, "allowed_token_ids": [0]}, [0, 0]),
        ([2, 1.5], {"presence_penalty": 1}, [0, 1]),
        ([0, 150], {"logit_bias": {0: 200}}, [1]),
        ([0, 3, 2], {"bad_words_ids": [[1, 1, 1]]}, [1, 1, 2, 1, 1, 2]),
    ],
    ids=str,
)
def test_a_lone_request(make, row, fields, wanted):
    sampler = make(len(row), {"eos_token_ids": [0]}, a=GREEDY.replace(**fields))
    assert [tokens(sampler, row, "a")[0] for _ in wanted] == wanted


def test_a_bad_word_does_not_start_in_the_prompt(make):
    sampler = make(3)
    sampler.add("a", GREEDY.replace(bad_words_ids=[[1, 2]]), prompt_ids=[1])
    assert tokens(sampler, [0, 1, 2], "a") == [2]


def test_bad_words_are_banned_bare_and_after_a_space(make, tokenizer):
    sampler = make(len(tokenizer), {"tokenizer": tokenizer}, a=SamplingParams(bad_words=["cat"]))
    banned = sampler.probabilities(torch.zeros(1, len(tokenizer)), ["a"])[0] == 0
    assert sorted(tokenizer.decode(token) for token in banned.nonzero()) == [" cat", "cat"]


def test_a_request_with_no_token_left_fails_alone_and_stays_failed(make):
    sampler = make(4, a=GREEDY.replace(allowed_token_ids=[2], bad_words_ids=[[2, 2]]), b=GREEDY)
    assert tokens(sampler, [0, 1, 0, 0], "ab") == [2, 1]
    for _ in range(2):
        failed = step(sampler, [0, 1, 0, 0], "ab")
        assert failed.token_ids.tolist() == [-1, 1] and list(failed.errors) == ["a"]
        assert "allowed_token_ids and bad_words" in failed.errors["a"]


def test_a_seed_survives_neighbours_rows_and_preemption(make):
    seeded = SamplingParams(seed=5)
    alone = run(make(1000, a=seeded), "a", 8)
    sampler = make(1000, other=SamplingParams(), a=seeded)
    early = [sampler.step(FLAT.repeat(2, 1), ["other", "a"]).token_ids[1].item() for _ in range(3)]
    sampler.remove("a")
    sampler.add("a", seeded, output_ids=early)
    assert early + run(sampler, "a", 5) == alone and len(set(alone)) > 4


def test_a_samplers_seed_makes_ranks_agree_on_unseeded_requests(make):
    def runs(seed):
        sampler = make(1000, {"seed": seed}, a=SamplingParams(), b=SamplingParams(seed=-1))
        return run(sampler, "a", 4), run(sampler, "b", 4)

    assert runs(1) == runs(1) != runs(2) and runs(None) != runs(None)
    assert runs(1)[0] != runs(1)[1]


def test_rewinding_draws_the_same_tokens_unless_given_a_seed(make):
    sampler = make(1000, a=SamplingParams(seed=1, frequency_penalty=2))
    first = run(sampler, "a", 6)
    sampler.rewind("a", 4)
    assert run(sampler, "a", 4) == first[2:]
    sampler.rewind("a", 4, seed=2)
    assert run(sampler, "a", 4) != first[2:]


def test_looking_changes_nothing_and_commit_takes_any_tokens(make):
    sampler = make(3, a=GREEDY.replace(presence_penalty=2))
    assert [tokens(sampler, [2, 1.5, 1], "a", commit=False) for _ in range(2)] == [[0], [0]]
    assert sampler.commit(["a"], [[1, 0]]) == {}
    assert tokens(sampler, [2, 1.5, 1], "a") == [2]


def test_each_draft_row_follows_the_drafts_before_it_and_commits_nothing(make):
    sampler = make(3, a=GREEDY.replace(presence_penalty=2), b=GREEDY.replace(logit_bias={2: 9}))
    sampler.add("c", GREEDY.replace(presence_penalty=2))
    drafts = {"a": [0, 1], "b": [0]}
    assert tokens(sampler, [2, 1.5, 1], "abc", drafts=drafts) == [0, 1, 2, 2, 2, 0]
    assert tokens(sampler, [2, 1.5, 1], "ac") == [0, 1]


def test_a_step_outlives_the_logits_and_later_steps(make):
    sampler, logits = make(3, a=GREEDY.replace(logprobs=1, stats=True)), torch.tensor([[2.0, 1, 0]])
    first = sampler.step(logits, ["a"])
    sampler.step(logits.neg_(), ["a"])
    sampler.remove("a")
    assert (first.token_ids.item(), first.detail(0).top) == (0, {0: pytest.approx(-0.407606, abs=1e-5)})
    assert first.entropy.item() == first.detail(0).entropy == pytest.approx(0.832396, abs=1e-5)


def test_a_step_of_no_rows(make):
    empty = make(3).step(torch.zeros(0, 3), [])
    assert (empty.token_ids.tolist(), empty.errors) == ([], {})


def test_score_gives_raw_logprobs_with_ties_to_the_lower_id():
    (detail,) = Sampler(3).score(torch.tensor([[1.0, 0, 1]]), [2], logprobs=2)
    assert (detail.rank, list(detail.top)) == (2, [0, 2])
    assert detail.logprob == pytest.approx(1 - np.log(2 * np.e + 1))


def test_state_does_not_grow_as_requests_come_and_go():
    sampler, params = Sampler(1000), SamplingParams(repetition_penalty=1.2, allowed_token_ids=range(900))

    def churn(first):
        for name in range(first, first + 300):
            sampler.add(name, params.replace(seed=name), prompt_ids=range(500))
            sampler.step(FLAT, [name])
            sampler.remove(name - 4)
        return tracemalloc.get_traced_memory()[0]

    churn(0)
    tracemalloc.start()
    try:
        warm = churn(300)
        assert churn(600) - warm < 50_000
    finally:
        tracemalloc.stop()
