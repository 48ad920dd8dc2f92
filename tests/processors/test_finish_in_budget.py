import collections
import json
import pickle
import re

import jsonschema
import pytest
import torch
from scipy.stats import chisquare

from logitsmith import InvalidRequest, Sampler, SamplingParams
from logitsmith.batch import BatchProcessor
from logitsmith.params.sampling import with_valid
from logitsmith.params.structured import StructuredOutputs
from logitsmith.processors.grammar.budget import Budget
from logitsmith.processors.grammar.compiler import Grammar
from tests.processors.toy import Toy, sentence_piece

TEXT, INTEGER = {"type": "string"}, {"type": "integer"}


def record(required=None, **properties):
    return {"type": "object", "properties": properties, "required": required or list(properties)}


CITY = record(name=TEXT, people=INTEGER) | {"additionalProperties": False}
SCHEMAS = {
    "anything": {},
    "required last": record(a=TEXT, b={"type": "array", "items": INTEGER}, c={"type": "boolean"}),
    "bounds": record(
        a=TEXT | {"minLength": 9}, b=INTEGER | {"minimum": 1000}, c={"type": "number", "exclusiveMinimum": 0}
    ),
    "formats": record(**{name[0]: TEXT | {"format": name} for name in ("date-time", "email", "ipv4", "uri")}),
    "patterns": record(a=TEXT | {"pattern": r"\d{3}-\d"}, b=TEXT | {"pattern": r"^[a-z]+@[a-z]+\.com$"}),
    "not ASCII": TEXT | {"pattern": "^[一-龥]{3,}$"},
    "tree": record(["name"], child={"$ref": "#"}, kids={"type": "array", "items": {"$ref": "#"}}, name=TEXT),
    "recursive union": {"anyOf": [record(l={"$ref": "#"}, r={"$ref": "#"}), record(v=INTEGER)]},
    "expensive option": record(["z"], big={"type": "array", "minItems": 100, "items": record(a=INTEGER)}, z=TEXT),
    "multiples": {"type": "array", "minItems": 3, "items": INTEGER | {"multipleOf": 5, "minimum": 1}},
    "enums": record(e={"enum": ["alpha beta gamma", "z", "日本"]}, u={"anyOf": [CITY, {"type": "null"}]}),
}
CALL = 'start: TEXT call+\nTEXT: /(.|\\n)*/\ncall: <tool> %json {"const": {"a": 1}} <pad>'
LANGUAGES = [
    ({"json_object": True}, r"\{.*\}"),
    ({"regex": "(?s).*END"}, ".*END"),
    ({"regex": r"\d{1,20}x[a-z]+é"}, r"\d{1,20}x[a-z]+é"),
    ({"regex": "(ab|cd)*e(f+g)+h"}, "(ab|cd)*e(f+g)+h"),
    ({"choice": ["a very long answer", "maybe so", "zoo"]}, "a very long answer|maybe so|zoo"),
    ({"grammar": 'root ::= "(" root ")" | [a-c]+ "!"'}, r"(\(*)[a-c]+!\)*"),
    ({"grammar": "start: /x+/ <[97]> <[98]>"}, "x+ab"),
    ({"grammar": CALL}, r'.*(<tool>\{"a": ?1\}<pad>)+'),
    ({"grammar": 'start: head /[0-9]+/ "</c>"\nhead[lazy]: /(.|\\n)*/ "<c>"'}, ".*<c>[0-9]+</c>"),
]


@pytest.fixture(scope="module")
def toy():
    return Toy()


def in_budget(language, max_tokens, **fields):
    return {"structured_outputs": language | {"finish_in_budget": True}, "max_tokens": max_tokens, **fields}


def least_tokens(toy, language, **fields):
    try:
        toy.start(**in_budget(language, 1, **fields))
    except InvalidRequest as error:
        return int(re.search(r"must be at least (\d+) to finish", str(error))[1])
    return 1


def noise(toy, seed, position):
    """Logits that favour JSON's punctuation, so that values nest and branch."""
    logits = torch.randn(1, toy.size, generator=torch.Generator().manual_seed(1000 * seed + position)) * 2
    logits[0, toy.ids(*'"[{(,\\')] += 6
    return logits


def finish(toy, max_tokens, logits_at, before_step=lambda output: None):
    """The output without its EOS, and why it ended."""
    output = []
    while len(output) < max_tokens:
        before_step(output)
        step = toy.sampler.step(logits_at(len(output)), ["a"])
        assert not step.errors
        if (token := int(step.token_ids)) in toy.eos:
            return output, step.stopped.get("a", "eos")
        output.append(token)
        if step.stopped:
            return output, step.stopped["a"]
    return output, "length"


