import json
import math

import pytest

from logitsmith import InvalidRequest, SamplingParams
from logitsmith.processors.golden_tokens import GoldenTokens
from logitsmith.testing import check_processor
from tests.plugins.parts import FALLING, GREEDY, loaded, softmax, step, tokens

NAME = "golden_token_injector"
CHANCES = softmax(FALLING)  # 0.64, 0.24, 0.09, 0.03


def golden(ids, chances=None, base=GREEDY, **config):
    config |= {"expected_token_ids": ids, "expected_logprobs": chances and [*map(math.log, chances)]}
    return base.replace(processors={NAME: config})


def run(params, length):
    sampler = loaded([], a=params)
    details = [step(sampler, "a").detail(0) for _ in range(length)]
    return [detail.token_id for detail in details], [detail.notes.get(NAME) for detail in details], details


def test_it_injects_where_the_argmax_differs_and_ends_with_the_list():
    ids, notes, _ = run(golden([2, 0, 3], label="x"), 4)
    assert ids == [2, 0, 3, 0]
    assert [note and note["position"] for note in notes] == [0, None, 2, None]
    facts = {"expected_token_id": 2, "likeliest_token_id": 0, "probability": pytest.approx(CHANCES[2]), "label": "x"}
    assert notes[0] == {"event": "injected", "position": 0, **facts}


def test_the_threshold_is_on_probabilities_and_leaving_is_for_good():
    # The first token is 0.04 from its reference, but 0.8 in logprob. The second is 0.06 from it.
    ids, notes, _ = run(golden([3, 1, 2], [CHANCES[3] + 0.04, CHANCES[1] + 0.06, CHANCES[2]], error_threshold=0.05), 3)
    assert ids == [3, 0, 0]
    assert [note and note["event"] for note in notes] == ["injected", "left", None]
    assert (notes[1]["position"], notes[1]["token_id"], notes[1]["expected_token_id"]) == (1, 0, 1)


def test_it_forces_at_any_temperature_and_logprobs_stay_the_models():
    ids, _, details = run(golden([3] * 20, base=SamplingParams(temperature=50, top_k=2, logprobs=1, seed=0)), 20)
    assert ids == [3] * 20
    assert (details[0].logprob, details[0].rank) == (pytest.approx(math.log(CHANCES[3])), 4)
    assert details[0].top == {0: pytest.approx(math.log(CHANCES[0]))}


def test_a_masked_token_is_not_injected():
    ids, notes, _ = run(golden([3, 2], base=GREEDY.replace(bad_words_ids=[[3]])), 2)
    assert ids == [0, 0] and notes[0]["event"] == "left"


def test_a_discarded_prefill_sample_and_preemption_do_not_move_it():
    params = GREEDY.replace(extra_args={NAME: json.dumps({"expected_token_ids": [1, 2, 3]})})
    sampler = loaded([], a=params, b=GREEDY)
    assert tokens(sampler, "a", commit=False) == tokens(sampler, "a") == [1]
    sampler.remove("a")
    sampler.add("a", params, output_ids=[1])
    sampler.add("c", params, output_ids=[0])
    assert [tokens(sampler, "bac"), tokens(sampler, "ab")] == [[0, 2, 0], [3, 0]]
    sampler.rewind("c", 2)
    assert tokens(sampler, "c") == [1]


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({}, "expected_token_ids"),
        ({"expected_token_ids": [4]}, "from 0 to 3, got 4"),
        ({"expected_token_ids": [-1]}, "expected_token_ids"),
        ({"expected_token_ids": [1, 2], "expected_logprobs": [-1]}, "as many expected_logprobs as"),
        ({"expected_token_ids": [1], "error_threshold": -1}, "error_threshold"),
    ],
)
def test_a_bad_config_is_refused(config, words):
    with pytest.raises(InvalidRequest, match=words):
        loaded([], a=SamplingParams(processors={NAME: config}))


def test_it_passes_the_kit():
    ids = [5, 9, 5, 2, 7, 7, 1, 3]
    configs = [{"expected_token_ids": ids, "expected_logprobs": [-1] * 8, "error_threshold": at} for at in (None, 0.4)]
    assert check_processor(GoldenTokens, configs, schedules=4).changed
