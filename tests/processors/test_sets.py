"""Sets of free strings and integers, which a mask keeps from repeating an item."""

import json

import jsonschema
import pydantic
import pytest
import torch

from logitsmith import ByteTokenizer, InvalidRequest, Sampler, SamplingParams
from tests.processors.toy import Toy

STRINGS, INTEGERS = (pydantic.TypeAdapter(set[kind]).json_schema() for kind in (str, int))
LIST = {"type": "array", "items": {"type": "string"}}
# Tokens that hold several parts of a set.
AWKWARD = ['","', '""', '"a"', 'a",', '"]', ',"a"', '["a","a"', '["', ' "a"', ",0", "1,", "1]", ",1,", "[1,1]", "-0"]
AWKWARD += ["[-0", "\\u", "u0061", "\\/", '\\"', '":[', '"],"', " 1,", '["\\u']


class Node(pydantic.BaseModel, extra="forbid"):
    a: set[str] = pydantic.Field(min_length=2)
    b: dict[str, frozenset[pydantic.NonNegativeInt]] = {}
    c: tuple[list[int], set[int | str]] | None = None
    d: "Node | None" = None


@pytest.fixture(scope="module")
def toy():
    return Toy()


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


@pytest.mark.parametrize(
    ("schema", "text", "barred", "allowed"),
    [
        (STRINGS, '["ab","b","ab', '"', "c"),
        (STRINGS, '["ab","a', "", '"b'),
        (STRINGS, '["a\\"","a\\"', '"', "\\"),
        (STRINGS, '["", "', '"', ",]"),
        (INTEGERS, "[12,12", ",]", "0"),
        (INTEGERS, "[12,1", "", ",]2"),
        (INTEGERS, "[0,", "0", "1- "),
        (INTEGERS | {"items": {"type": "integer", "maximum": 2**53}}, "[1,1", "]", "0"),
        (record(a=STRINGS, b=STRINGS), '{"a":["x"],"b":["x', "", '"'),
        (record(a=LIST, b=STRINGS), '{"a":["x","x', "", '"'),
        (record(a=LIST, b=STRINGS), '{"a":["[x","[x"], "b": ["x", "x', '"', "x"),
        ({"type": "array", "items": STRINGS}, '[["x"],["x', "", '"'),
        ({"type": "array", "prefixItems": [LIST], "items": STRINGS}, '[["x","x"],["x","x', '"', "x"),
        ({"type": "object", "additionalProperties": STRINGS}, '{"é":["x","x', '"', "x"),
        ({"anyOf": [STRINGS, {"type": "array"}]}, "[true,tru", "", "e"),
        ({"anyOf": [record(a=STRINGS), {"required": ["b"]}]}, '{"b":1,"a":[null,nul', "", "l"),
        ({"anyOf": [STRINGS, {"type": "array"}]}, "[1.5,1.5", "", ",]"),
    ],
)
def test_only_the_end_of_a_repeat_is_barred(toy, schema, text, barred, allowed):
    toy.start(text.encode(), structured_outputs={"json": schema})
    assert not set(toy.ids(*barred)) & toy.allowed()
    assert toy.allows(*allowed)


def test_a_rewind_forgets_the_items_that_it_drops(toy):
    toy.start(b"[1,2,1", structured_outputs={"json": INTEGERS})
    assert not toy.allows("]")
    toy.sampler.sync("a", list(b"[2,1"))
    assert toy.allows("]")


def test_drafts_count_as_items_only_until_they_are_dropped(toy):
    toy.start(b"[1,", structured_outputs={"json": INTEGERS})
    logits = torch.zeros(4, toy.size)
    logits[:, ord("]")] = 1000
    tokens = toy.sampler.step(logits, ["a"], drafts={"a": list(b"2,2")}).token_ids.tolist()
    assert [token == ord("]") for token in tokens] == [False, True, False, False]
    toy.sampler.commit(["a"], [list(b"3,2")])
    assert toy.allows("]")


def test_a_repeat_in_the_given_output_fails_the_sequence(toy):
    toy.start(b"[1,1,", structured_outputs={"json": INTEGERS})
    assert "an item of a set is repeated" in toy.step().errors["a"]


def test_thinking_is_not_read_as_the_value(toy):
    fields = {"structured_outputs": {"json": INTEGERS}, "structured_outputs_after_thinking": True}
    toy.start(b'[2,"</think>[1,2', prompt="<think>", **fields)
    assert toy.allows("]")
    toy.sampler.commit(["a"], [ord(",")])
    toy.sampler.commit(["a"], [ord("1")])
    assert not toy.allows("]")


@pytest.mark.parametrize(
    "language",
    [
        {"json": STRINGS | {"items": {"type": "string", "maxLength": 3}}},
        {"json": STRINGS | {"items": {"type": "integer", "minimum": -99}}},
        {"json": STRINGS | {"items": {"type": "number"}}},
        {"json": {"anyOf": [STRINGS, {"type": "array", "items": {"const": "a"}}]}},
        {"json": STRINGS, "finish_in_budget": True},
    ],
)
def test_a_set_whose_repeat_could_be_a_dead_end_is_refused(toy, language):
    with pytest.raises(InvalidRequest, match=r"uniqueItems: .*`lenient`"):
        toy.start(structured_outputs=language, max_tokens=20)


@pytest.mark.parametrize("schema", [STRINGS, INTEGERS, Node.model_json_schema()], ids=["strings", "integers", "nested"])
def test_a_model_that_likes_to_repeat_never_does(schema):
    tokens = [b"", *(bytes([byte]) for byte in range(32, 127)), *map(str.encode, AWKWARD)]
    sampler = Sampler(len(tokens), eos_token_ids=0, tokenizer=ByteTokenizer(tokens, special_token_ids=[0]))
    liked = {*AWKWARD, *'",,[]{}:01abcd-\\'}
    row = torch.tensor([0.0 if data.decode() in liked else -8.0 for data in tokens])
    row[[tokens.index(closing) for closing in (b'"', b",", b"]", b"}")]] = 2
    outputs = dict.fromkeys(range(150), b"")
    for seed in outputs:
        sampler.add(seed, SamplingParams(structured_outputs={"json": schema}, seed=seed))
    running, values = list(outputs), []
    for _ in range(120):
        if not running:
            break
        step = sampler.step(row.repeat(len(running), 1), running)
        assert not step.errors
        for seed, token in zip(list(running), step.token_ids.tolist(), strict=True):
            outputs[seed] += tokens[token]
            if not token:
                running.remove(seed)
                values.append(json.loads(outputs[seed]))
    for value in values:
        jsonschema.validate(value, schema)
    assert len(values) > 100
    assert sum(len(value) > 1 for value in values) > 15