def sampled(toy, language, max_tokens, seed, before_step=lambda output: None, **fields):
    toy.start(**in_budget(language, max_tokens, seed=seed, temperature=2, **fields))
    return finish(toy, max_tokens, lambda position: noise(toy, seed, position), before_step)


def greedy(toy, language, max_tokens, likes, **fields):
    logits = torch.zeros(1, toy.size)
    logits[0, toy.ids(*likes)] = torch.arange(len(likes), 0, -1.0)
    toy.start(**in_budget(language, max_tokens, temperature=0, **fields))
    output, reason = finish(toy, max_tokens - len(fields.get("output", ())), lambda _: logits)
    return toy.text(output), reason


def texts(toy, language, **fields):
    """The answers under tight limits and loose ones."""
    least = least_tokens(toy, language, **fields)
    for seed, spare in enumerate([0, 1, 2, 5, 12, 30]):
        output, reason = sampled(toy, language, least + spare, seed, **fields)
        assert reason in ("eos", "budget")
        yield b"".join(toy.bytes[token] for token in output).rpartition(b"</think>")[2].decode()


@pytest.mark.parametrize("schema", SCHEMAS.values(), ids=SCHEMAS)
def test_every_value_validates(toy, schema):
    for text in texts(toy, {"json": schema}):
        jsonschema.validate(json.loads(text), schema)


def matching(pattern, **keywords):
    return TEXT | {"pattern": pattern, **keywords}


@pytest.mark.parametrize(
    ("schema", "shortest"),
    [
        (matching(r"^https?://.+\.(png|jpg)$"), "http://a.png"),
        (matching("^SELECT .+ FROM .+;$"), "SELECT a FROM a;"),
        (matching(r"^[\s\S]*```\n.+```$"), "```\na```"),
        (matching("^.+。$"), "a。"),
        (matching(r"^[^@\s]+@[^@\s]+\.[^@\s]+$", maxLength=254), "a@a.a"),
        (TEXT | {"format": "email", "maxLength": 254}, "a@a.a"),
        (TEXT | {"format": "uri", "maxLength": 200}, "a:"),
        (
            record(a=matching(r"^.+\.jpeg$"), b=matching(r"^.+\.png$"), c=matching(r"^.+\.md$")),
            {"a": "a.jpeg", "b": "a.png", "c": "a.md"},
        ),
    ],
)
def test_free_text_that_waits_for_a_word_needs_no_more_than_its_shortest_value(toy, schema, shortest):
    least = least_tokens(toy, {"json": schema})
    assert least <= len(json.dumps(shortest, ensure_ascii=False).encode())
    output, _ = sampled(toy, {"json": schema}, least + 5, seed=0)
    jsonschema.validate(json.loads(toy.text(output)), schema)


def test_a_short_string_is_not_filled_with_text_from_another_pattern(toy):
    schema = record(a=TEXT | {"minLength": 5, "maxLength": 50}, b=matching("^K-12$"))
    way = Grammar(StructuredOutputs(json=schema, finish_in_budget=True), toy.sampler.vocabulary, toy.eos).first_way
    assert json.loads(toy.text(way)) == {"a": ".....", "b": "K-12"}


@pytest.mark.parametrize(("language", "pattern"), LANGUAGES)
def test_every_text_of_another_language_is_whole(toy, language, pattern):
    for text in texts(toy, language):
        assert re.fullmatch(pattern, text, re.DOTALL)


@pytest.mark.parametrize(
    "fields",
    [
        {"top_k": 2, "min_p": 0.1, "repetition_penalty": 1.5},
        {"mirostat": 2, "eta_cutoff": 0.001, "dry_multiplier": 2},
        {"logit_bias": {ord("}"): -100, ord('"'): -100}},
        {"stop_token_ids": [ord("1")], "logprobs": 2, "return_sampling_mask": True},
    ],
)
def test_other_parameters_keep_the_guarantee(toy, fields):
    least = least_tokens(toy, {"json": CITY}, **fields)
    for seed in range(3):
        output, _ = sampled(toy, {"json": CITY}, least + 4 * seed, seed, **fields)
        jsonschema.validate(json.loads(toy.text(output)), CITY)


