"""What each of the other servers' names and values becomes."""

import re
import subprocess
import sys
from typing import Any

import pytest

from logitsmith import InvalidRequest, SamplingParams, Vocabulary
from logitsmith.params import limits
from logitsmith.server.openai.chat_request import ChatRequest
from logitsmith.server.openai.protocol import CompletionRequest
from tests.engine.tiny import END, EOS, VOCAB, make_tokenizer
from tests.server.front_ends import SILLY_TAVERN, WEBUI_ORDER

VOCABULARY = Vocabulary(VOCAB, eos_token_ids=[EOS, END], tokenizer=make_tokenizer())
MESSAGES = [{"role": "user", "content": "hi"}]
A, B = VOCABULARY.encode("ab")
GRAMMAR, SCHEMA = 'root ::= "a"', {"type": "integer"}
CUTS = {"top_k": 5, "top_p": 0.9, "min_p": 0.1, "temperature": 2}
IN_BUDGET = {"structured_outputs": {"finish_in_budget": True, "regex": None}}


def chat_params(fields):
    return ChatRequest.parse({"messages": MESSAGES} | fields, VOCABULARY).params


def named_schema(**options):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA, **options}}}


def structured(**fields):
    return {"structured_outputs": fields}


TRANSLATIONS = [
    *(({name: 3}, {"max_tokens": 3}) for name in ("n_predict", "num_predict", "max_new_tokens")),
    *(({name: 1}, {"repetition_penalty": 1}) for name in ("repeat_penalty", "rep_pen")),
    *(({name: size}, {"penalty_last_n": size}) for name in ("repeat_last_n", "rep_pen_range") for size in (-1, 0, 9)),
    ({"repetition_penalty_range": 9}, {"penalty_last_n": 9}),
    ({"repetition_penalty_range": 0, "repeat_last_n": 0}, {"penalty_last_n": -1}),
    *(({name: 0.5}, {"typical_p": 0.5}) for name in ("typ_p", "typical")),
    *(({name: -1}, {"top_n_sigma": 0}) for name in ("nsigma", "top_n_sigma")),
    ({"nsigma": 2, "mirostat_mode": 2, "n_cmpl": 2}, {"top_n_sigma": 2, "mirostat": 2, "n": 2}),
    ({"sampler_seed": -1, "reasoning_budget_tokens": 4}, {"seed": -1, "thinking_token_budget": 4}),
    ({"n_probs": 3}, {"logprobs": 3}),
    ({"stopping_strings": ["a"], "stop": []}, {"stop": ["a"]}),
    ({"stopping_strings": [], "stop": ["a"]}, {"stop": ["a"]}),
    ({"stop": "", "dry_sequence_breakers": ""}, {"stop": [], "dry_sequence_breakers": []}),
    ({"stopping_strings": "", "banned_strings": ""}, {"stop": [], "banned_phrases": []}),
    ({"banned_strings": ["a"]}, {"banned_phrases": ["a"], "banned_phrases_ignore_case": True}),
    *(({name: GRAMMAR}, structured(grammar=GRAMMAR)) for name in ("grammar", "grammar_string")),
    ({"json_schema": SCHEMA, "grammar": ""}, structured(json=SCHEMA)),
    ({"json_schema": {}}, structured(json={})),
    ({"response_format": {"type": "json_object", "schema": SCHEMA}}, structured(json=SCHEMA)),
    *((named_schema(**options), structured(json=SCHEMA)) for options in ({}, {"strict": True}, {"strict": None})),
    (named_schema(strict=False), structured(json=SCHEMA, lenient=True)),
    (named_schema(strict=False) | IN_BUDGET, structured(json=SCHEMA, lenient=True, finish_in_budget=True)),
    ({"response_format": {"type": "json_object"}} | IN_BUDGET, structured(json_object=True, finish_in_budget=True)),
    (named_schema(strict=False) | structured(json=SCHEMA), structured(json=SCHEMA, lenient=True)),
    ({"logit_bias": [[5, False], [6, 1], [6, 0.5], [7, 0]]}, {"logit_bias": {6: 1.5, 7: 0}, "bad_words_ids": [[5]]}),
    ({"logit_bias": [["aba", 2], ["b", False]]}, {"logit_bias": {A: 4, B: 2}, "bad_words_ids": [[B]]}),
    ({"logit_bias": {"5": False, "6": 0}}, {"logit_bias": {6: 0}, "bad_words_ids": [[5]]}),
    ({"custom_token_bans": "5, 6", "bad_words_ids": [[1, 2], [5]]}, {"bad_words_ids": [[1, 2], [5], [6]]}),
    ({"custom_token_bans": [5], "ban_eos_token": True}, {"bad_words_ids": [[5], [EOS], [END]]}),
    ({"do_sample": False, "temperature": 2}, {"temperature": 0}),
    ({"dynamic_temperature": True, "dynatemp_low": 1, "dynatemp_high": 2}, {"temperature": 1.5, "dynatemp_range": 0.5}),
    ({"api_type": "ooba", "eta_cutoff": 2}, {"eta_cutoff": 0.0002}),
    ({"eta_cutoff": 0.5}, {"eta_cutoff": 0.5}),
    (CUTS | {"sampler_priority": WEBUI_ORDER.replace(" ", "\n")}, CUTS),
    (CUTS | {"sampler_priority": "min_p, top_k, top_p, temperature"}, CUTS | {"temperature_last": True}),
    (CUTS | {"sampler_order": [6, 5, 0, 1, 3, 4, 2]}, CUTS),
]
ASKING_FOR_NOTHING = [
    {"min_keep": 0, "tfs": 1, "top_a": 0, "cache_prompt": True, "reasoning_effort": "none", "add_bos_token": True},
    {"grammar": "", "grammar_string": "", "json_schema": {}, "n_probs": 0, "custom_token_bans": "", "samplers": []},
    {"do_sample": True, "ban_eos_token": False, "dynamic_temperature": False, "dynatemp_low": 0, "dynatemp_high": 2},
    {"dry_base": 0, "dry_allowed_length": 0, "repeat_penalty": None, "smoothing_curve": 2, "negative_prompt": "a"},
]
REFUSALS = [
    ({"repeat_penalty": 0}, "repeat_penalty: must be more than 0"),
    ({"repeat_penalty": 1, "rep_pen": 2}, "rep_pen: must agree with repeat_penalty"),
    ({"stopping_strings": ["a", ""]}, "stopping_strings[1]: "),
    ({"mirostat_mode": 1}, "mirostat_mode: must be 0 or 2"),
    ({"grammar": GRAMMAR, "json_schema": SCHEMA}, "json_schema: must agree with grammar"),
    ({"dry_multiplier": 1, "dry_base": 0}, "dry_base: "),
    *(({"logit_bias": [pair]}, "logit_bias: ") for pair in (1, [1], [1, True], [1, "2"], [-1, 1], [True, 1], [[], 1])),
    ({"logit_bias": [["a" * 999, 1]] * 99}, "logit_bias: must hold at most"),
    ({"logit_bias": [["\ud800", 1]]}, "logit_bias: "),
    *(({"custom_token_bans": bans}, "custom_token_bans: ") for bans in ("5;6", 5, [1.5], "9" * 5000)),
    ({"custom_token_bans": list(range(limits.MAX_BAD_WORDS + 1))}, "custom_token_bans: must be a list of at most"),
    ({"dynamic_temperature": True, "dynatemp_low": 2}, "dynatemp_low: must be at most dynatemp_high"),
    ({"truncation_length": 4, "max_tokens": 4}, "truncation_length: must be more than max_tokens"),
    *(({name: value}, f"{name}: ") for name, value in (("tfs", 0.9), ("min_keep", 2), ("add_bos_token", False))),
    (CUTS | {"samplers": ["top_p", "top_k"]}, "samplers: must keep the order top_k, top_p,"),
    (CUTS | {"samplers": "mtp"}, "samplers: must keep the order"),
    (CUTS | {"samplers": "kte", "presence_penalty": -1}, "samplers: must keep the order"),
    (
        CUTS | {"sampler_priority": "temperature, mirostat, top_k", "mirostat": 2},
        "sampler_priority: must keep the order",
    ),
    (CUTS | {"sampler_order": [6, 2, 0, 5]}, "sampler_order: must keep the order"),
    *(({"samplers": names}, "samplers: must ") for names in (["topk"], [[]], "?", ["dry"] * 65, 5)),
    *(({"sampler_order": numbers}, "sampler_order: must ") for numbers in ([7], [True], "1")),
]


