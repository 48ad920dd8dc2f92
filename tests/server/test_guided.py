"""Structured output over HTTP."""

import json
from typing import Literal

import jsonschema
import pydantic
import pytest

from tests.engine.tiny import EOS
from tests.processors.test_json_schemas import SCHEMAS, record
from tests.server.replies import encode, only

# A random model would go on for ever without a lean towards the tokens that close things.
CLOSERS = dict.fromkeys([*encode("}]"), EOS], 6) | dict.fromkeys(encode('"'), 8)


def response_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "strict": True, "schema": schema}}


@pytest.mark.parametrize("schema", SCHEMAS)
def test_every_finished_output_validates(server, schema):
    fields = {"n": 8, "seed": 1, "temperature": 2, "logit_bias": CLOSERS, "max_tokens": 120}
    choices = server.chat(response_format=response_format(schema), **fields)["choices"]
    finished = [choice["message"]["content"] for choice in choices if choice["finish_reason"] == "stop"]
    assert len(finished) >= 4
    for text in finished:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


def test_json_object(server):
    reply = server.complete(response_format={"type": "json_object"}, seed=1, logit_bias=CLOSERS, max_tokens=120)
    assert isinstance(json.loads(only(reply)["text"]), dict)


def test_a_value_cut_short_says_length(server):
    choice = only(server.complete(guided_json={"const": "abcdef"}, max_tokens=3))
    assert (choice["text"], choice["finish_reason"]) == ('"ab', "length")


def test_whitespace_does_not_use_up_max_tokens(server):
    schema, bias = record(a={"type": "integer"}), CLOSERS | {encode(" ")[0]: 100}
    choice = only(server.complete(response_format=response_format(schema), logit_bias=bias, seed=1, max_tokens=40))
    assert choice["finish_reason"] == "stop"
    jsonschema.validate(json.loads(choice["text"]), schema)


def test_the_clients_parse_helper_on_a_real_model(real_server):
    class Capital(pydantic.BaseModel):
        city: Literal["Berlin", "Paris", "Rome"]

    messages = [{"role": "user", "content": "What is the capital of France? Answer in JSON."}]
    reply = real_server.client.chat.completions.parse(
        model=real_server.name, messages=messages, response_format=Capital, temperature=0
    )
    assert reply.choices[0].message.parsed == Capital(city="Paris")