def test_an_output_that_fits_is_the_same_as_without_it(toy):
    compared = 0
    for seed in range(8):
        toy.start(structured_outputs={"json": CITY}, seed=seed, temperature=2, top_p=0.95)
        plain = finish(toy, 60, lambda position, seed=seed: noise(toy, seed, position))
        if plain[1] == "eos":
            assert sampled(toy, {"json": CITY}, len(plain[0]) + 1, seed, top_p=0.95) == plain
            compared += 1
    assert compared > 3


def test_the_model_writes_for_as_long_as_it_can_and_closes_in_its_own_way(toy):
    assert greedy(toy, {"json": CITY}, 27, ["x", "7"]) == ('{"name": "xxxx","people":7}', "budget")
    assert greedy(toy, {"regex": "x+[.!?]"}, 4, ["x", "?"]) == ("xxx?", "budget")


def test_a_character_is_not_begun_unless_it_can_be_ended(toy):
    assert greedy(toy, {"json": TEXT}, 4, [b"\xf0", "x"]) == ('"xx"', "budget")


def test_an_expensive_part_is_opened_only_if_it_fits(toy):
    language = {"regex": "(ax{20}|b)c*"}
    assert greedy(toy, language, 22, ["a", "b", "<eos>"]) == ("a" + "x" * 20, "eos")
    assert greedy(toy, language, 20, ["a", "b", "<eos>"]) == ("b", "budget")


def test_the_end_needs_no_token_and_min_tokens_can_be_the_limit(toy):
    assert greedy(toy, {"choice": ["ok"]}, 1, ["o"]) == ("ok", "budget")
    assert greedy(toy, {"regex": "x+!?"}, 3, ["<eos>", "x"], min_tokens=3) == ("xxx", "budget")


def test_a_replacement_follows_the_models_chances(toy):
    logits = torch.full((600, toy.size), -torch.inf)
    logits[:, toy.ids("a", "b", "c", "d")] = torch.tensor([0.1, 0.5, 0.1, 0.3]).log()
    sampler = Sampler(toy.size, eos_token_ids=toy.eos, tokenizer=toy.tokenizer)
    for seed in range(600):
        sampler.add(seed, SamplingParams(**in_budget({"regex": "a|bxx|c|d"}, 1, seed=seed)))
    counts = collections.Counter(toy.text(sampler.step(logits, range(600)).token_ids.tolist()))
    assert chisquare([counts[letter] for letter in "acd"], [120, 120, 360]).pvalue > 0.01


@pytest.mark.parametrize("prompt", ["", "<think>"])
def test_thinking_ends_in_time(toy, prompt):
    fields = {"structured_outputs_after_thinking": True, "prompt": prompt}
    text, reason = greedy(toy, {"regex": "a{3}"}, 14, ["<", "x"] if not prompt else ["x"], **fields)
    assert re.fullmatch("<think><*</think>aaa" if not prompt else "x+</think>aaa", text) and reason == "budget"
    for text in texts(toy, {"json": CITY}, **fields):
        jsonschema.validate(json.loads(text), CITY)


def test_thinking_is_not_begun_without_room_to_end_it(toy):
    fields = {"structured_outputs_after_thinking": True}
    assert greedy(toy, {"regex": "a{3}"}, 5, ["<"], **fields) == ("aaa", "budget")


@pytest.mark.parametrize("pattern", [" a+d", "b[ a]+d"])
def test_a_stripped_space_has_its_place_in_the_budget(pattern):
    for text in texts(Toy(sentence_piece()), {"regex": pattern}, strip_prefix_space=True):
        assert re.fullmatch(pattern, text.removeprefix(" "))


def test_snapshots_rewinds_and_drafts_change_no_token(toy):
    language, sampler = {"json": SCHEMAS["bounds"]}, toy.sampler

    def restore(output):
        snapshot = pickle.loads(pickle.dumps(sampler.snapshot("a")))
        sampler.remove("a")
        sampler.restore("a", snapshot)

    def go_astray(output):
        sampler.step(noise(toy, 99, 0).repeat(3, 1), ["a"], drafts={"a": toy.ids("a", '"')})
        sampler.step(noise(toy, 99, 1), ["a"])
        sampler.sync("a", output)

    expected = sampled(toy, language, 36, 1)
    assert expected[1] == "budget"
    assert sampled(toy, language, 36, 1, restore) == sampled(toy, language, 36, 1, go_astray) == expected


