"""What needs the vocabulary to be refused, and calls that are wrong in themselves."""

import pytest
import torch

from logitsmith import InvalidRequest, Sampler, SamplingParams
from tests.leaks import live_slots


@pytest.mark.parametrize(
    "fields",
    [
        {"logit_bias": {"8": 1}},
        {"allowed_token_ids": [1, 8]},
        {"stop_token_ids": [8]},
        {"bad_words_ids": [[8, 1]]},
        {"penalty_exempt_ids": [8]},
        {"no_repeat_ngram_exempt_ids": [8]},
        {"bad_words": ["needs a tokenizer"]},
        {"allowed_token_ids": [2], "bad_words_ids": [[2]]},
        {"bad_words_ids": [[token] for token in range(8)]},
    ],
    ids=str,
)
def test_a_refused_request_leaves_nothing_behind(fields):
    sampler = Sampler(8)
    with pytest.raises(InvalidRequest, match=next(iter(fields))):
        sampler.add("a", SamplingParams(**fields))
    assert (len(sampler), live_slots(sampler)) == (0, 0)


@pytest.mark.parametrize("name", ["prompt_ids", "output_ids"])
@pytest.mark.parametrize("ids", [[8], [-1], [1, 2**40], [1.5], [[1]], "ab", torch.tensor([8])], ids=str)
def test_tokens_outside_the_vocabulary_are_refused(name, ids):
    with pytest.raises(InvalidRequest, match=f"{name}: must be token ids from 0 to 7"):
        Sampler(8).add("a", **{name: ids})


def test_an_allow_list_and_a_bias_may_be_as_long_as_the_vocabulary():
    sampler = Sampler(2048)
    biases = {token: token / 100 for token in range(2048)}
    sampler.add("a", SamplingParams(temperature=0, allowed_token_ids=range(1025), logit_bias=biases))
    assert sampler.step(torch.zeros(1, 2048), ["a"]).token_ids.tolist() == [1024]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda sampler: sampler.step(torch.zeros(2, 4), ["a", "b"]), "'b' is not in the sampler"),
        (lambda sampler: sampler.step(torch.zeros(2, 4), ["a", "a"]), "'a' is named twice"),
        (lambda sampler: sampler.step(torch.zeros(1, 4), "a"), "must be a list"),
        (lambda sampler: sampler.step(torch.zeros(1, 5), ["a"]), r"shape \(1, 4\), got \(1, 5\)"),
        (lambda sampler: sampler.step(torch.zeros(1, 4).double(), ["a"]), "got torch.float64"),
        (lambda sampler: sampler.step([[0.0] * 4], ["a"]), "got list"),
        (lambda sampler: sampler.step(torch.zeros(1, 4, device="meta"), ["a"]), "logits are on meta"),
        (lambda sampler: sampler.step(torch.zeros(2, 4), ["a"], drafts={"a": [4]}), "from 0 to 3"),
        (lambda sampler: sampler.commit(["a"], [[1, 4]]), "from 0 to 3"),
        (lambda sampler: sampler.commit(["a"], [1, 2]), "1 request ids but 2 tokens"),
        (lambda sampler: sampler.rewind("a", 2), "output's length, 1, got 2"),
        (lambda sampler: sampler.add("a"), "already in the sampler"),
        (lambda sampler: sampler.add("b", {"top_k": 1}), "must be SamplingParams"),
    ],
)
def test_a_wrong_call_raises_before_anything_changes(call, words):
    sampler = Sampler(4)
    sampler.add("a", SamplingParams(frequency_penalty=1), output_ids=[2])
    before = sampler.probabilities(torch.zeros(1, 4), ["a"])
    with pytest.raises((ValueError, TypeError), match=words):
        call(sampler)
    assert len(sampler) == 1 and torch.equal(sampler.probabilities(torch.zeros(1, 4), ["a"]), before)
