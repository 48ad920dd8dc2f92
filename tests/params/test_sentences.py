"""A refusal reads as a plain sentence for each wrong value, in the words of JSON and not pydantic's or Python's."""

import collections
import dataclasses
import datetime
import decimal
import enum
import ipaddress
import math
import pathlib
import random
import re
import uuid
from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, NamedTuple

import pydantic
import pytest
from pydantic import Field
from pydantic_core import PydanticCustomError
from pydantic_core._pydantic_core import list_all_errors

from logitsmith import InvalidRequest, Processor, SamplingParams
from logitsmith.cli import main
from logitsmith.params.errors import faults_of, from_validation_error
from logitsmith.registry.config import validate_config
from logitsmith.server.openai.chat_request import ChatRequest
from logitsmith.server.openai.protocol import CompletionRequest

FOREIGN_WORDS = re.compile(
    r"tuple|frozen|dictionary|deque|\bvalid|\binput\b|instance of|should|constrained|function-|literal\[|\[key\]|"
    r"(?-i:\b(None|True|False|nan|inf|Cat|Dog|Colour|Point|Pair|int|str|float|bool)\b)",
    re.IGNORECASE,
)
FORM = re.compile(r"(?P<path>\w+(\.\w+|\[[^\]]+\])*): (?P<rule>[a-z][^;]*?)(, got (?P<value>.+))?")
WRONG = [
    *(1.5, -7, 10**30, 10**400, math.nan, -math.inf, True, "", "x", "(", "\ud800", "x" * 2000),
    *([], [None], [1.5], [[]], [1, 2, []], ["a"] * 300, [{"kind": "cat", "lives": []}]),
    *({}, {"x": None}, {"1": "x"}, {"kind": "x"}, {"kind": "dog"}, {"type": "json_schema"}, {"json": "{"}),
    *({"method": "beam", "width": 1.5}, {"choice": []}, {"max_pattern_size": 3}, {"logitsmith": 3}),
]
BODIES = {CompletionRequest: {"prompt": "a"}, ChatRequest: {"messages": [{"role": "user", "content": "a"}]}}


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int | Literal["many"] = 9


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    lives: list[int] = []
    dog: str  # also the tag that pydantic puts in a path


@dataclasses.dataclass
class Point:
    x: int | list[int]


class Pair(NamedTuple):
    x: int | bool
    y: int


class Tree(pydantic.BaseModel):
    x: "int | list[Tree]" = Field(0, validation_alias=pydantic.AliasChoices("x", pydantic.AliasPath("deep", "x")))


def raising(error):
    def validate(value):
        raise error

    return Annotated[int, pydantic.AfterValidator(validate)]


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]
TYPES = [
    *(int | str, bool | list[int], pydantic.PositiveInt | Literal["auto"] | None, list[int] | list[str]),
    *(Cat | Dog, Pet, list[Pet | int], dict[int | bool, int | list[int]], Point, Pair, Tree, Colour),
    *(set[int], frozenset[str], tuple[int, int | bool], Sequence[int | bool], collections.deque[int]),
    *(Mapping[str, int], datetime.date, datetime.datetime, datetime.time, datetime.timedelta, decimal.Decimal),
    *(uuid.UUID, pathlib.Path, pydantic.HttpUrl, pydantic.SecretStr, ipaddress.IPv4Address, re.Pattern, bytes),
    *(pydantic.Json[int], pydantic.ByteSize, pydantic.StrictInt, pydantic.RootModel[int | bool]),
    pydantic.constr(pattern="^a$") | pydantic.conlist(int, min_length=2),
]


def refusal_of(read, *args, **named):
    with pytest.raises(InvalidRequest) as refused:
        read(*args, **named)
    return str(refused.value)


def read_body(kind, fields):
    kind.parse(BODIES[kind] | fields).prompts()


def read_config(model, value):
    validate_config(model, {"f": value}, "p")


def model_with(annotation):
    return pydantic.create_model("Config", f=(annotation, ...))


def plain_faults(read, *args, **named):
    """How many faults the call has, after checking each."""
    try:
        read(*args, **named)
    except InvalidRequest as error:
        faults = [str(fault) for fault in faults_of(error)]
    else:
        return 0
    forms = [FORM.fullmatch(fault) for fault in faults]
    assert all(forms), faults
    assert len({form["path"] for form in forms}) == len(faults), faults
    for fault, form in zip(faults, forms, strict=True):
        assert not FOREIGN_WORDS.search(fault), fault
        assert fault.count("got ") <= 1, fault
        assert ": " not in form["rule"] or "{" in form["rule"], fault
        assert form["value"] is None or "required" not in form["rule"], fault
    return len(faults)