@pytest.mark.parametrize("has_probabilities", [False, True])
def test_verify_gives_the_tokens_of_steps(toy, has_probabilities):
    expected, _ = sampled(toy, {"json": CITY}, 22, 3)
    toy.start(**in_budget({"json": CITY}, 22, seed=3, temperature=2))
    logits = torch.cat([noise(toy, 3, position) for position in range(len(expected))])
    probabilities = torch.full((len(expected) - 1, toy.size), 1 / toy.size) if has_probabilities else None
    verified = toy.sampler.verify(logits, ["a"], {"a": expected[:-1]}, probabilities)
    assert (verified.token_ids, verified.stopped) == ([expected], {"a": "budget"})


def test_a_request_that_has_no_time_to_search_follows_the_known_way(toy, monkeypatch):
    def begin_ways(budget, rows, has_neighbours):
        budget.row_allowance, budget.way_seconds = 1, 0

    monkeypatch.setattr(Budget, "begin_ways", begin_ways)
    text, reason = greedy(toy, {"json": SCHEMAS["expensive option"]}, 1000, ["b", "]", "}", '"'])
    assert (json.loads(text).keys(), reason) == ({"z"}, "budget")


def test_a_resumed_output_is_finished_or_fails_before_its_first_token(toy):
    assert greedy(toy, {"json": {}}, 8, ["x"], output='[["ab') == ('"]]', "budget")
    toy.start(**in_budget({"json": {}}, 7, output='[["ab'))
    assert "no way was found to finish the value in the 2 tokens that are left" in toy.step().errors["a"]


def test_a_closed_value_is_held_to_a_lenient_schema(toy):
    language = {"json": {"type": "array", "minItems": 2, "items": INTEGER, "uniqueItems": True}, "lenient": True}
    toy.start("[1,1", **in_budget(language, 5))
    assert "has non-unique elements" in toy.step().errors["a"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"max_tokens": None}, "max_tokens: is required"),
        ({"max_tokens": 0}, "max_tokens: must be at least 1"),
        ({"max_tokens": 4}, "max_tokens: must be at least 5 to finish this structured output, got 4"),
        ({"stop": "x"}, "stop: cannot be used with finish_in_budget"),
        ({"confidence_stop": {"threshold": 1}}, "confidence_stop: cannot be used with"),
        (
            {"repetition_detection": {"max_pattern_size": 2, "min_count": 2}},
            "repetition_detection: cannot be used with",
        ),
        ({"bad_words": ["x"]}, "bad_words: cannot be used with finish_in_budget"),
        ({"banned_phrases": ["x"]}, "banned_phrases: cannot be used with finish_in_budget"),
        ({"allowed_token_ids": [1]}, "allowed_token_ids: cannot be used with finish_in_budget"),
        ({"no_repeat_ngram_size": 2}, "no_repeat_ngram_size: cannot be used with finish_in_budget"),
        ({"search": {"method": "beam"}}, "search: must use the method best_of"),
        ({"search": {"method": "smc"}}, "search: must use the method best_of"),
        (in_budget({"grammar": 'start: "(" start'}, 9), "no short way to finish an output was found"),
    ],
)
def test_what_cannot_be_guaranteed_is_refused(toy, fields, message):
    with pytest.raises(InvalidRequest, match=message):
        toy.start(**in_budget({"regex": "x{5}"}, 9) | fields)


def test_a_field_that_an_engine_fills_in_is_refused_too(toy):
    params = with_valid(SamplingParams(**in_budget({"regex": "x"}, 9)), no_repeat_ngram_size=2)
    with pytest.raises(InvalidRequest, match="no_repeat_ngram_size: cannot be used with finish_in_budget"):
        toy.sampler.prepare(params)


def test_parameters_pickled_before_the_option_existed_still_work(toy):
    params = SamplingParams(structured_outputs={"regex": "x"})
    del params.structured_outputs.__dict__["finish_in_budget"], params.structured_outputs.__dict__["lenient"]
    assert pickle.loads(pickle.dumps(params)) == SamplingParams(structured_outputs={"regex": "x"})


def test_a_sampler_with_a_batch_processor_refuses_it(toy):
    class Unchanged(BatchProcessor):
        def is_argmax_invariant(self):
            return False

        def update_state(self, update):
            pass

        def apply(self, logits):
            return logits

    sampler = Sampler(toy.size, tokenizer=toy.tokenizer, processors=[Unchanged])
    with pytest.raises(InvalidRequest, match="a BatchProcessor must see each step once"):
        sampler.add("a", SamplingParams(**in_budget({"regex": "x"}, 9)))
