"""What a client written for vLLM sends."""

import json

import pytest

from logitsmith import SamplingParams
from logitsmith.server.openai.chat_request import ChatRequest
from logitsmith.server.openai.protocol import CompletionRequest
from logitsmith.server.openai.unsupported import HARMLESS, UNSUPPORTED
from tests.engine.tiny import CONTEXT
from tests.server.replies import encode, only, saying

DEFAULTS = {"use_beam_search": False, "length_penalty": 1.0, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}
DEFAULTS |= {"stop": [], "stop_token_ids": [], "bad_words": [], "logit_bias": {}, "min_tokens": 0, "priority": 0}
DEFAULTS |= {"skip_special_tokens": True, "spaces_between_special_tokens": True, "thinking_token_budget": -1}
DEFAULTS |= {"include_stop_str_in_output": False, "ignore_eos": False, "echo": False, "vllm_xargs": {}}
IDLE_IN_STRUCTURED = {"disable_any_whitespace": False, "disable_additional_properties": False}
IDLE_IN_STRUCTURED |= {"disable_fallback": False, "whitespace_pattern": None, "structural_tag": None}


def test_vllms_defaults_change_nothing(server):
    for route in (server.complete, server.chat):
        assert route(seed=3, max_tokens=5, **DEFAULTS)["choices"] == route(seed=3, max_tokens=5)["choices"]


def test_no_parameter_is_declared_twice():
    others = {*CompletionRequest.model_fields, *ChatRequest.model_fields, *HARMLESS, *UNSUPPORTED}
    assert others & SamplingParams.model_fields.keys() == {"logprobs"}  # in a chat it is a flag


@pytest.mark.parametrize(
    "fields",
    [
        {"logit_bias": {"64": 100}},
        {"allowed_token_ids": [64]},
        {"vllm_xargs": {"script": json.dumps({"tokens": [64, 64]})}},
        {"vllm_xargs": {"logitsmith": json.dumps({"allowed_token_ids": [64]})}},
        {"extra_args": {"script": {"tokens": [64, 64]}}},
        {"structured_outputs": {"regex": "aa"}},
        {"structured_outputs": {"regex": "aa", "json": None, **IDLE_IN_STRUCTURED}},
        {"guided_regex": "aa"},
        {"guided_choice": ["aa"]},
        {"guided_grammar": 'root ::= "aa"'},
    ],
)
def test_each_route_to_the_sampler(server, fields):
    assert only(server.complete(max_tokens=2, **fields))["text"] == "aa"


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"truncate_prompt_tokens": 2}, "yz"),
        ({"truncate_prompt_tokens": 2, "truncation_side": "right"}, "ab"),
        ({"truncate_prompt_tokens": -1}, "-" * (CONTEXT - 3) + "yz"),
    ],
)
def test_a_prompt_longer_than_the_context_can_be_cut(server, fields, kept):
    choice = only(
        server.complete("ab" + "-" * CONTEXT + "yz", echo=True, return_token_ids=True, **saying("!"), **fields)
    )
    assert (choice["prompt_token_ids"], choice["text"]) == (encode(kept), kept + "!")


def test_chat_template_flags(server):
    def prompt(**fields):
        return server.chat(max_tokens=1, return_token_ids=True, **fields)["prompt_token_ids"]

    assert prompt(add_generation_prompt=False) == encode("<turn>user:hi<end>")
    assert prompt(continue_final_message=True) == encode("<turn>user:hi")
    assert prompt(truncate_prompt_tokens=2) == encode("<end><turn>")


def test_tokens_can_be_named_by_id(server):
    logprobs = only(server.complete(logprobs=0, return_tokens_as_token_ids=True, **saying("a")))["logprobs"]
    assert logprobs["tokens"] == list(logprobs["top_logprobs"][0]) == ["token_id:64"]


def test_usage_on_every_chunk(server):
    chunks = server.chat(stream=True, stream_options={"continuous_usage_stats": True}, **saying("abc"))
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [0, 1, 2, 3]
