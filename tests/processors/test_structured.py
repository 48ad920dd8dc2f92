import json
import re

import pytest
import torch

from logitsmith import InvalidRequest, Sampler, SamplingParams
from tests.processors.toy import Toy, byte_level, sentence_piece

ONE_INTEGER = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
ONE_INTEGER["additionalProperties"] = False


@pytest.fixture(scope="module")
def toy():
    return Toy()


@pytest.mark.parametrize("make", [byte_level, sentence_piece])
def test_every_spelling_of_the_language_is_allowed_and_nothing_else(make):
    toy, choices = Toy(make()), [b"a bad", "aé日".encode(), b"ab", b"abadabadabad", b"", b'"\\\x7f']
    paths = [[]]
    while paths:
        path = paths.pop()
        toy.start(path, structured_outputs={"choice": [choice.decode() for choice in choices]})
        written = b"".join(toy.bytes[token] for token in path)
        expected = {t for t in toy.known if any(choice.startswith(written + toy.bytes[t]) for choice in choices)}
        assert toy.allowed() == expected | set(toy.eos if written in choices else ())
        paths += [[*path, token] for token in expected if len(path) < 5]


@pytest.mark.parametrize(
    ("language", "pattern"),
    [
        ({"regex": r"\d{3}/\w[à-é]"}, r"[0-9]{3}/[0-9A-Za-z_][à-é]"),
        ({"grammar": 'root ::= "x" item item\nitem ::= [0-9] | "ok"'}, r"x([0-9]|ok){2}"),
        ({"grammar": 'start: "(" start ")" | "ok"'}, r"\(*ok\)*"),
        ({"grammar": 'start: <tool> "%json" %json {"type": "boolean"} // %json'}, r"<tool>%json(true|false)"),
        ({"choice": [f"label {number}" for number in range(5000)]}, r"label \d{1,4}"),
    ],
)
def test_each_kind_of_language(toy, language, pattern):
    for seed in range(5):
        toy.start(structured_outputs=language, seed=seed)
        assert re.fullmatch(pattern + "<eo[st]>", toy.run(100))


def test_a_guided_row_beside_a_plain_one_and_then_in_its_slot(toy):
    toy.start(structured_outputs={"regex": "x"}, temperature=0)
    toy.start(request="plain", temperature=0)
    logits = torch.zeros(2, toy.size).index_fill(1, torch.tensor(2), 5)
    assert toy.sampler.step(logits, ["a", "plain"]).token_ids.tolist() == [ord("x"), 2]
    toy.start(temperature=0)
    assert toy.sampler.step(logits, ["a", "plain"]).token_ids.tolist() == [2, 2]


def test_two_choices_of_one_request_have_their_own_state(toy):
    params = SamplingParams(structured_outputs={"regex": "ab"}, n=2)
    for choice in range(2):
        toy.sampler.add(("n", choice), params, choice=choice)
    toy.sampler.commit([("n", 0)], toy.ids("a"))
    assert [toy.allowed(("n", choice)) for choice in range(2)] == [set(toy.ids("b")), set(toy.ids("a", "ab"))]


def test_min_tokens_yields_when_the_grammar_is_over_and_not_before(toy):
    toy.start(structured_outputs={"choice": ["ok"]}, min_tokens=10)
    assert toy.run(10, likes=["<eos>", "ok"]) == "ok<eos>"
    toy.start(structured_outputs={"regex": "x+"}, min_tokens=3)
    assert toy.run(10, likes=["<eos>"]) == "xxx<eos>"


@pytest.mark.parametrize("language", [{"json": ONE_INTEGER}, {"grammar": f"start: %json {json.dumps(ONE_INTEGER)}"}])
def test_whitespace_does_not_use_up_the_tokens(toy, language):
    toy.start(structured_outputs=language, logit_bias=dict.fromkeys(toy.ids(" ", "  ", "\n", "\t"), 100))
    assert toy.run(12, likes=["  ", "\n", " ", "}", "7", "<eos>"]) == '{"n": 7}<eos>'


def test_stop_ids_are_masked_until_the_grammar_may_end(toy):
    fields = {"structured_outputs": {"regex": "ab(ba)?"}, "stop_token_ids": toy.ids("b", ".")}
    toy.start(["a"], structured_outputs={"regex": "a[bc]"}, stop_token_ids=toy.ids("b"))
    assert toy.allows_only("c")
    toy.start(["ab"], **fields)
    assert toy.allows_only("ba", "b", ".", "<eos>", "<eot>")
    toy.start(["a"], **fields)
    assert "no token is left" in toy.step().errors["a"]


def test_only_endings_follow_an_ending(toy):
    toy.start(["x", "<eos>", "<eot>"], structured_outputs={"regex": "x+"}, ignore_eos=True)
    assert toy.allows_only("<eos>", "<eot>")
    toy.sampler.rewind("a", 2)
    assert toy.allows_only("x", "<eos>", "<eot>")
    toy.sampler.rewind("a", 1)
    assert toy.allows_only("x")