@pytest.mark.parametrize(("theirs", "ours"), TRANSLATIONS + [(fields, {}) for fields in ASKING_FOR_NOTHING])
def test_a_request_sets_just_the_parameters_that_it_speaks_of(theirs, ours):
    params = chat_params(theirs)
    assert (params.model_dump(), params.model_fields_set) == (SamplingParams(**ours).model_dump(), ours.keys())


@pytest.mark.parametrize(("fields", "start"), REFUSALS, ids=range(len(REFUSALS)))
def test_a_refusal_has_the_clients_name(fields, start):
    with pytest.raises(InvalidRequest, match=f"^{re.escape(start)}") as refused:
        chat_params(fields)
    assert refused.value.field == re.match(r"\w+", start)[0]


@pytest.mark.parametrize("fields", [{"max_tokens": -1}, {"n_predict": -1}, {"num_predict": -2}])
def test_no_limit_is_a_choice_that_no_default_replaces(fields):
    params = CompletionRequest.parse({"prompt": "a"} | fields).params
    assert (params.max_tokens, params.model_fields_set) == (None, {"max_tokens"})


@pytest.mark.parametrize("samplers", ["mt", ["min-p", "temp"]])
def test_llama_cpp_turns_off_the_samplers_that_are_not_listed(samplers):
    params = chat_params(CUTS | {"samplers": samplers, "presence_penalty": 1, "dry_multiplier": 1})
    assert params.model_dump() == SamplingParams(min_p=0.1, temperature=2, temperature_last=True).model_dump()


