"""However much of a request is bad, pydantic builds few errors: a million would hold the GIL for many seconds."""

import json
from typing import Annotated, Literal

import pydantic
import pytest

from logitsmith import InvalidRequest, Processor, SamplingParams
from logitsmith.params import limits
from logitsmith.params.errors import MOST_FAULTS
from logitsmith.processors.golden_tokens import GoldenTokens
from logitsmith.registry.registry import Registry

UNKNOWN = {f"k{at}": 0 for at in range(200)}
BAD_ITEMS = [None] * 50
SCHEMAS = SamplingParams.model_json_schema()["properties"]
LISTS = {
    name: option["maxItems"]
    for name, schema in SCHEMAS.items()
    for option in schema.get("anyOf", [schema])
    if option.get("type") == "array"
}
BULKY = [
    *({name: BAD_ITEMS} for name in LISTS),
    {"bad_words_ids": [BAD_ITEMS] * 50},
    {"logit_bias": dict.fromkeys(range(50), "x")},
    {"structured_outputs": {"choice": BAD_ITEMS}},
    {"structured_outputs": UNKNOWN},
    UNKNOWN,
]


class Inner(pydantic.BaseModel):
    size: int = 0


class Nested(Processor):
    name = "nested"

    class Config(pydantic.BaseModel):
        size: int = pydantic.Field(0, validation_alias=pydantic.AliasChoices("length", "width"))
        inner: Inner | None = None


class Gathering(Processor):
    name = "gathering"

    class Config(pydantic.BaseModel):
        weights: dict[str, int] = pydantic.Field(min_length=100)

        @pydantic.model_validator(mode="before")
        @classmethod
        def _gather(cls, given):
            return {"weights": given}


def errors_behind(refused):
    while not isinstance(refused, pydantic.ValidationError):
        refused = refused.__context__
    return refused.error_count()


def config_of(processor, given):
    (use,) = Registry([processor], with_plug_ins=False).resolve(SamplingParams(processors={processor.name: given}))
    return use.config


@pytest.mark.parametrize("fields", BULKY, ids=lambda fields: next(iter(fields)))
def test_parameters_are_refused_at_their_first_fault(fields):
    for given in (fields, {"extra_args": {"logitsmith": fields}}, {"extra_args": {"logitsmith": json.dumps(fields)}}):
        with pytest.raises(InvalidRequest, match=f"^{next(iter(fields))}") as refused:
            SamplingParams(**given)
        # A bad item, and that its list is too short without it; or the unknown keys that are listed, and one more.
        assert errors_behind(refused.value) <= (MOST_FAULTS + 1 if "k0" in str(refused.value) else 2)


@pytest.mark.parametrize("name", sorted(LISTS.keys() - {"thinking_start", "thinking_closing_phrase", "prediction"}))
def test_a_list_is_counted_before_any_item_is_checked(name):
    """Every item is bad, so checking one would give another refusal."""
    with pytest.raises(
        InvalidRequest, match=f"^{name}: must have at most {LISTS[name]:,} items, got {LISTS[name] + 1}$"
    ):
        SamplingParams(**{name: range(-LISTS[name] - 1, 0)})


@pytest.mark.parametrize("name", ["expected_token_ids", "expected_logprobs"])
def test_golden_tokens_are_refused_at_their_first_fault(name):
    with pytest.raises(InvalidRequest, match=rf"{name}\[0\]") as refused:
        config_of(GoldenTokens, {"expected_token_ids": [1], name: BAD_ITEMS})
    assert errors_behind(refused.value) == 1
    with pytest.raises(pydantic.ValidationError, match="too_long"):
        GoldenTokens.Config(**{"expected_token_ids": [1], name: range(limits.MAX_TOKEN_LIST + 1)})


@pytest.mark.parametrize(
    "given", [UNKNOWN, json.dumps(UNKNOWN), {"width": 1, **UNKNOWN}, {"inner": UNKNOWN}], ids=range(4)
)
def test_a_plug_in_is_shown_only_a_few_unknown_keys(given):
    with pytest.raises(InvalidRequest, match="k0: unknown field") as refused:
        config_of(Nested, given)
    assert errors_behind(refused.value) <= 32


