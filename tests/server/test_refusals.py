"""Bad requests: each gets OpenAI's error object, with the parameter named as the client named it."""

import http.client
import json

import openai
import pytest

from logitsmith.params import InvalidRequest, limits
from logitsmith.params.errors import MOST_FAULTS
from logitsmith.server.openai.protocol import CompletionRequest
from tests.engine.tiny import CONTEXT, VOCAB
from tests.params.test_bulk import UNKNOWN
from tests.server.live import events
from tests.server.replies import only

TOOL = {"type": "function", "function": {"name": "f"}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def schema(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": value}}}


def said(message):
    return {"messages": [message]}


EITHER = [
    ({"temprature": 1}, "temprature", "unknown field"),
    ({"top_p": -1}, "top_p", "must be at least 0"),
    ({"temperature": "1"}, "temperature", "must be a number"),
    ({"n": limits.MAX_CHOICES + 1}, "n", "256"),
    ({"seed": 2**63}, "seed", "must be at most"),
    *(({"logit_bias": {key: 1}}, "logit_bias", key) for key in (str(VOCAB), "-1", "x")),
    ({"bad_words": [""]}, "bad_words", "must not be empty"),
    ({"structured_outputs": {"json": ""}}, "structured_outputs", "must be JSON"),
    ({"allowed_token_ids": [2], "bad_words_ids": [[2]]}, "allowed_token_ids", "must allow at least one token"),
    ({"processors": {"os:system": {}}}, "processors", "must name a registered processor"),
    ({"vllm_xargs": {"script": {"tokens": 1}}}, "vllm_xargs", "vllm_xargs.script.tokens"),
    ({"vllm_xargs": {"a": 1}, "extra_args": {"a": 2}}, "vllm_xargs", "extra_args"),
    ({"guided_regex": "("}, "guided_regex", "regex"),
    ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice", "guided_regex"),
    (schema({"type": "array", "uniqueItems": True}), "response_format", "uniqueItems"),
    (schema({"const": "x" * limits.MAX_GRAMMAR_BYTES}), "response_format", "262,144"),
    (schema({}) | {"structured_outputs": {"regex": "a"}}, "response_format", "structured_outputs"),
    ({"response_format": {"type": "json_schema"}}, "response_format", "json_schema"),
    ({"response_format": {"type": "json_object", "schemas": {}}}, "response_format", "did you mean schema?"),
    ({"response_format": {"type": "text", "schema": {}}}, "response_format", "must not have schema"),
    (schema({}) | {"structured_outputs": {"finish_in_time": True}}, "structured_outputs", "finish_in_budget?"),
    ({"structured_outputs": {"finish_in_budget": True}}, "structured_outputs", "exactly one"),
    ({"stream_options": {"include_usage": "yes"}}, "stream_options", "true or false"),
    ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "at least 1"),
    ({"truncate_prompt_tokens": -1, "max_tokens": CONTEXT}, "max_tokens", "less than the context"),
    ({"structured_outputs": {"regex": "a", "disable_any_whitespace": True}}, "structured_outputs", "not supported"),
    ({"best_of": 3}, "best_of", "must be at most n"),
    ({"use_beam_search": True}, "use_beam_search", "not supported"),
    ({"logits_processors": ["os.system"]}, "logits_processors", "not supported"),
]
COMPLETIONS = [
    ({"prompt": ""}, "prompt", "empty"),
    ({"prompt": []}, "prompt", "empty"),
    ({"prompt": None}, "prompt", "required"),
    ({"prompt": [VOCAB]}, "prompt", str(VOCAB)),
    ({"prompt": ["a", [1, True]]}, "prompt", "in prompt 1"),
    ({"prompt": {"prompt": "a"}}, "prompt", "text or token ids"),
    ({"prompt": "a" * CONTEXT}, "prompt", "must leave room"),
    ({"prompt": [1] * CONTEXT * 17, "truncate_prompt_tokens": 1}, "prompt", "before truncation"),
    ({"prompt": ["a"] * 5, "n": 256}, "n", "sequences over all prompts"),
    ({"prompt": ["a", "b"], "vllm_xargs": {"req_id": "r"}}, "vllm_xargs", "several prompts"),
    ({"n": 256, "logprobs": 1024, "max_tokens": 200}, "logprobs", "33,554,432"),
    ({"tools": [TOOL]}, "tools", "outside a chat"),
    ({"suffix": "end"}, "suffix", "not supported"),
]
CHAT = [
    ({"tools": [TOOL, TOOL]}, "tools", "must differ"),
    ({"functions": [TOOL]}, "functions", "use tools"),
    ({"tool_choice": "required"}, "tool_choice", "at least one"),
    ({"modalities": ["text", "audio"]}, "modalities", "not supported"),
    ({"chat_template": "{{ 1 }}"}, "chat_template", "not supported"),
    ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs", "own variables"),
    ({"messages": []}, "messages", "at least one"),
    (said({"role": "user", "content": [IMAGE]}), "messages", "not supported"),
    (said({"role": "user", "content": [{"type": "text"}]}), "messages", "content[0]"),
    (said({"role": "user"}), "messages", "content"),
    (said({"role": "User", "content": "a"}), "messages", "role"),
    (said({"role": "function", "content": "a"}), "messages", "not supported"),
    (said({"role": "assistant", "function_call": TOOL}), "messages", "not supported"),
    ({"top_logprobs": 2}, "top_logprobs", "only when logprobs is true"),
    ({"logprobs": True, "top_logprobs": -1}, "top_logprobs", "must be at least"),
    ({"max_completion_tokens": -3}, "max_completion_tokens", "must be at least"),
    ({"max_completion_tokens": 1, "max_tokens": 2}, "max_completion_tokens", "max_tokens"),
    ({"echo": True}, "echo", "must be false"),
]
CASES = [("complete", *case) for case in EITHER + COMPLETIONS] + [("chat", *case) for case in EITHER + CHAT]


@pytest.mark.parametrize(("route", "fields", "param", "words"), CASES, ids=[f"{c[0]}-{c[2]}" for c in CASES])
def test_a_refusal_names_its_parameter(server, route, fields, param, words):
    for stream in (False, True):
        with pytest.raises(openai.BadRequestError) as raised:
            getattr(server, route)(stream=stream, **fields)
        error = raised.value.body
        assert (error["type"], error["param"]) == ("invalid_request_error", param)
        assert error["message"].startswith(param)
        assert words in error["message"]
        assert len(error["message"]) < 500


@pytest.mark.parametrize(
    ("body", "param"),
    [
        (b"", None),
        (b"[]", None),
        (b'{"prompt": "a"', None),
        (b'{"prompt": "\xff"}', None),
        (b'{"prompt": "\\ud800"}', None),
        (b'{"prompt": "a", "top_k": ' + b"9" * 5000 + b"}", None),
        (b'{"prompt": "a", "user": ' + b"[" * 5000 + b"]" * 5000 + b"}", None),
        (b'{"prompt": "a", "temperature": NaN}', "temperature"),
        (b'{"prompt": "a", "temperature": 1e999}', "temperature"),
        (b'{"prompt": "a", "logit_bias": {"1": -Infinity}}', "logit_bias"),
    ],
    ids=range(10),
)
def test_a_body_must_be_strict_json(server, body, param):
    reply = server.http.post("/v1/completions", content=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


def test_a_body_saved_on_windows_and_sent_by_plain_curl_is_read(server):
    body = '{\r\n"prompt": "é", "max_tokens": 0, "echo": true\r\n}\r\n'.encode("utf-8-sig")
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    assert only(server.http.post("/v1/completions", content=body, headers=form).json())["text"] == "é"
    assert server.http.post("/v1/completions", content=body, headers=form | {"Origin": "null"}).status_code == 415


def test_a_body_past_the_limit_is_refused_before_it_is_sent(server):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=120)
    connection.request("POST", "/v1/completions", headers={"Content-Length": str(limits.MAX_BODY_BYTES + 1)})
    reply = connection.getresponse()
    assert (reply.status, json.load(reply)["error"]["code"]) == (413, "body_too_large")
    connection.close()


def test_a_body_of_unknown_length_is_bounded_too(server):
    pieces = (b" " * 2**20 for _ in range(limits.MAX_BODY_BYTES // 2**20 + 1))
    assert server.http.post("/v1/completions", content=pieces).status_code == 413


def test_large_values_within_the_limits_are_served(server):
    everything = {"allowed_token_ids": list(range(VOCAB)) * 4, "top_k": 2**32, "max_tokens": 3, "seed": 1}
    assert server.complete(**everything)["choices"] == server.complete(max_tokens=3, seed=1)["choices"]


def test_a_request_that_fails_midway(server):
    dead_end = {"allowed_token_ids": [2], "bad_words_ids": [[2, 2]]}
    with server.http.stream("POST", "/v1/completions", json={"prompt": "a", "stream": True, **dead_end}) as reply:
        token, last = events(reply.iter_lines())
    assert (only(token)["text"], last["error"]["code"]) == ("#", "generation_failed")
    with pytest.raises(openai.APIError, match="no token"):
        server.chat(stream=True, **dead_end)
    with pytest.raises(openai.UnprocessableEntityError, match="no token"):
        server.chat(n=3, **dead_end)


@pytest.mark.parametrize("parent", [None, "stream_options", "structured_outputs"])
def test_many_unknown_fields_are_refused_at_the_first_few(parent):
    with pytest.raises(InvalidRequest, match=r"k0: unknown field.*; and more$") as raised:
        CompletionRequest.parse({"prompt": "a"} | ({parent: UNKNOWN} if parent else UNKNOWN))
    assert len(raised.value.faults) == MOST_FAULTS + 1


def test_one_refusal_lists_every_fault_in_the_order_of_the_body(server):
    body = {"repeat_penalty": -1, "tfs": 0.9, "strem": True, "stream_options": {"include_usage": 1}, "n_predit": 1}
    body |= {"messages": [], "top_a": 0.1, "max_tokens": 1, "n_predict": 2, "logit_bias": [[1]], "guided_regex": ""}
    error = server.http.post("/v1/chat/completions", json=body).json()["error"]
    faults = dict(fault.split(": ", 1) for fault in error["message"].split("; "))
    assert [path.partition(".")[0] for path in faults] == [name for name in body if name != "max_tokens"]
    assert error["param"] == "repeat_penalty"
    assert "did you mean stream?" in faults["strem"]
    assert "did you mean n_predict?" in faults["n_predit"]


def test_a_missing_prompt_is_listed_once_beside_its_misspelling():
    with pytest.raises(InvalidRequest, match=r"^promt: [^;]*did you mean prompt[^;]*; prompt: is required$"):
        CompletionRequest.parse({"promt": "a"})


@pytest.mark.parametrize(("method", "path"), [("POST", "/v1/responses"), ("GET", "/v1/responses/resp_1")])
def test_the_responses_api_points_to_chat(server, method, path):
    reply = server.http.request(method, path)
    assert (reply.status_code, reply.json()["error"]["type"]) == (404, "invalid_request_error")
    assert "use /v1/chat/completions" in reply.json()["error"]["message"]
