"""Every text that a schema with few values allows: how its numbers are spelled, and that none leads nowhere."""

import json
import random
from importlib.metadata import version

import jsonschema
import pytest

from logitsmith import InvalidRequest
from tests.processors.test_json_schemas import record
from tests.processors.toy import Toy


@pytest.fixture(scope="module")
def toy():
    return Toy()


def all_texts(toy, schema):
    """Without the optional spaces. Each one validates, and no prefix is a dead end."""
    toy.start(structured_outputs={"json": schema})
    prefixes, texts = [b""], set()
    for prefix in prefixes:
        toy.sampler.sync("a", list(prefix))
        allowed = toy.allowed()
        assert allowed and len(prefixes) < 500, prefix
        prefixes += [prefix + bytes([byte]) for byte in allowed if byte < 256 and byte != ord(" ")]
        if toy.eos[0] in allowed:
            jsonschema.validate(json.loads(prefix), schema)
            texts.add(prefix.decode())
    return texts


@pytest.mark.parametrize(
    ("schema", "texts"),
    [
        ({"enum": [0.0, 0.5, 1.0]}, "0 0.0 0.5 1 1.0"),
        ({"enum": [1, 10.0, 10.5, "a", None, True]}, '1 10 10.0 10.5 "a" null true'),
        ({"const": 1e3}, "1000 1000.0"),
        ({"const": 99999999999999.0}, "99999999999999 99999999999999.0"),
        ({"const": -0.0}, "-0 0 0.0"),
        ({"const": 1e-7}, "0.0000001"),
        ({"type": "number", "enum": [2.0, "a"]}, "2 2.0"),
        ({"type": "integer", "enum": [2.0, 2.5]}, "2"),
        ({"enum": [0.0, 1.0, 2.0], "exclusiveMinimum": 0, "exclusiveMaximum": 2}, "1 1.0"),
        ({"enum": [1.0, 2.0], "const": 2.0, "allOf": [{"minimum": 0}]}, "2 2.0"),
        ({"enum": [1.0, 1.5, 1.75], "multipleOf": 0.5}, "1 1.0 1.5"),
        ({"const": [1.0, {"a": 2.0}]}, '[1,{"a":2}] [1.0,{"a":2}] [1,{"a":2.0}] [1.0,{"a":2.0}]'),
        (record(const={"enum": [3.0]}, enum={"const": 4}), '{"const":3,"enum":4} {"const":3.0,"enum":4}'),
        ({"$ref": "#/$defs/a", "$defs": {"a": {"oneOf": [{"const": 5.0}, {"type": "null"}]}}}, "5 5.0 null"),
    ],
    ids=str,
)
def test_a_constant_can_be_spelled_as_the_schema_writes_it(toy, schema, texts):
    assert all_texts(toy, schema) == set(texts.split())


def test_a_negative_whole_float(toy):
    with_decimal = set() if version("llguidance").startswith("1.7.") else {"-1.0", "-20.0"}
    assert all_texts(toy, {"enum": [-1.0, -20.0]}) == {"-1", "-20"} | with_decimal


def test_a_constant_of_many_digits_keeps_its_last_bit(toy):
    chance = random.Random(0)
    for number in [1e-30, 0.1 + 0.2, *(chance.uniform(-1, 1) * 10 ** chance.randint(-9, 14) for _ in range(40))]:
        assert {float(text) for text in all_texts(toy, {"const": number})} == {number}


LOOP = {"$ref": "#/$defs/loop"}


@pytest.mark.parametrize(
    "loop",
    [
        record(next=LOOP),
        {"type": "array", "items": LOOP, "minItems": 1},
        {"type": "array", "prefixItems": [{"const": 1}, LOOP], "minItems": 2},
        {"anyOf": [record(a=LOOP), record(b={"allOf": [LOOP]})]},
    ],
    ids=str,
)
def test_a_reference_that_can_never_end_is_no_way_to_go(toy, loop):
    definitions = {"$defs": {"loop": loop}}
    assert all_texts(toy, definitions | {"anyOf": [LOOP, {"const": 1}]}) == {"1"}
    assert all_texts(toy, definitions | record(a=LOOP) | {"required": []}) == {"{}"}
    assert all_texts(toy, definitions | {"type": "array", "items": LOOP}) == {"[]"}
    with pytest.raises(InvalidRequest, match="no text fits"):
        toy.start(structured_outputs={"json": definitions | record(a=LOOP)})
