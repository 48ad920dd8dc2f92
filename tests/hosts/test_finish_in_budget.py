import json

import jsonschema
import pytest

from logitsmith import SamplingParams
from logitsmith.hosts.transformers import LogitsAdapter, decode
from tests import manual

SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}, "b": {"type": "null"}}, "required": ["a", "b"]}
LANGUAGE = {"json": SCHEMA, "finish_in_budget": True}


def check(texts):
    for text in texts:
        jsonschema.validate(json.loads(text), SCHEMA)


@pytest.mark.parametrize(
    "fields", [{"n": 4}, {"n": 2, "search": {"method": "best_of"}}, {"prediction": '{"a":"abcdefg'}]
)
def test_the_engine_closes_every_choice(llm, fields):
    choices = llm.generate(["a"], SamplingParams(structured_outputs=LANGUAGE, max_tokens=22, seed=0, **fields))[
        0
    ].choices
    check(choice.text for choice in choices)
    assert {(choice.finish_reason, choice.stop_reason) for choice in choices} == {("stop", "budget")}


@pytest.mark.parametrize(("max_tokens", "max_new_tokens"), [(None, 22), (50, 22), (22, 50)])
def test_decode_keeps_the_lower_limit(tiny, letters, inputs, max_tokens, max_new_tokens):
    params = SamplingParams(structured_outputs=LANGUAGE, max_tokens=max_tokens, seed=0)
    options = {"tokenizer": letters, "max_new_tokens": max_new_tokens, "return_dict_in_generate": True}
    output = tiny.generate(**inputs, custom_generate=decode, sampling_params=params, **options)
    check(letters.batch_decode(output.sequences[:, -22:]))
    assert output.stop_reasons == ["budget"] * 3


def test_an_eos_does_not_hide_the_reason(tiny, letters, inputs):
    language = {"regex": "bc?|ax{9}", "finish_in_budget": True}
    bias = {letters.encode("a")[0]: 100, letters.eos_token_id: 100}
    params = SamplingParams(structured_outputs=language, max_tokens=5, logit_bias=bias)
    options = {"tokenizer": letters, "max_new_tokens": 5, "return_dict_in_generate": True}
    output = tiny.generate(**inputs, custom_generate=decode, sampling_params=params, **options)
    assert letters.batch_decode(output.sequences[:, -2:]) == ["b<eos>"] * 3
    assert output.stop_reasons == ["budget"] * 3


def test_the_adapter_keeps_max_tokens_itself(tiny, letters, inputs):
    params = SamplingParams(structured_outputs=LANGUAGE, max_tokens=22, seed=0)
    adapter = LogitsAdapter(params, inputs["input_ids"], inputs["attention_mask"], tokenizer=letters)
    output = tiny.generate(**inputs, logits_processor=[adapter], do_sample=True, max_new_tokens=40)
    check(letters.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
    assert adapter.stop_reasons == dict.fromkeys(range(3), "budget")


def test_the_page_runs():
    assert manual.run("docs/finish-in-budget.md")["choice"].stop_reason == "budget"