def test_special_tokens_are_not_text(toy):
    toy.start(structured_outputs={"regex": "<(pad|tool)>"})
    assert toy.allows_only("<")


@pytest.mark.parametrize("size", [288, 289, 287])
def test_the_last_word_of_the_mask(size):
    sampler = Sampler(size, eos_token_ids=[0], tokenizer=byte_level())
    sampler.add("a", SamplingParams(structured_outputs={"regex": "x?"}))
    assert sampler.probabilities(torch.zeros(1, size), ["a"])[0].nonzero().flatten().tolist() == [0, ord("x")]


@pytest.mark.parametrize("wrong", ["x", "<eos>", "<pad>", -1])
def test_a_rejected_draft_fails_only_later_draft_rows_and_costs_no_replay(toy, wrong):
    toy.start(["1"], structured_outputs={"regex": "1234"})
    (attached,) = toy.sampler._sequences["a"].sparse
    parser = attached.processor.parser
    drafts = toy.ids("2", toy.size - 1 if wrong == -1 else wrong, "3")
    step = toy.sampler.step(torch.zeros(4, toy.size), ["a"], drafts={"a": drafts})
    assert step.token_ids.tolist() == [*b"23", -1, -1]
    assert f"does not allow token {drafts[1]}" in step.errors["a"]
    assert attached.processor.parser is parser and parser.job()[2:4] == (1, [])  # keep one token, and add none
    assert toy.run(4, likes=["<eos>"]) == "234<eos>"


def test_resuming_from_tokens_outside_the_grammar_fails_the_request(toy):
    toy.start(["1", "x"], structured_outputs={"regex": "12"})
    assert f"does not allow token {ord('x')}" in toy.step().errors["a"]


def test_rewinding_a_grammar_that_cannot_roll_back(toy):
    toy.start(list("xy;o"), structured_outputs={"grammar": 'start: word "ok"\nword[stop=";"]: /[xy]*/'})
    toy.sampler.rewind("a", 3)
    assert toy.allows("x", "y", ";")


def test_a_grammar_that_breaks_down_fails_its_row_and_never_allows_eos(toy):
    toy.start(["x"], structured_outputs={"grammar": 'start: "z" | "x" loop\nloop: loop "y"'})
    assert "the grammar cannot go on" in toy.step().errors["a"]


def test_masks_filled_in_parallel_equal_those_filled_alone(toy):
    rows = {0: ("[a-c]+", []), 1: ("ab", ["a"]), 2: ("x", ["x", "<eos>"]), 3: ("x+", ["x"]), 4: ("x", ["y"])}
    for row, (regex, output) in rows.items():
        toy.start(output, request=row, structured_outputs={"regex": regex})
    together = toy.sampler.probabilities(torch.zeros(len(rows), toy.size), rows)
    for row, (regex, output) in rows.items():
        toy.start(output, request=row, structured_outputs={"regex": regex})
    alone = [toy.allowed(row) for row in rows]
    assert [set(row.nonzero().flatten().tolist()) for row in together] == alone
    toy.sampler.commit([0], toy.ids("a"))
    assert toy.allowed(0) == alone[0] | set(toy.eos)


def test_other_masks_choose_among_the_spellings(toy):
    toy.start(structured_outputs={"choice": ["ok"]}, bad_words_ids=[toy.ids("ok")])
    assert toy.allows_only("o")
    with pytest.raises(InvalidRequest, match="allowed_token_ids and structured_outputs"):
        toy.start(structured_outputs={"choice": ["ok"]}, allowed_token_ids=toy.ids("x"))


@pytest.mark.parametrize(
    ("language", "reason"),
    [
        ({"json": ""}, "must be JSON"),
        ({}, "exactly one"),
        ({"regex": "a", "choice": ["a"]}, "exactly one"),
        ({"choice": []}, "must not be empty"),
        ({"regex": "a" * 300_000}, "at most 262,144 bytes"),
        ({"regex": "(\x1b[2J" + "a" * 999}, "unclosed"),
        ({"regex": r"(a)\1"}, "backreferences"),
        ({"grammar": "nonsense"}, "must be Lark"),
        ({"grammar": "root ::= " + "(" * 5000}, "must be Lark"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": "start: a\na[temperature=2]: /a+/"}, "temperature"),
        ({"grammar": 'start: %json {"x-guidance": {"lenient": true}, "not": {}}'}, "x-guidance"),
        ({"grammar": "start: %json true"}, "must be an object"),
    ],
)
def test_refusals(toy, language, reason):
    with pytest.raises(InvalidRequest, match=reason) as refused:
        toy.start(structured_outputs=language)
    assert refused.value.field == "structured_outputs"
    assert str(refused.value).isprintable() and len(str(refused.value)) < 500
    assert "a" not in toy.sampler


def test_a_grammar_needs_a_tokenizer():
    with pytest.raises(InvalidRequest, match="structured_outputs: needs a tokenizer"):
        Sampler(8).add("a", SamplingParams(structured_outputs={"regex": "a"}))
