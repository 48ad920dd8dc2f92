"""What pydantic and Zod write for ordinary types is served, and keeps the values that people would want."""

import collections
import datetime
import decimal
import enum
import fractions
import ipaddress
import json
import pathlib
import random
import re
import uuid
from typing import Annotated, Any, Literal, NamedTuple

import jsonschema
import pydantic
import pytest
from pydantic import BaseModel, Field
from typing_extensions import TypedDict

from tests.processors.schema_language import SchemaLanguage

ID = "123e4567-e89b-42d3-a456-426614174000"
Colour = enum.Enum("Colour", {name: name for name in ("red", "green", "blue")})
Month = enum.IntEnum("Month", "jan feb mar apr may jun jul aug sep oct nov dec")


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog", "puppy"] = "dog"
    name: str


class Leaf(BaseModel):
    op: Literal["leaf"] = "leaf"
    value: float


class Sum(BaseModel):
    op: Literal["sum"] = "sum"
    terms: list[Annotated["Leaf | Sum", Field(discriminator="op")]]


class Tree(BaseModel):
    left: "Tree | None" = Field(None, description="A reference with a sibling")


class Point(NamedTuple):
    x: int
    y: int = 0


class Film(TypedDict, total=False):
    title: str
    year: int


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]
Slug = Annotated[str, Field(pattern="^[a-z][a-z0-9-]*$", max_length=200)]

# A type, values that it should keep, and values that it must not.
PYDANTIC = [
    (Pet, [{"kind": "cat"}, {"kind": "puppy", "name": "Rex"}], [{}, {"lives": 1}, {"kind": "dog"}]),
    (list[Pet | None], [[None, {"kind": "cat", "lives": 1}]], [[{}]]),
    (Annotated[Pet | Leaf, Field()], [{"value": 1}, {"kind": "cat"}], [{}]),
    (Sum, [{"terms": [{"op": "sum", "terms": [{"op": "leaf", "value": 1.5}]}]}], [{"terms": [{"value": 1}]}]),
    (Tree, [{"left": {"left": None}}], [{"left": 1}]),
    (Point, [[1], [1, 2]], [[], [1, 2, 3]]),
    (Film, [{}, {"year": 1}], [{"year": "x"}]),
    (tuple[int, str], [[1, "a"]], [[1]]),
    (tuple[int, ...], [[], [1, 1]], [["a"]]),
    (tuple[()], [[]], [[1]]),
    (collections.deque[int], [[1, 1]], [[None]]),
    (set[Colour], [[], ["blue", "red"], ["green", "red", "blue"]], [["red", "red"], ["red", "blue", "red"]]),
    (frozenset[Month], [[1, 2, 12], list(range(1, 13))], [[1, 1], [1, 2, 2]]),
    (set[bool | None], [[None, True, False]], [[True, True]]),
    (Annotated[set[Annotated[int, Field(ge=1, le=40)]], Field(min_length=1, max_length=2)], [[40, 1]], [[], [7, 7]]),
    (dict[Colour, int], [{}, {"red": 1, "blue": 2}], [{"pink": 1}]),
    (dict[Literal["a", "b"], Pet], [{"b": {"kind": "cat"}}], [{"c": {"kind": "cat"}}]),
    (dict[int, str], [{"1": "a", "20": "b"}], [{"1": 1}]),
    (dict[uuid.UUID, int], [{ID: 1}], [{"a": 1}]),
    (dict[pydantic.UUID4, int], [{ID: 1}], [{"a": 1}]),
    (dict[datetime.date, float], [{"2024-01-31": 1.5}], [{"2024-04-31": 1}]),
    (dict[datetime.datetime, int], [{"2024-01-31T10:00:00Z": 1}], [{"2024-01-31": 1}]),
    (dict[pydantic.AnyUrl, int], [{"https://example.com/a?b=1": 1}], [{"a b": 1}]),
    (dict[pathlib.Path, int], [{"a/b": 1}], []),
    (dict[Slug, int], [{"a-1": 1}], [{"a": "x"}]),
    (dict[Annotated[str, Field(min_length=2, max_length=300)], int], [{"ab": 1, "x" * 300: 2}], [{"a": 1}]),
    (Annotated[dict[str, int], Field(min_length=1, max_length=2)], [{"a": 1, "b": 2}], [{}, dict.fromkeys("abc", 1)]),
    (Annotated[dict[Colour, int], Field(min_length=2)], [{"red": 1, "blue": 2}], [{"red": 1}]),
    (dict[str, Any], [{"a": [None, {}]}], [[]]),
    (pydantic.JsonValue, [{"a": [1]}], []),
    (uuid.UUID, [ID], ["a"]),
    (pydantic.UUID4, [ID], [ID.replace("-42", "-12")]),
    (pathlib.Path, ["/tmp/a b"], [1]),
    (pydantic.FilePath, ["a.txt"], []),
    (bytes, ["é"], []),
    (pydantic.Base64Bytes, ["aGk="], []),
    (pydantic.SecretStr, ["x"], []),
    (pydantic.HttpUrl, ["https://example.com/a?b=1#c"], ["a b"]),
    (pydantic.AnyUrl, ["ftp://example.com"], [""]),
    (pydantic.PostgresDsn, ["postgres://a,b/c"], []),
    (pydantic.IPvAnyAddress, ["::1"], []),
    (ipaddress.IPv4Address, ["10.0.0.1"], ["10.0.0"]),
    (ipaddress.IPv6Network, ["::/64"], []),
    (decimal.Decimal, [1.5, "1.50"], [None]),
    (Annotated[decimal.Decimal, Field(gt=0, max_digits=5, decimal_places=2)], [1.25, "1.25"], [0]),
    (fractions.Fraction, ["1/3"], []),
    (complex, ["1+2j"], []),
    (re.Pattern, ["a+"], []),
    (pydantic.ByteSize, [1, "1.5 KiB"], [-1]),
    (pydantic.Json[int], ["1"], [1]),
    (datetime.datetime, ["2024-01-31T10:00:00Z"], ["today"]),
    (datetime.timedelta, ["P1DT2H"], ["1h"]),
    (Annotated[float, Field(gt=0, le=1, multiple_of=0.25)], [0.75, 1], [0, 0.3]),
    (Literal[1, "a", None], [1, None], [True]),
]