def test_every_parameter_is_refused_in_plain_words():
    for name in SamplingParams.model_fields:
        assert sum(plain_faults(SamplingParams, **{name: value}) for value in WRONG), name


@pytest.mark.parametrize("kind", BODIES)
def test_every_field_of_a_body_is_refused_in_plain_words(kind):
    choose = random.Random(0).sample
    counts = [plain_faults(read_body, kind, {name: value}) for name in kind.model_fields for value in choose(WRONG, 12)]
    assert sum(counts) > len(counts) / 2


def test_every_ordinary_type_of_a_config_is_refused_in_plain_words():
    for annotation in TYPES:
        model = model_with(annotation)
        assert sum(plain_faults(read_config, model, value) for value in WRONG), annotation


def test_every_type_of_error_that_pydantic_has_is_reworded():
    for known in list_all_errors():
        context = {name: 3 if value in (0, None) else "abc" for name, value in (known["example_context"] or {}).items()}
        details = {"type": known["type"], "loc": ("f",), "input": 5, "ctx": context}
        if known["type"] in ("value_error", "assertion_error"):
            details["ctx"] = {"error": ValueError("must be odd")}
        error = pydantic.ValidationError.from_exception_data("Config", [details])
        sentence = str(from_validation_error(error))
        assert FORM.fullmatch(sentence), sentence
        assert not FOREIGN_WORDS.search(sentence), sentence
        assert error.errors()[0]["msg"].lower() not in sentence.lower(), sentence


@pytest.mark.parametrize(
    ("fields", "sentence"),
    [
        ({"top_k": 1.5}, "top_k: must be a whole number, got 1.5"),
        ({"top_p": 2}, "top_p: must be at most 1, got 2"),
        ({"top_p": True}, "top_p: must be a number, got true"),
        ({"top_p": math.nan}, "top_p: must be a finite number, got NaN"),
        ({"typical_p": 0}, "typical_p: must be more than 0, got 0"),
        ({"logprobs": 2000}, "logprobs: must be at most 1,024, got 2000"),
        ({"stats": "maybe"}, "stats: must be true or false, got 'maybe'"),
        ({"logprobs_mode": 1}, "logprobs_mode: must be 'raw', 'temperature' or 'processed', got 1"),
        ({"allowed_token_ids": []}, "allowed_token_ids: must not be empty, got []"),
        ({"stop": 5}, "stop: must be a list, got 5"),
        ({"stop": ["a", None]}, "stop[1]: must be text, got null"),
        ({"stop": ["a"] * 257}, "stop: must have at most 256 items, got 257"),
        ({"logit_bias": {"x": 1}}, "logit_bias: each key must be a token id, got 'x'"),
        ({"logit_bias": {"1": "x"}}, "logit_bias['1']: must be a number, got 'x'"),
        ({"after_thinking": 1}, "after_thinking: must be an object, got 1"),
        ({"confidence_stop": {"window": 8}}, "confidence_stop.threshold: is required"),
        ({"search": {}}, "search.method: must be one of best_of, beam, smc, mh"),
        ({"extra_args": {"a": math.inf}}, "extra_args: must hold no NaN or infinity, got {'a': Infinity}"),
        (
            {"structured_outputs": {"json": "[1,,"}},
            "structured_outputs.json: must be JSON (expecting value at column 4), got '[1,,'",
        ),
        (
            {"search": {"method": "beam"}, "confidence_stop": {"threshold": 1}},
            "confidence_stop: cannot be used with beam search, which draws no tokens, got {'threshold': 1.0}",
        ),
        (
            {"stop": "a", "structured_outputs": {"regex": "a", "finish_in_budget": True}},
            "stop: cannot be used with finish_in_budget, since it could cut the output short, got ['a']",
        ),
    ],
    ids=lambda given: None if isinstance(given, str) else "",
)
def test_the_sentence_for_a_parameter(fields, sentence):
    assert refusal_of(SamplingParams, **fields) == sentence


@pytest.mark.parametrize(
    ("fields", "sentence"),
    [
        ({"prompt": None, "stream": 1}, "prompt: is required; stream: must be true or false, got 1"),
        ({"response_format": {}}, "response_format.type: is required"),
        ({"guided_choice": ["a", 1]}, "guided_choice[1]: must be text, got 1"),
        ({"n_predict": 1.5}, "n_predict: must be a whole number, got 1.5"),
        ({"top_a": 0.5}, "top_a: top-a sampling is not supported (see min_p), got 0.5"),
    ],
)
def test_the_sentence_for_a_body(fields, sentence):
    assert refusal_of(read_body, CompletionRequest, fields) == sentence