def test_a_plug_in_loses_no_key_that_it_has_a_use_for():
    assert config_of(Nested, {"width": 3}).size == 3
    assert config_of(Gathering, UNKNOWN).weights == UNKNOWN


def with_config(model):
    return type("Configured", (Processor,), {"name": "configured", "Config": model})


def test_a_config_is_validated_once():
    seen = []

    class Config(Gathering.Config):
        @pydantic.model_validator(mode="before")
        @classmethod
        def _count(cls, given):
            seen.append(len(given))
            return given

    config_of(with_config(Config), UNKNOWN)
    assert seen == [len(UNKNOWN)]


def test_no_key_is_dropped_where_a_config_can_read_it():
    class Config(pydantic.BaseModel):
        either: Inner | dict[str, int]
        rooted: pydantic.RootModel[dict[str, int]]
        gathered: Gathering.Config
        summed: Annotated[Inner, pydantic.BeforeValidator(lambda given: {"size": len(given)})]
        deep: int = pydantic.Field(validation_alias=pydantic.AliasPath("outer", "k199"))

    names = ("either", "rooted", "gathered", "summed", "outer")
    config = config_of(with_config(Config), dict.fromkeys(names, UNKNOWN))
    assert config.either == config.rooted.root == config.gathered.weights == UNKNOWN
    assert (config.summed.size, config.deep) == (len(UNKNOWN), 0)


def test_a_config_that_reads_its_own_input_loses_no_key():
    class Constructed(Inner):
        def __init__(self, **given):
            super().__init__(size=len(given))

    class Overriding(Inner):
        @classmethod
        def model_validate(cls, given, **options):
            return super().model_validate({"size": len(given)}, **options)

    for model in (Constructed, Overriding):
        assert config_of(with_config(model), UNKNOWN).size == len(UNKNOWN)


def test_an_inner_model_that_allows_unknown_keys_never_gets_only_some():
    class Config(pydantic.BaseModel):
        inner: pydantic.create_model("Open", __config__={"extra": "allow"})

    with pytest.raises(InvalidRequest, match=r"inner\.k0: unknown field"):
        config_of(with_config(Config), {"inner": UNKNOWN})


def test_a_config_with_a_validator_of_its_own_is_refused_at_its_first_fault():
    class Config(Inner):
        sizes: list[int] = []
        inners: list[Inner] = []

        @pydantic.model_validator(mode="before")
        @classmethod
        def _unchanged(cls, given):
            return given

    for given in (UNKNOWN, {"sizes": BAD_ITEMS}, {"inners": [UNKNOWN] * 50}):
        with pytest.raises(InvalidRequest, match=rf"^processors\.configured\.{next(iter(given))}") as refused:
            config_of(with_config(Config), given)
        assert errors_behind(refused.value) == (1 if "sizes" in given else MOST_FAULTS + 1)


def test_recursive_and_tagged_configs_are_read_as_pydantic_reads_them():
    class Leaf(pydantic.BaseModel):
        type: Literal["leaf"]
        schema_: dict[str, str] = pydantic.Field({"type": "list"}, alias="schema")

    class Config(pydantic.BaseModel):
        type: Literal["node"] = "node"
        fields: list[Annotated["Leaf | Config", pydantic.Field(discriminator="type")]]

    given = {"fields": [{"type": "leaf"}, {"type": "node", "fields": [{"type": "leaf", "schema": {}}]}]}
    assert config_of(with_config(Config), given) == Config.model_validate(given)


def test_the_first_of_very_many_errors_are_named():
    class Config(Inner):
        @classmethod
        def model_validate(cls, given, **options):
            return super().model_validate(given, **options)

    with pytest.raises(InvalidRequest, match=r"^processors\.configured\.k0: unknown field, .*, got 19; and more$"):
        config_of(with_config(Config), {f"k{at}": at for at in range(5000)})
