"""What each rewrite keeps and rules out, what is refused and where, and what `lenient` makes of that."""

import itertools
import json
import re

import pytest

from tests.processors.schema_language import SchemaLanguage

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
DRAFT = "http://json-schema.org/draft-0{}/schema#"


def having(*names, **keywords):
    return {"type": "object", "properties": dict.fromkeys(names, INTEGER), **keywords}


def keys(*objects):
    return [dict.fromkeys(names, 1) for names in objects]


def when(tag, then):
    return {"if": {"properties": {"tag": {"const": tag}}, "required": ["tag"]}, "then": then}


@pytest.mark.parametrize(
    ("schema", "kept", "ruled_out"),
    [
        (having(*"ab", oneOf=[{"required": ["a"]}, {"required": ["b"]}]), keys("a", "b", "ac"), keys("", "ab")),
        ({"oneOf": [having("a", required=["a"]), having("b", required=["b"])]}, keys("a", "b"), keys("ab")),
        ({"oneOf": [having(name, additionalProperties=False) for name in "ab"]}, keys("a", "b"), keys("")),
        ({"oneOf": [{"type": "array", "items": each} for each in (INTEGER, STRING)]}, [[1], ["a"]], [[]]),
        ({"oneOf": [STRING, {"enum": ["ab", 1]}]}, ["", "a", "abc", "b", 1], ["ab"]),
        ({"oneOf": [{"const": 1}, {"const": 1.0}, {"const": True}]}, [True], [1]),
        (STRING | {"oneOf": [{"pattern": "^a"}, {"pattern": "b$"}]}, ["a", "b"], ["ab", "c"]),
        (STRING | {"oneOf": [{"format": "ipv4"}, {"format": "ipv6"}]}, ["1.1.1.1", "::1"], ["a"]),
        (INTEGER | {"oneOf": [{"maximum": 5}, {"minimum": 3}]}, [2, 6], [3, 5]),
        (INTEGER | {"not": {"enum": [0, 2]}}, [-1, 1, 3], [0, 2]),
        (
            having(*"abc", dependencies={"a": ["b"], "b": {"not": {"required": ["c"]}}}),
            keys("ab", "c"),
            keys("a", "bc"),
        ),
        (having(*"ab", dependentSchemas={"a": {"properties": {"b": False}}}), keys("a", "b"), keys("ab")),
        (having(*"abc", minProperties=2), keys("ab", "bc", "abc", "ad"), keys("a", "")),
        (having(*"abc", maxProperties=2), keys("", "ac", "b"), keys("abc", "abd")),
        (having("a", maxProperties=2, additionalProperties=INTEGER), keys("ax", "xy"), keys("axy", "xyz")),
        (having("a", "long", propertyNames={"maxLength": 2}), keys("a", ["xy"]), keys(["long"], ["xyz"])),
        (having("a", propertyNames={"maxLength": 2}, additionalProperties=STRING), [{"a": 1, "b": ""}], keys("b")),
        ({"patternProperties": {"^a": INTEGER, "b$": {"minimum": 2}}}, [{"a": 1, "ab": 2, "b": ""}], keys(["ab"])),
        ({"allOf": [having("a"), having("b")], "unevaluatedProperties": False}, keys("ab"), keys("ac")),
        ({"type": "array", "contains": {"const": 1}, "minContains": 2}, [[1, 1], [0, 1, 0, 1, 0]], [[], [1, 0]]),
        ({"prefixItems": [INTEGER, STRING], "items": False, "uniqueItems": True}, [[1, "a"]], [[1, 1]]),
        ({"type": "string", "format": "shoe-size"}, ["anything"], [1]),
        ({"type": "string", "format": "url"}, ["https://example.com"], [None]),
        ({"type": "string", "nullable": True}, ["a", None], [1]),
        ({"$ref": "#/$defs/a", "nullable": True, "$defs": {"a": INTEGER}}, [1, None], ["a"]),
        ({"type": "object", "properties": {"a": INTEGER | {"required": True}}}, keys("a"), keys("")),
        ({"allOf": [{"multipleOf": 0.25}, {"multipleOf": 0.1}], "enum": [0.25, 0.5]}, [0.5], [0.25]),
        ({"$schema": DRAFT.format(4), "$ref": "#a", "definitions": {"a": INTEGER | {"id": "#a"}}}, [1], [""]),
        ({"$schema": DRAFT.format(7), "$ref": "#a", "$defs": {"a": INTEGER | {"$anchor": "a"}}}, [1], [""]),
        ({"$ref": DRAFT.format(7) + "/definitions/nonNegativeInteger"}, [0], [-1]),
        ({"properties": {"a": {"$ref": "#", "required": ["b"]}}}, [{"a": {"b": 1}}], [{"a": {"a": {}, "b": 1}}]),
    ],
)
def test_a_rewrite(schema, kept, ruled_out):
    assert list(filter(SchemaLanguage(schema).has, kept + ruled_out)) == kept


@pytest.mark.parametrize(("count", "in_any_order"), [(5, True), (6, False)])
def test_a_set_has_every_subset_and_no_repeat(count, in_any_order):
    language = SchemaLanguage({"type": "array", "items": {"enum": list(range(count))}, "uniqueItems": True})
    subsets = [list(each) for size in range(count + 1) for each in itertools.combinations(range(count), size)]
    assert all(map(language.has, subsets))
    assert not any(language.has([*subset, item]) for subset in subsets for item in subset)
    assert language.has([3, 2, 1, 0, 4]) == in_any_order