@pytest.mark.parametrize(
    ("annotation", "value", "sentence"),
    [
        (int | str, 1.5, "p.f: must be a whole number or text, got 1.5"),
        (int | float, "x", "p.f: must be a number, got 'x'"),
        (bool | list[int], 1.5, "p.f: must be true, false or a list, got 1.5"),
        (bool | list[int], [1, "x"], "p.f[1]: must be a whole number, got 'x'"),
        (list[int] | list[str], [None], "p.f[0]: must be a whole number or text, got null"),
        (pydantic.PositiveInt | list[int] | Literal["auto"], 0, "p.f: must be more than 0 or 'auto', got 0"),
        (pydantic.constr(min_length=2) | int, "x", "p.f: must have at least 2 characters, got 'x'"),
        (Cat | Dog, 1, "p.f: must be an object, got 1"),
        (Cat | Dog, {"kind": "cow"}, "p.f.kind: must be 'cat' or 'dog', got 'cow'"),
        (Cat | Dog, {"kind": "dog"}, "p.f.dog: is required"),
        (Cat | Dog, {"kind": "cat", "lives": []}, "p.f.lives: must be a whole number or 'many', got []"),
        (Cat | Dog, {"kind": "dog", "dog": "a", "lives": [""]}, "p.f.lives[0]: must be a whole number, got ''"),
        (Pet, {}, "p.f.kind: is required"),
        (Pet, {"kind": 5}, "p.f.kind: must be 'cat' or 'dog', got 5"),
        (Pet, {"kind": "dog", "dog": 1}, "p.f.dog: must be text, got 1"),
        (dict[int | bool, int], {"x": 1}, "p.f: each key must be a whole number, true or false, got 'x'"),
        (dict[str, int | bool], {"int": []}, "p.f.int: must be a whole number, true or false, got []"),
        (Point, {"x": "a"}, "p.f.x: must be a whole number or a list, got 'a'"),
        (Tree, {"x": [{"deep": {"x": "a"}}]}, "p.f.x[0].deep.x: must be a whole number or a list, got 'a'"),
        (tuple[int, int], [1], "p.f[1]: is required"),
        (frozenset[int], 1, "p.f: must be a list, got 1"),
        (Colour, "blue", "p.f: must be 'red' or 'green', got 'blue'"),
        (Literal[Colour.RED, "a, or b", None], 1, "p.f: must be 'red', 'a, or b' or null, got 1"),
        (ipaddress.IPv4Address, "x", "p.f: must be an IPv4 address, got 'x'"),
        (raising(ValueError("Must be odd.")), 2, "p.f: must be odd, got 2"),
        (raising(ValueError("URLs only")), 2, "p.f: URLs only, got 2"),
        (raising(ValueError("must be odd, got two")), 2, "p.f: must be odd, got two"),
        (raising(AssertionError()), 2, "p.f: is not allowed, got 2"),
        (raising(PydanticCustomError("too_long", "Is too long")), 2, "p.f: is too long, got 2"),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_the_sentence_for_a_config(annotation, value, sentence):
    assert refusal_of(read_config, model_with(annotation), value) == sentence


def test_settings_are_refused_in_the_same_words_but_without_their_values():
    class Keyed(Processor):
        class Settings(pydantic.BaseModel):
            key: str
            size: int | Literal["auto"] = 1

    with pytest.raises(ValueError, match="bad settings") as refused:
        Keyed.configure(size="secret", kye="secret")
    faults = "key: is required; size: must be a whole number or 'auto'; kye: unknown field"
    assert str(refused.value) == f"bad settings for the processor Keyed ({faults})"


@pytest.mark.parametrize(
    ("flag", "value", "sentence"),
    [
        ("--top-k", "1.5", "must be a whole number, got '1.5'"),
        ("--top-p", "x", "must be a number, got 'x'"),
        ("--max-batch-size", "0", "must be at least 1, got '0'"),
    ],
)
def test_the_sentence_for_a_flag(flag, value, sentence, capsys):
    with pytest.raises(SystemExit) as ended:
        main(["generate", "model", "--prompt", "a", flag, value])
    words = re.sub(r"\x1b\[[\d;]*m|│", "", capsys.readouterr().err).split()  # without typer's colours and frame
    assert ended.value.code == 2
    assert f"'{flag}': {sentence}" in " ".join(words)
