"""The rules that end a sequence and trim its text."""

import json

import pytest

from logitsmith import SamplingParams
from tests.engine.tiny import CONTEXT, END, EOS, TURN, make_tokenizer

encode = make_tokenizer().encode


def say(text, **fields):
    tokens = encode(text)
    return SamplingParams(processors={"script": {"tokens": tokens}}, **{"max_tokens": len(tokens), **fields})


@pytest.mark.parametrize(
    ("script", "fields", "text", "generated", "finish_reason", "stop_reason"),
    [
        ("hi END more", {"stop": ["END"]}, "hi ", "hi END", "stop", "END"),
        ("hi END more", {"stop": ["END"], "include_stop_str_in_output": True}, "hi END", "hi END", "stop", "END"),
        ("hi END more", {"stop": ["N", "END", "D"]}, "hi ", "hi END", "stop", "END"),
        ("hi END", {"stop": ["END"]}, "hi ", "hi END", "stop", "END"),
        ("hi E", {"stop": ["END"]}, "hi E", "hi E", "length", None),
        ("hi E<eos>", {"stop": ["END"]}, "hi E", "hi E<eos>", "stop", None),
        ("a.bc.d", {"stop": ["."], "min_tokens": 3}, "a.bc", "a.bc.", "stop", "."),
        ("ab.c.d", {"stop": ["."], "min_tokens": 3}, "ab.c", "ab.c.", "stop", "."),
        ("a日本b", {"stop": ["本"]}, "a日", "a日本", "stop", "本"),
        ("a<end>b", {}, "a", "a<end>", "stop", None),
        ("a<eos>b", {"skip_special_tokens": False}, "a", "a<eos>", "stop", None),
        ("a<eos>b", {"ignore_eos": True}, "ab", "a<eos>b", "length", None),
        ("a<turn>b", {"skip_special_tokens": False}, "a<turn>b", "a<turn>b", "length", None),
        ("a<turn>b", {"stop_token_ids": [TURN]}, "a", "a<turn>", "stop", TURN),
        ("a<eos>b", {"stop_token_ids": [EOS], "ignore_eos": True}, "a", "a<eos>", "stop", EOS),
        ("a<turn>b<c", {"stop": ["<"]}, "ab", "a<turn>b<", "stop", "<"),
        ("aE<turn>b", {"stop": ["END", "<turn>"]}, "aE", "aE<turn>", "stop", "<turn>"),
        ("a<turn>b", {"stop": ["<turn>"], "include_stop_str_in_output": True}, "a<turn>", "a<turn>", "stop", "<turn>"),
        ("a<turn>b", {"stop": ["<turn>"], "skip_special_tokens": False}, "a", "a<turn>", "stop", "<turn>"),
        ("a<turn>b", {"stop": ["<turn>"], "min_tokens": 2}, "ab", "a<turn>b", "length", None),
        ("a!b", {"stop_token_ids": [0]}, "a", "a!", "stop", 0),
        ("a!b", {"stop_token_ids": [0], "include_stop_str_in_output": True}, "a!", "a!", "stop", 0),
    ],
)
def test_endings(llm, script, fields, text, generated, finish_reason, stop_reason):
    choice = llm.generate("x", say(script, **fields))[0].choices[0]
    assert (choice.text, choice.finish_reason, choice.stop_reason) == (text, finish_reason, stop_reason)
    assert choice.token_ids == [detail.token_id for detail in choice.details] == encode(generated)
    assert "".join(delta.text for delta in llm.stream("x", say(script, **fields))) == text


def test_a_character_is_streamed_whole_and_one_cut_short_is_left_out(llm):
    assert [delta.text for delta in llm.stream("x", say("é🦜", max_tokens=4))] == ["", "é", "", ""]


def test_min_tokens_holds_back_every_eos(llm):
    params = SamplingParams(temperature=0, min_tokens=2, logit_bias={EOS: 60, END: 90, 5: 30})
    assert llm.generate("x", params)[0].choices[0].token_ids == [5, 5, END]


def test_a_finished_grammar_stops_before_min_tokens(llm):
    params = SamplingParams(structured_outputs={"choice": ["ok"]}, min_tokens=10)
    choice = llm.generate("x", params)[0].choices[0]
    assert (choice.text, choice.finish_reason) == ("ok", "stop")


@pytest.mark.parametrize("max_tokens", [None, 1000])
def test_the_context_bounds_the_output(llm, max_tokens):
    choice = llm.generate([1] * (CONTEXT - 3), SamplingParams(max_tokens=max_tokens, ignore_eos=True))[0].choices[0]
    assert (len(choice.token_ids), choice.finish_reason) == (3, "length")


@pytest.mark.parametrize(("given", "text"), [(2, "é b"), (5, ""), (6, "")])
def test_continuing_completes_characters_and_stop_strings_that_span_the_join(llm, given, text):
    prompt = {"prompt": "x", "output_ids": encode("aé bcd")[:given]}
    choice = llm.generate(prompt, say("aé bcd!", stop="cd"))[0].choices[0]
    assert (choice.text, choice.token_ids, choice.stop_reason) == (text, encode("aé bcd")[given:], "cd")


@pytest.mark.parametrize(
    ("last", "fields", "count", "finish_reason", "stop_reason"),
    [
        (EOS, {}, 0, "stop", None),
        (END, {"prompt_logprobs": 0}, 0, "stop", None),
        (TURN, {"stop_token_ids": [TURN], "allowed_token_ids": [5]}, 2, "length", None),
        (EOS, {"ignore_eos": True}, 2, "length", None),
    ],
)
def test_an_output_that_already_ends_in_eos_gives_nothing_more(llm, last, fields, count, finish_reason, stop_reason):
    (result,) = llm.generate({"prompt": "xyz", "output_ids": [5, last]}, SamplingParams(n=2, max_tokens=4, **fields))
    for choice in result.choices:
        assert (len(choice.token_ids), choice.finish_reason, choice.stop_reason) == (count, finish_reason, stop_reason)
    assert len(result.prompt_details or ()) == (3 if "prompt_logprobs" in fields else 0)


@pytest.mark.parametrize("max_tokens", [None, 1000])
def test_a_value_is_closed_before_the_end_of_the_context(llm, max_tokens):
    language = {"json": {"type": "string", "minLength": 4}, "finish_in_budget": True}
    params = SamplingParams(structured_outputs=language, max_tokens=max_tokens, logit_bias={1: -100}, n=4, seed=1)
    for choice in llm.generate([5] * (CONTEXT - 12), params)[0].choices:  # token 1 is the quote
        assert (choice.finish_reason, choice.stop_reason) == ("stop", "budget")
        assert len(json.loads(choice.text)) >= 4