@pytest.mark.parametrize(("annotation", "wanted", "invalid"), PYDANTIC, ids=range(len(PYDANTIC)))
def test_a_pydantic_type(annotation, wanted, invalid):
    check(pydantic.TypeAdapter(annotation).json_schema(), wanted, invalid)


@pytest.mark.parametrize("annotation", [Pet, Sum, set[Month], dict[Colour, Pet], pydantic.UUID4], ids=range(5))
def test_pydantic_reads_every_output(annotation):
    adapter, chance = pydantic.TypeAdapter(annotation), random.Random(0)
    language = SchemaLanguage(adapter.json_schema())
    texts = list(filter(None, (language.random_text(chance) for _ in range(20))))
    assert len(texts) >= 10
    for text in texts:
        adapter.validate_json(text)


@pytest.mark.parametrize(
    ("annotation", "keyword", "value"),
    [
        (set[str], "uniqueItems", ["b", "a"]),
        (frozenset[int], "uniqueItems", [2, 1]),
        (Annotated[dict[str, int], Field(min_length=2)], "minProperties", {"a": 1, "b": 2}),
        (dict[Month, int], "propertyNames", {"1": 1}),
    ],
)
def test_a_type_that_no_grammar_can_enforce_needs_lenient(annotation, keyword, value):
    schema = pydantic.TypeAdapter(annotation).json_schema()
    with pytest.raises(ValueError, match=f"at #/{keyword}: .*`lenient`"):
        SchemaLanguage(schema)
    assert SchemaLanguage(schema, lenient=True).has(value)


def text(pattern, **keywords):
    return {"type": "string", "pattern": pattern, **keywords}


def record(names, **keywords):
    return {"type": "object", "propertyNames": names, "additionalProperties": {"type": "number"}, **keywords}


def tagged(tag):
    return {"type": "object", "properties": {"k": {"const": tag}}, "required": ["k"], "additionalProperties": False}


# The forms that Zod 4 and zod-to-json-schema write, and the pattern of pydantic 2.12's `Decimal`.
OTHERS = [
    (record({"type": "string"}), [{"a": 1, "": 2}], [{"a": "x"}]),
    (record({"type": "string", "enum": ["a", "b"]}, required=["a", "b"]), [{"a": 1, "b": 2}], [{"a": 1}]),
    (record(text(r"^-?\d+(?:\.\d+)?$")), [{"-1.5": 1}], [{"a": 1}]),
    (record(text("^[0-9a-f-]{14}4[0-9a-f-]{21}$", format="uuid")), [{ID: 1}], [{ID.replace("-42", "-12"): 1}]),
    ({"oneOf": [tagged("a"), tagged("b")]}, [{"k": "b"}], [{"k": "c"}]),
    ({"type": "object", "properties": {"never": {"not": {}}}}, [{}], [{"never": None}]),
    ({"type": "array", "items": {"anyOf": [{"not": {}}, {"type": "string"}]}}, [["a"]], [[None]]),
    ({"anyOf": [{"type": "number"}, record({"type": "string"}, additionalProperties={"$ref": "#"})]}, [{"a": {}}], []),
    ({"type": "string", "enum": ["a"], "nullable": True}, ["a", None], []),
    (text("^[0-9a-z]+$", format="cuid2"), ["a1"], ["A"]),
    (text(r"^(?!\.)(?!.*\.\.)[\w.]*\w@([a-z]+\.)+[a-z]{2,}$", format="email"), ["a.b@c.de"], ["a..b@c.de", ".a@c.de"]),
    (text(r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+D)?(T(?=\d)(\d+H)?)?)$", format="duration"), ["P1DT2H", "P1W"], ["PT"]),
    (text(r"^(?=.{1,253}\.?$)[a-z]{1,63}(?:\.[a-z]{1,63})*\.?$", format="hostname"), ["a.bc"], ["a." * 127 + "b"]),
    (text(r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"), ["-1.50", ".5"], ["", "-."]),
    (text(r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"), ["123.45"], ["+"]),
    ({"type": "number", "minimum": -1.7976931348623157e308, "maximum": 1.7976931348623157e308}, [-1.5], ["1"]),
]


@pytest.mark.parametrize(("schema", "wanted", "invalid"), OTHERS, ids=range(len(OTHERS)))
def test_a_form_that_another_library_writes(schema, wanted, invalid):
    check(schema, wanted, invalid)


def check(schema, wanted, invalid):
    language, chance = SchemaLanguage(schema), random.Random(0)
    assert [value for value in wanted + invalid if language.has(value)] == wanted
    for output in filter(None, (language.random_text(chance, 60) for _ in range(3))):
        assert output == "null" or jsonschema.Draft202012Validator(schema).is_valid(json.loads(output)), output
