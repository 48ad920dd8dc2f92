"""No invalid value may pass, by JSON Schema's own test suite and by `jsonschema` on random schemas."""

import json
import random
import re
from collections import Counter
from importlib.metadata import version

import jsonschema
import pytest

from tests.manual import ROOT
from tests.processors.schema_language import SchemaLanguage

SUITE = ROOT.parent / "shared" / "data" / "json-schema-suite.json"
KEYS, TYPES = ["a", "b", "ab"], ["null", "boolean", "integer", "number", "string", "array", "object"]
SCALARS = [None, True, False, 0, 1, 2, -1, 1.5, "", "a", "b", "ab", "ba"]
PATTERNS = ["^a", "b$", "a", "^[ab]$", "^(?!a)", "^(?=.*b)a", "^a|b$"]


def served(schema, lenient=False):
    try:
        return SchemaLanguage(schema, lenient)
    except ValueError:
        return None


@pytest.mark.skipif(not SUITE.exists(), reason="needs the JSON Schema test suite")
def test_the_official_suite():
    counts = Counter()
    for group in (group for groups in json.loads(SUITE.read_bytes()).values() for group in groups):
        if language := served(group["schema"]):
            counts["schemas"] += 1
            for case in group["tests"]:
                has = language.has(case["data"])
                assert case["valid"] or not has, (group["schema"], case["data"])
                counts.update(valid=case["valid"], kept=has)
    assert counts["schemas"] >= 297 and counts["kept"] >= 627
    assert counts["valid"] - counts["kept"] <= 12  # 10 break a format, which the suite takes for an annotation


def random_schema(chance, depth):
    if depth <= 0 and chance.random() < 0.3:
        return chance.choice([True, False, {"$ref": "#/$defs/shared"}, {"const": chance.choice(SCALARS)}])
    schema = {"type": chance.choice(TYPES + ["object", "array"] * depth)} if chance.random() < 0.6 else {}
    for _ in range(chance.randint(1, 3)):
        schema |= chance.choice(keywords(chance, depth, schema.get("type")))()
    return schema


def keywords(chance, depth, kind):
    def part():
        return random_schema(chance, depth - 1)

    def some(make, keys=KEYS):
        return {key: make() for key in chance.sample(keys, chance.randint(1, 2))}

    def names():
        return chance.sample(KEYS, chance.randint(1, 2))

    def small(*choices):
        return lambda: {chance.choice(choices): chance.randint(0, 2)}

    numbers = [small("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), lambda: {"multipleOf": 2}]
    strings = [small("minLength", "maxLength"), lambda: {"pattern": chance.choice(PATTERNS)}]
    arrays = [small("minItems", "maxItems")]
    objects = [small("minProperties", "maxProperties"), lambda: {"required": names()}]
    objects += [lambda: {"dependentRequired": some(names)}, lambda: {"additionalProperties": False}]
    logic = [lambda: {"enum": chance.sample(SCALARS, 4)}]
    if depth > 0:
        arrays += [lambda: {chance.choice(["items", "contains", "unevaluatedItems"]): part()}]
        arrays += [lambda: {"prefixItems": [part(), part()]}]
        arrays += [lambda: {"uniqueItems": True, "items": {"enum": chance.sample(SCALARS, 3)}}]
        objects += [lambda: {"properties": some(part)}] * 3 + [lambda: {"dependentSchemas": some(part)}]
        objects += [lambda: {chance.choice(["additionalProperties", "unevaluatedProperties"]): part()}]
        objects += [lambda: {"patternProperties": some(part, PATTERNS)}]
        objects += [lambda: {"propertyNames": chance.choice([*strings, lambda: {"enum": names()}])()}]
        logic += [lambda: {chance.choice(["oneOf", "oneOf", "anyOf", "allOf"]): [part(), part()]}] * 3
        logic += [lambda: {"not": part()}, lambda: {"if": part(), "then": part(), "else": part()}]
    by_type = {"integer": numbers, "number": numbers, "string": strings, "array": arrays, "object": objects}
    return logic + by_type.get(kind, [] if kind else objects + chance.choice([numbers, strings, arrays]))


def random_value(chance, depth=2):
    kind = chance.random() if depth else 1
    if kind < 0.4:
        return {key: random_value(chance, depth - 1) for key in chance.sample([*KEYS, "c"], chance.randint(0, 3))}
    if kind < 0.6:
        return [random_value(chance, depth - 1) for _ in range(chance.randint(0, 3))]
    return chance.choice(SCALARS)


def random_case(seed):
    chance = random.Random(seed)
    shared = {"type": ["object", "integer"], "properties": {"a": {"$ref": "#"}}, "required": ["b"]}
    schema = random_schema(chance, chance.randint(1, 3)) | {"$defs": {"shared": shared}}
    return chance, schema, jsonschema.Draft202012Validator(schema)


def random_outputs(language, chance):
    """Python's `$` also matches before a last line break, and llguidance 1.7 lets a key be spelled with escapes."""
    unlike = r"\\[nu/]" if version("llguidance").startswith("1.7.") else r"\\n"
    texts = filter(None, (language.random_text(chance, 60) for _ in range(6)))
    return [json.loads(text) for text in texts if not re.search(unlike + r"|\d[eE][-+\d]", text)]


def check_random_schema(seed):
    chance, schema, validator = random_case(seed)
    values = [random_value(chance) for _ in range(30)]
    valid = [value for value in values if validator.is_valid(value)]
    if not (language := served(schema)):
        relaxed = served(schema, lenient=True)
        kept = sum(map(relaxed.has, valid)) if relaxed else 0
        return Counter(refused=1, valid_if_lenient=len(valid), kept_if_lenient=kept)
    allowed = list(filter(language.has, values))
    for value in allowed + random_outputs(language, chance):
        assert validator.is_valid(value), (seed, schema, value)
    return Counter(served=1, valid=len(valid), kept=len(allowed))


def test_random_schemas():
    counts = sum(map(check_random_schema, range(400)), Counter())
    assert counts["served"] > 200  # most of the others have no values
    assert counts["kept"] > 0.98 * counts["valid"]
    assert counts["kept_if_lenient"] > 0.95 * counts["valid_if_lenient"]