def test_properties_come_in_the_order_of_the_keywords_that_declare_them():
    language = SchemaLanguage({"allOf": [having("c")], **having("b", "a"), "anyOf": [having("d")]})
    assert language.has_text('{"c":1,"b":1,"a":1,"d":1}') and not language.has_text('{"b":1,"c":1}')


def test_many_conditions_on_one_tag_do_not_multiply():
    conditions = [when(tag, {"required": [f"key{tag}"]}) for tag in range(40)]
    language = SchemaLanguage(having("tag", allOf=conditions))
    assert all(map(language.has, [{}, {"tag": 40}, {"tag": 39, "key39": 1}])) and not language.has({"tag": 39})


def test_a_branch_does_not_take_a_malformed_copy_of_another():
    branches = [{"properties": {name: having("x", required=["x"])}, "required": [name]} for name in "abcdefghij"]
    language = SchemaLanguage({"properties": dict.fromkeys("abcdefghij", True), "oneOf": branches})
    assert language.has({"j": {"x": 1}}) and not language.has({"a": {}, "j": {"x": 1}})


def test_large_unions():
    tagged = [{"type": "object", "properties": {"tag": {"const": tag}}, "required": ["tag"]} for tag in range(100)]
    language = SchemaLanguage({"oneOf": tagged + [{"const": f"word{number}"} for number in range(2000)]})
    assert language.has({"tag": 99}) and language.has("word1999") and not language.has({"tag": 100})


def test_no_comma_is_taken_when_no_key_is_left():
    schema = having("a", required=["a"], patternProperties={"^a$": INTEGER}, additionalProperties=False)
    assert "patternProperties" not in SchemaLanguage(schema).lark


PAIRS = {f"a{number}": [f"b{number}"] for number in range(9)}
CROWDED = having(*map(str, range(100)), dependentRequired={name: ["x"] for name in "abc"})


@pytest.mark.parametrize(
    ("part", "path", "valid", "still_ruled_out"),
    [
        ({"type": "array", "items": STRING, "uniqueItems": True}, "uniqueItems", ["b", "a"], [1]),
        ({"type": "array", "items": {"enum": list(range(13))}, "uniqueItems": True}, "uniqueItems", [2, 1], [13]),
        ({"oneOf": [INTEGER, {"type": "number"}]}, "oneOf", 1.5, "a"),
        (STRING | {"not": {"format": "date"}}, "not", "a", 1),
        (STRING | {"pattern": r"(a)\1", "maxLength": 2}, "pattern", "aa", "aaa"),
        ({"type": "object", "patternProperties": {r"(a)\1": INTEGER}}, r"patternProperties/(a)\1", {"aa": 1}, 1),
        ({"type": "array", "contains": INTEGER, "maxContains": 1}, "maxContains", [1], []),
        (having(dependentRequired=PAIRS), "dependentRequired/a", {"a8": 1, "b8": 1}, {"a0": 1}),
        ({"anyOf": [CROWDED, CROWDED | {"title": "again"}]}, "anyOf/0/dependentRequired", {"0": 1}, {"0": "a"}),
        (having(*map(str, range(30)), maxProperties=15), "maxProperties", {"0": 1}, {"0": "a"}),
        (having(anyOf=[having("a"), having("b")], unevaluatedProperties=False), "unevaluatedProperties", {"a": 1}, 1),
        (INTEGER | {"$dynamicRef": "#a"}, "$dynamicRef", 1, "a"),
        (having("a", minProperties=3), "minProperties", dict.fromkeys("abc", 1), {}),
        ({"const": 2**60}, "const", 2**60, "a"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_its_path_or_left_out(part, path, valid, still_ruled_out):
    schema = {"properties": {"a/b": part}}
    with pytest.raises(ValueError, match=re.escape(f"at #/properties/a~1b/{path}") + ".*`lenient`"):
        SchemaLanguage(schema)
    language = SchemaLanguage(schema, lenient=True)
    assert language.has({"a/b": valid}) and not language.has({"a/b": still_ruled_out})


def test_lenient_changes_nothing_that_can_be_enforced():
    schema = having(*"ab", oneOf=[{"required": ["a"]}, {"required": ["b"]}])
    assert SchemaLanguage(schema, lenient=True).lark == SchemaLanguage(schema).lark


def test_a_part_that_no_value_reaches_is_not_refused():
    unique = {"type": "array", "uniqueItems": True}
    assert SchemaLanguage({"anyOf": [INTEGER, unique], "type": "integer", "$defs": {"unused": unique}}).has(1)


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"properties": {"a\n": "string"}}, "#/properties/a\\n must be a schema, got 'string'"),
        ({"type": "str"}, "#/type must be one or more of"),
        ({"minLength": -1}, "#/minLength must be a whole number"),
        ({"maximum": "1"}, "#/maximum must be a number"),
        ({"required": "a"}, "#/required must be an array of strings"),
        ({"anyOf": {}}, "#/anyOf must be an array"),
        ({"items": {"$ref": "other.json"}}, "#/items/$ref must name a part of this schema"),
    ],
    ids=json.dumps,
)
@pytest.mark.parametrize("lenient", [False, True])
def test_a_malformed_schema_is_refused_by_its_path(schema, message, lenient):
    with pytest.raises(ValueError, match=re.escape(message)):
        SchemaLanguage(schema, lenient)
