import json

import pytest

from logitsmith.processors.grammar.validation import schema_violation
from tests.processors.toy import Toy

DRAFT_4, DRAFT_7 = "http://json-schema.org/draft-04/schema#", "http://json-schema.org/draft-07/schema#"
TREE = {"type": "object", "properties": {"up": {"$ref": "#"}, "n": {"type": "integer", "nullable": True}}}


@pytest.fixture(scope="module")
def toy():
    return Toy()


@pytest.mark.parametrize(
    ("schema", "valid", "invalid", "cause"),
    [
        ({"items": {"uniqueItems": True}}, [[1, 2]], [[], [1, 1]], "$[1]: [1, 1] has non-unique elements"),
        ({"enum": ["a"], "nullable": True}, None, "b", "$: 'b' is not one of ['a']"),
        (TREE | {"$schema": DRAFT_7}, {"up": {"n": None}}, {"up": {"n": ""}}, "$.up.n: '' is not of type 'integer'"),
        ({"$schema": DRAFT_4, "minimum": 0, "exclusiveMinimum": True}, 0.5, 0, "$: 0 is less than or equal"),
        ({"minimum": 0, "exclusiveMinimum": True}, 0.5, 0, "$: 0 is less than or equal"),
        ({"items": [{"const": 1}], "additionalItems": False}, [1], [1, 2], "$: Additional items are not allowed"),
        ({"dependencies": {"a": ["b"]}}, {"b": 1}, {"a": 1}, "$: 'b' is a dependency of 'a'"),
        ({"multipleOf": 0.01}, 0.07, 0.075, "$: 0.075 is not a multiple of 0.01"),
        ({"pattern": r"^\p{L}+$"}, "é", "1", "$: '1' does not match"),
        ({"format": "unheard-of", "type": "string"}, "a", 1, "$: 1 is not of type 'string'"),
    ],
)
def test_a_value_is_held_to_the_whole_schema(toy, schema, valid, invalid, cause):
    assert schema_violation(toy.sampler.vocabulary, schema, json.dumps(valid)) is None
    assert schema_violation(toy.sampler.vocabulary, schema, json.dumps(invalid)).startswith(cause)


@pytest.mark.parametrize(
    ("schema", "text", "cause"),
    [
        ({}, "[1,", "it is not JSON"),
        ({}, "NaN", "it is not JSON"),
        ({"$ref": "other.json"}, "1", "cannot be checked against its schema: Unresolvable: other.json"),
        ({"$ref": "#"}, "1", "cannot be checked against its schema: maximum recursion depth"),
        ({"minimum": "a"}, "1", "cannot be checked against its schema"),
        ({"patternProperties": {"^(a+)+$": {}}}, json.dumps({"a" * 60 + "b": 1}), "that takes over 0.2 s"),
        ({"additionalProperties": False}, json.dumps({"\x1b" * 5000: 1}), "Additional properties are not allowed"),
        ({"additionalProperties": {"type": "null"}}, json.dumps({"\x1b\n": 1}), "is not of type 'null'"),
    ],
)
def test_a_cause_is_short_and_printable_and_the_next_check_works(toy, schema, text, cause):
    violation = schema_violation(toy.sampler.vocabulary, schema, text)
    assert cause in violation and violation.isprintable() and len(violation) < 400
    assert schema_violation(toy.sampler.vocabulary, {"const": 1}, "1") is None


def test_a_reference_to_another_document_is_not_read(toy, tmp_path):
    (document := tmp_path / "any.json").write_text("{}")
    assert "Unresolvable" in schema_violation(toy.sampler.vocabulary, {"$ref": document.as_uri()}, "1")


def test_a_lenient_value_that_fails_the_whole_schema_is_an_error(toy):
    language = {"json": {"type": "array", "items": {"type": "number"}, "uniqueItems": True}, "lenient": True}
    toy.start("[1,2]", structured_outputs=language)
    assert toy.allows_only(*toy.eos)
    toy.start("[1,1]", structured_outputs=language)
    assert "the value does not fit its schema: $: [1, 1] has non-unique elements" in toy.step().errors["a"]


def test_a_lenient_number_goes_on_until_it_fits(toy):
    toy.start("4", structured_outputs={"json": {"type": "integer", "not": {"const": 4}}, "lenient": True})
    assert toy.run(5, likes=["<eos>", "2"]) == "2<eos>"


def test_a_lenient_grammar_gets_no_final_check(toy):
    grammar = "start: %json " + json.dumps({"type": "array", "items": {"type": "integer"}, "uniqueItems": True})
    toy.start("[1,1]", structured_outputs={"grammar": grammar, "lenient": True})
    assert toy.allows_only(*toy.eos)
