"""A refusal names the field and the value, whichever way the parameters arrive."""

import json
import math
import pickle

import numpy as np
import pytest
import torch

from logitsmith import InvalidRequest, SamplingParams
from logitsmith.params import limits

FLOATS = [name for name, field in SamplingParams.model_fields.items() if field.annotation is float]
BAD = [
    ("no_such_field", 1),
    *((name, value) for name in FLOATS for value in (math.nan, math.inf, -math.inf)),
    *(("temperature", value) for value in (-0.1, "1", True, [1])),
    *(("top_p", value) for value in (-1e-9, -0.5, 1.0001)),
    *(("min_p", value) for value in (-0.1, 1.1)),
    *(("top_k", value) for value in (-2, 1.5)),
    *((name, value) for name in ("frequency_penalty", "presence_penalty") for value in (-2.01, 2.01)),
    *(("repetition_penalty", value) for value in (0, -1)),
    *(("seed", value) for value in (2**63, -(2**63) - 1)),
    *(("logit_bias", value) for value in ({"-1": 1}, {"x": 1}, {-1: 1}, {"1": math.nan}, {"1.5": 1}, [1])),
    *(("allowed_token_ids", value) for value in ([], [-1], ["a"], [1.5])),
    *(("bad_words_ids", value) for value in ([[]], [[-1]], [3])),
    ("bad_words", [""]),
    ("stop", [""]),
    ("stop", ""),
    ("n", 0),
    ("logprobs", -1),
    ("logprobs_mode", "cooked"),
    *(("structured_outputs", value) for value in ({"json": ""}, {}, {"regex": "a", "choice": ["a"]})),
]
SIZES = [
    ("n", int, limits.MAX_CHOICES),
    ("logprobs", int, limits.MAX_LOGPROBS),
    ("prompt_logprobs", int, limits.MAX_LOGPROBS),
    ("max_tokens", int, limits.MAX_COUNT),
    ("stop", lambda size: ["a"] * size, limits.MAX_STOP_STRINGS),
    ("stop", lambda size: ["a" * size], limits.MAX_PHRASE_LENGTH),
    ("bad_words", lambda size: ["a"] * size, limits.MAX_BAD_WORDS),
    ("bad_words_ids", lambda size: [[1] * size], limits.MAX_PHRASE_LENGTH),
    ("banned_phrases", lambda size: ["a"] * size, limits.MAX_BANNED_PHRASES),
    ("dry_sequence_breakers", lambda size: ["a"] * size, limits.MAX_MARKERS),
    ("extra_args", lambda size: {"a": "b" * (size - len('{"a":""}'))}, limits.MAX_CUSTOM_BYTES),
    ("extra_args", lambda size: json.loads('{"a":' * size + "1" + "}" * size), limits.MAX_JSON_DEPTH),
]
ROUTES = {
    "keywords": lambda fields: SamplingParams(**fields),
    "validate": SamplingParams.model_validate,
    "replace": lambda fields: SamplingParams().replace(**fields),
    "copy": lambda fields: SamplingParams().model_copy(update=fields),
    "extra_args": lambda fields: SamplingParams(extra_args={"logitsmith": json.dumps(fields)}),
}


@pytest.mark.parametrize("route", ROUTES)
def test_bad_values_are_refused_on_every_route(route):
    for name, value in BAD:
        with pytest.raises(InvalidRequest, match=f"^{name}.*, got ") as refused:
            ROUTES[route]({name: value})
        assert refused.value.field == name


@pytest.mark.parametrize("route", ROUTES)
def test_biases_are_clamped_on_every_route(route):
    assert ROUTES[route]({"logit_bias": {"3": 200, 4: -1e9}}).logit_bias == {3: 100, 4: -100}


@pytest.mark.parametrize(("name", "make", "limit"), SIZES, ids=[name for name, *_ in SIZES])
def test_each_limit_is_where_it_is_said_to_be(name, make, limit):
    assert getattr(SamplingParams(**{name: make(limit)}), name)
    with pytest.raises(InvalidRequest, match=name) as refused:
        SamplingParams(**{name: make(limit + 1)})
    assert len(str(refused.value)) < 600


def test_a_refusal_gives_the_field_the_rule_and_the_value():
    with pytest.raises(ValueError, match=r"^top_p: must be at most 1, got 1.5$"):
        SamplingParams(top_p=1.5)
    with pytest.raises(InvalidRequest, match=r"^thinking_end\[1\]: must be text of 1 to 1,024 characters, or a list"):
        SamplingParams(thinking_end=["a", [-1]])
    with pytest.raises(InvalidRequest, match=r"^min_tokens: must be at most max_tokens \(2\), got 3$"):
        SamplingParams(min_tokens=3, max_tokens=2)


@pytest.mark.parametrize("route", ROUTES)
def test_one_refusal_lists_every_fault(route):
    fields = {"top_p": 2, "allowed_token_ids": [-1, -2], "temprature": None, "topK": 1, "zzz": 1}
    fields |= {"after_thinking": {"min_p": 2, "top_pp": 1}, "search": {"method": "beam", "widht": 2, "width": 0}}
    with pytest.raises(InvalidRequest) as refused:
        ROUTES[route](fields)
    assert refused.value.field == "search"
    assert str(refused.value).split("; ") == [
        "search.width: must be at least 1, got 0",
        "search.widht: unknown field (did you mean width?), got 2",
        "allowed_token_ids[0]: must be at least 0, got -1",
        "after_thinking.min_p: must be at most 1, got 2",
        "after_thinking.top_pp: unknown field (did you mean top_p?), got 1",
        "top_p: must be at most 1, got 2",
        "temprature: unknown field (did you mean temperature?), got null",
        "topK: unknown field (did you mean top_k?), got 1",
        "zzz: unknown field, got 1",
    ]
    copy = pickle.loads(pickle.dumps(refused.value))
    assert (str(copy), copy.field) == (str(refused.value), "search")


def test_a_list_of_faults_is_short_however_long_they_are():
    with pytest.raises(InvalidRequest, match=r"; and more$") as refused:
        SamplingParams(**{f"{at}" * 10**4: [["x" * 99] * 9] * 9 for at in range(99)})
    assert len(str(refused.value)) < 3100


def test_a_callers_text_stays_text_in_a_refusal():
    with pytest.raises(InvalidRequest) as refused:
        SamplingParams(**{"\x1b[2J\n": "\x07"})
    assert str(refused.value).isprintable()


def test_parameters_are_immutable_plain_data():
    biases = {1: 2.0}
    params = SamplingParams(logit_bias=biases, stop="x", allowed_token_ids=torch.tensor([1, 2]), top_k=np.int64(3))
    biases[1] = 9
    assert (params.logit_bias, params.stop, params.allowed_token_ids) == ({1: 2}, ("x",), (1, 2))
    assert SamplingParams.model_validate_json(params.model_dump_json()) == params == pickle.loads(pickle.dumps(params))
    with pytest.raises(ValueError, match="frozen"):
        params.top_k = 1
    with pytest.raises(TypeError, match="immutable"):
        params.logit_bias[1] = 0


def test_none_is_the_default_of_every_field():
    assert SamplingParams(**dict.fromkeys(SamplingParams.model_fields)) == SamplingParams()
