import json
from importlib.metadata import version
from typing import Literal

import jsonschema
import pydantic
import pytest
import torch

from logitsmith import InvalidRequest, Sampler, SamplingParams
from tests.processors.toy import Toy

DRAFT = "http://json-schema.org/draft-0{}/schema#"
SEEDS, STEPS = 8, 150


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = pydantic.Field(ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    name: str | None = pydantic.Field(None, max_length=8)


class Home(pydantic.BaseModel):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")
    size: tuple[int, float]


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


SCHEMAS = [
    {},
    Home.model_json_schema(),
    record(name={"type": "string", "minLength": 2, "maxLength": 6}, age={"type": "integer", "minimum": 0}),
    record(**{"x-guidance": {"type": "null"}, "minProperties": {"const": 5}, 'a"/é\n': {"const": "\x01"}}),
    {"type": "array", "items": {"enum": [1, "é", None, {"a": [True]}]}, "minItems": 2, "maxItems": 4},
    {"type": "array", "prefixItems": [{"type": "boolean"}, {"type": "string"}], "items": False, "uniqueItems": False},
    {"type": "number", "exclusiveMinimum": -1.5, "exclusiveMaximum": 0.25},
    {"type": "integer", "minimum": 10, "maximum": 99, "multipleOf": 7},
    {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
    {"type": "string", "pattern": r"^[A-Z]{2}-\d{3}\w$"},
    {"type": "string", "pattern": '["\\\\]', "maxLength": 5},
    record(id={"type": "string", "format": "uuid"}, address={"type": "string", "format": "ipv4"}),
    {"allOf": [{"type": "integer", "minimum": 3}, {"maximum": 5}]},
    {"oneOf": [{"type": "string", "maxLength": 1}, {"type": "boolean"}]},
    {"type": "object", "patternProperties": {"^a": {"type": "null"}}, "additionalProperties": {"type": "boolean"}},
    {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"], "minProperties": 2},
    {"$defs": {"node": record(next={"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]})}, "$ref": "#/$defs/node"},
    {"$schema": DRAFT.format(7), "type": "array", "items": [{"const": 1}], "additionalItems": False},
    {"$schema": DRAFT.format(4), "type": "integer", "minimum": 1, "exclusiveMinimum": True, "maximum": 3},
    {"type": "array", "items": {"enum": ["a", "b", 1]}, "uniqueItems": True, "minItems": 2},
    record(a={"const": 1}, b={"const": 2}) | {"required": [], "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
]


@pytest.fixture(scope="module")
def toy():
    return Toy()


@pytest.fixture(scope="module")
def sampler(tokenizer):
    return Sampler(len(tokenizer), eos_token_ids=[tokenizer.eos_token_id], tokenizer=tokenizer)


def finished_outputs(sampler, tokenizer, language):
    """Noise at a high temperature, with a lean towards the tokens that close things."""
    closers = dict.fromkeys(tokenizer.convert_tokens_to_ids(["}", "]", ",", tokenizer.eos_token]), 3)
    closers[tokenizer.convert_tokens_to_ids('"')] = 20
    logits = torch.randn(SEEDS, len(tokenizer), generator=torch.Generator().manual_seed(0))
    running = {seed: [] for seed in range(SEEDS)}
    for seed in running:
        sampler.remove(seed)
        sampler.add(seed, SamplingParams(structured_outputs=language, temperature=2, seed=seed, logit_bias=closers))
    for _ in range(STEPS):
        step = sampler.step(logits[: len(running)], list(running))
        assert not step.errors
        for seed, token in zip(list(running), step.token_ids.tolist(), strict=True):
            running[seed].append(token)
            if token == tokenizer.eos_token_id:
                yield tokenizer.decode(running.pop(seed)[:-1])
        if not running:
            return


@pytest.mark.parametrize("schema", SCHEMAS)
def test_every_finished_output_validates(sampler, tokenizer, schema):
    outputs = list(finished_outputs(sampler, tokenizer, {"json": schema}))
    assert len(outputs) >= SEEDS // 2
    for output in outputs:
        jsonschema.validate(json.loads(output), schema, format_checker=jsonschema.FormatChecker())


def test_json_object(sampler, tokenizer):
    outputs = finished_outputs(sampler, tokenizer, {"json_object": True})
    assert {type(json.loads(output)) for output in outputs} == {dict}


def test_a_pydantic_class(sampler, tokenizer):
    homes = [Home.model_validate_json(output) for output in finished_outputs(sampler, tokenizer, {"json": Home})]
    assert {type(home.pet) for home in homes} == {Cat, Dog}


def accepts(toy, schema, text):
    toy.start(text.encode(), structured_outputs={"json": schema})
    return toy.allows("<eos>")


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"exclusiveMinimum": 0, "maximum": 0.5}, ["0.5", "0.1", "0.000001"], ["0", "0.0", "-0"]),
        ({"exclusiveMinimum": 2, "exclusiveMaximum": 2.5}, ["2.1", "2.01"], ["2", "2.0", "2.00000000000000000001"]),
        ({"minimum": -0.5, "exclusiveMaximum": 0}, ["-0.5", "-0.01"], ["0", "-0"]),
        ({"allOf": [{"minimum": -2.5}, {"exclusiveMaximum": -2}]}, ["-2.1"], ["-2"]),
        ({"minimum": 1, "exclusiveMinimum": True, "maximum": 1.5}, ["1.5"], ["1"]),
        ({"exclusiveMinimum": 0, "multipleOf": 0.5, "maximum": 0.5}, ["0.5"], ["0"]),
        ({"type": "integer", "exclusiveMinimum": 0, "exclusiveMaximum": 2}, ["1"], ["0", "2"]),
        ({"type": "integer", "exclusiveMinimum": -5, "exclusiveMaximum": -3}, ["-4"], ["-5", "-3"]),
    ],
)
def test_an_exclusive_bound_is_never_reached(toy, schema, good, bad):
    assert [text for text in good + bad if accepts(toy, {"type": "number"} | schema, text)] == good


def test_an_old_draft_does_not_turn_keywords_off(toy):
    schema = {"$schema": DRAFT.format(4), "const": 1}
    assert accepts(toy, schema, "1") and not accepts(toy, schema, "2")


@pytest.mark.skipif(version("llguidance").startswith("1.7."), reason="llguidance 1.7 cannot limit the escapes in keys")
def test_an_escaped_key_cannot_pass_for_another_property(toy):
    schema = {"properties": {"a": {"type": "integer"}}}
    assert accepts(toy, schema, '{"b":"x"}') and not accepts(toy, schema, r'{"\u0061":"x"}')


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"type": "array", "uniqueItems": True}, "at #/uniqueItems: .*`lenient`"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "no text fits"),
        (record(a=record(b={"enum": []})), "no value fits the required property /a/b"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ({"$ref": "#"}, "no text fits"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        ({"$ref": "#/parts/a", "parts": {"a": {"minProperties": 3, "required": ["a"]}}}, "#/parts/a/minProperties"),
        ({"enum": [[2**53 + 1]]}, r"past 2\*\*53"),
        ({"multipleOf": 2**32 - 1}, "multipleOf: the divisor has over 8 digits"),
        ({"multipleOf": 4294967.295}, "multipleOf: the divisor has over 8 digits"),
        ({"minimum": 2**53 + 1}, r"past 2\*\*53"),
        ({"x-guidance": {"lenient": True}, "not": {}}, "x-guidance"),
        (record(a={"x-guidance": {"whitespace_flexible": True}}), "x-guidance"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_with_the_reason(toy, schema, reason):
    with pytest.raises(InvalidRequest, match=f"^structured_outputs: .*{reason}"):
        toy.start(structured_outputs={"json": schema})


def test_a_schema_in_a_grammar_is_treated_as_any_other(toy):
    schema = record(tags={"type": "array", "uniqueItems": True}, note={"type": "string", "nullable": True})
    for language in ({"json": schema}, {"grammar": f"?start: value\nvalue: %json {json.dumps(schema)}"}):
        with pytest.raises(InvalidRequest, match="at #/properties/tags/uniqueItems"):
            toy.start(structured_outputs=language)
        toy.start(b'{"tags":[1,2],"note":', structured_outputs=language | {"lenient": True})
        assert toy.allows("n", '"') and not toy.allows("1")


@pytest.mark.parametrize("start", ["?start", "!start", "start[capture]", "  ?start "])
def test_a_lark_grammar_may_mark_its_first_rule(toy, start):
    toy.start(structured_outputs={"grammar": f'{start}: "x"'})
    assert toy.allows_only("x")


def test_a_long_chain_of_unions_is_served(toy):
    links = {f"d{at}": {"anyOf": [{"$ref": f"#/$defs/d{at + 1}"}, {"type": "null"}]} for at in range(2000)}
    toy.start(structured_outputs={"json": {"$ref": "#/$defs/d0", "$defs": links | {"d2000": {"type": "integer"}}}})
    assert toy.allows("1", "n")