@pytest.mark.parametrize(
    ("back_end", "windows"), [("ooba", (-1, -1)), ("koboldcpp", (0, -1)), ("llamacpp", (0, 0))], ids=range(3)
)
def test_sillytaverns_zero_ranges_mean_what_they_do_to_its_server(back_end, windows):
    params = CompletionRequest.parse(SILLY_TAVERN[back_end]).params
    assert (params.penalty_last_n, params.dry_penalty_last_n) == windows


def test_a_completion_takes_a_chats_length_and_its_values_that_ask_for_nothing():
    idle = {"logprobs": False, "top_logprobs": 0, "separate_reasoning": False}
    assert CompletionRequest.parse({"prompt": "a", "max_completion_tokens": 3} | idle).params == SamplingParams(
        max_tokens=3
    )
    assert CompletionRequest.parse({"prompt": "a", "logprobs": 0}).params.logprobs == 0


@pytest.mark.parametrize(("name", "value"), [("separate_reasoning", True), ("top_logprobs", 2)])
def test_a_completion_says_that_a_field_is_for_chats(name, value):
    with pytest.raises(InvalidRequest, match=f"^{name}: .* outside a chat"):
        CompletionRequest.parse({"prompt": "a", name: value})


def test_text_generation_webuis_names_for_the_prompt():
    body = CompletionRequest.parse({"prompt": "a", "add_bos_token": False, "truncation_length": 9, "max_tokens": 2})
    assert (body.add_special_tokens, body.truncate_prompt_tokens) == (False, 7)


@pytest.mark.parametrize("fields", [{"ban_eos_token": True}, {"logit_bias": [["a", 1]]}])
def test_what_needs_the_vocabulary_is_refused_without_it(fields):
    with pytest.raises(InvalidRequest, match="needs the model's vocabulary"):
        CompletionRequest.parse({"prompt": "a"} | fields)


def test_a_declared_field_comes_before_the_tables():
    class Declaring(CompletionRequest):
        suffix: str = ""
        user: Any = None

    body = Declaring.parse({"prompt": "a", "suffix": "b", "user": "c"})
    assert (body.suffix, body.user) == ("b", "c")


def test_a_body_can_be_read_without_the_servers_libraries():
    code = "import sys, logitsmith.server.openai.chat_request; sys.exit('fastapi' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
