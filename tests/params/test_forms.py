"""The forms in which ordinary callers give values, and that nobody can change them afterwards."""

import copy
import json
import pickle
from typing import Any

import numpy as np
import pydantic
import pytest

from logitsmith import InvalidRequest, Processor, Sampler, SamplingParams
from tests.hosts.parts import FailAt

NESTED = {"x": {"k": 1, "items": [{"a": [2, 1]}]}}
FIELDS = {"processors": NESTED, "extra_args": {"y": NESTED["x"]}, "structured_outputs": {"json": NESTED}}


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("dry_sequence_breakers", '["\\n", ":"]', ("\n", ":")),
        ("dry_sequence_breakers", '["\n", ":"]', ("\n", ":")),
        ("dry_sequence_breakers", '"\\n", ":", "\\""', ("\n", ":", '"')),
        ("dry_sequence_breakers", '["\t", "\r\n"]', ("\t", "\r\n")),
        ("dry_sequence_breakers", '"', ('"',)),
        ("dry_sequence_breakers", '"a"', ('"a"',)),
        ("dry_sequence_breakers", " [ ]", ()),
        ("dry_sequence_breakers", "[", ("[",)),
        ("dry_sequence_breakers", "[1]", ("[1]",)),
        ("bad_words", '["a", "b"]', ("a", "b")),
        ("bad_words", "[INST]", ("[INST]",)),
        ("banned_phrases", '["a"]', ("a",)),
        ("banned_phrases", "[]", ("[]",)),
        ("banned_phrases", ['["a"]'], ('["a"]',)),
        ("thinking_end", '["</think>", "<tool>"]', ("</think>", "<tool>")),
        ("stop", '["a"]', ('["a"]',)),  # OpenAI's protocol says that a string is one stop
        ("stop_token_ids", "[1, 2]", (1, 2)),
        ("allowed_token_ids", "[3]", (3,)),
        ("bad_words_ids", "[[1, 2]]", ((1, 2),)),
    ],
)
def test_a_list_may_be_sent_as_its_json(name, text, expected):
    assert getattr(SamplingParams(**{name: text}), name) == expected
    assert getattr(SamplingParams(extra_args={"logitsmith": {name: text}}), name) == expected


@pytest.mark.parametrize(("given", "expected"), [("yes", ("yes",)), ('["yes", "no"]', ("yes", "no"))])
def test_choices_as_one_string(given, expected):
    assert SamplingParams(structured_outputs={"choice": given}).structured_outputs.choice == expected


@pytest.mark.parametrize(
    "fields",
    [
        {"dry_sequence_breakers": json.dumps(["a"] * 65)},
        {"dry_sequence_breakers": '[":", 1]'},
        {"stop_token_ids": "[1,"},
        {"stop_token_ids": "[-1]"},
    ],
)
def test_a_list_sent_as_json_is_checked_as_any_other(fields):
    with pytest.raises(InvalidRequest, match=f"^{next(iter(fields))}"):
        SamplingParams(**fields)


@pytest.mark.parametrize(
    "route",
    [
        lambda params: params,
        copy.copy,
        copy.deepcopy,
        lambda params: pickle.loads(pickle.dumps(params)),
        lambda params: params.replace(seed=None),
        lambda params: SamplingParams.model_validate_json(params.model_dump_json()),
    ],
)
def test_nothing_nested_can_be_changed(route):
    params = route(SamplingParams(**FIELDS))
    for value in (params.processors["x"], params.extra_args["y"], params.structured_outputs.json_schema["x"]):
        innermost = value["items"][0]["a"]
        changes = [(value.__setitem__, "k", 3), (value.pop, "k"), (value["items"][0].clear,), (innermost.sort,)]
        for change, *arguments in [*changes, (innermost.append, 0), (innermost.__iadd__, [0])]:
            with pytest.raises(TypeError, match="immutable"):
                change(*arguments)
        assert value == NESTED["x"] and isinstance(value, dict) and isinstance(innermost, list)
        assert json.dumps(value) == json.dumps(NESTED["x"])
    assert params.model_dump() == SamplingParams(**FIELDS).model_dump()


def test_a_pickle_from_before_a_field_was_added_has_its_default():
    old = SamplingParams(top_k=3, banned_phrases="a")
    del old.__dict__["strip_prefix_space"]
    assert pickle.loads(pickle.dumps(old)) == SamplingParams(top_k=3, banned_phrases="a")


def test_copies_and_dumps_of_nested_values_are_the_callers_own():
    params = SamplingParams(**FIELDS)
    for own in (copy.deepcopy(params.processors), params.model_dump()["processors"]):
        own["x"]["items"][0]["a"].append(3)
        assert own["x"]["items"] == [{"a": [2, 1, 3]}]
    assert params.processors == NESTED


def test_a_config_that_changes_its_input_changes_it_for_no_other_sampler():
    seen = []

    class Renaming(Processor):
        name = "x"

        class Config(pydantic.BaseModel):
            size: int
            items: Any

            @pydantic.model_validator(mode="before")
            @classmethod
            def _rename(cls, given):
                given["size"] = given.pop("k")
                return given

        def __init__(self):
            seen.append((self.config.size, self.config.items.pop()))

    params = SamplingParams(processors=NESTED)
    for _ in range(2):
        Sampler(4, processors=Renaming).add(0, params)
    assert seen == [(1, {"a": [2, 1]})] * 2


@pytest.mark.parametrize(("given", "expected"), [(2, (2,)), (0, (0,)), (np.int64(2), (2,)), (None, ()), ({1}, (1,))])
def test_eos_ids_in_any_form(given, expected):
    assert Sampler(5, eos_token_ids=given).vocabulary.eos_token_ids == expected


@pytest.mark.parametrize("given", ["12", "</s>", ["</s>"], 1.5])
def test_eos_ids_that_are_no_ids_are_refused(given):
    with pytest.raises(TypeError, match="eos_token_ids must be a token id or a list of them"):
        Sampler(5, eos_token_ids=given)


@pytest.mark.parametrize("given", [FailAt, "tests.hosts.parts:FailAt"])
def test_a_lone_processor_is_a_list_of_one(given):
    assert Sampler(5, processors=given).processors["fail_at"] is FailAt


def test_a_requests_configs_are_not_taken_for_processors():
    with pytest.raises(TypeError, match="a request's configs go in its parameters"):
        Sampler(5, processors={"fail_at": {}})
