"""OpenAI's protocol, through its official client."""

import openai
import pytest

from logitsmith import LLM, SamplingParams
from tests.engine.tiny import CONTEXT, EOS
from tests.server.live import events, strict_json
from tests.server.replies import encode, joined, only, rounded, saying

RICH = {"n": 2, "seed": 1, "max_tokens": 6, "ignore_eos": True, "stats": True, "return_token_ids": True}
USAGE = {"stream": True, "stream_options": {"include_usage": True}}


@pytest.fixture(scope="module")
def llm(tiny_folder):
    return LLM(tiny_folder)


def test_replies_fit_openais_schemas(server, conforms):
    conforms("ListModelsResponse", server.http.get("/v1/models").json())
    conforms("Model", server.client.models.retrieve("tiny").to_dict())
    for fields in ({"max_tokens": 3}, RICH | {"logprobs": 2}):
        conforms("CreateCompletionResponse", server.complete(**fields))
        for chunk in server.complete(**fields, **USAGE):
            for choice in chunk["choices"]:  # the schema forgets that a chunk's finish reason may be null
                choice["finish_reason"] = choice["finish_reason"] or "stop"
            conforms("CreateCompletionResponse", chunk)
    for fields in ({"max_tokens": 3}, RICH | {"logprobs": True, "top_logprobs": 2}):
        conforms("CreateChatCompletionResponse", server.chat(**fields))
        for chunk in server.chat(**fields, **USAGE):
            conforms("CreateChatCompletionStreamResponse", chunk)
    for response in (server.http.get("/none"), server.http.get("/v1/completions"), server.http.post("/v1/completions")):
        conforms("ErrorResponse", response.json())


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("complete", {"prompt": ["hi", "a€b"], "logprobs": 2, "echo": True, "prompt_logprobs": 1}),
        ("chat", {"logprobs": True, "top_logprobs": 2}),
    ],
)
def test_a_stream_adds_up_to_the_whole_reply(server, route, fields):
    whole = getattr(server, route)(**RICH, **fields)
    *chunks, last = getattr(server, route)(**RICH, **fields, **USAGE)
    assert joined(chunks) == rounded(whole["choices"])
    assert (last["choices"], last["usage"]) == ([], whole["usage"])
    assert len({chunk["id"] for chunk in [*chunks, last]}) == 1
    assert not any(chunk.get("usage") for chunk in chunks)


def test_the_server_answers_as_the_library_does(server, llm):
    fields = {"n": 3, "seed": 7, "max_tokens": 9, "temperature": 1.3, "top_p": 0.9, "frequency_penalty": 0.5}
    results = llm.generate(["hi", "there"], SamplingParams(**fields))
    expected = [choice for result in results for choice in result.choices]
    reply = server.complete(["hi", "there"], return_token_ids=True, **fields)
    got = [(c["index"], c["text"], c["token_ids"], c["finish_reason"]) for c in reply["choices"]]
    assert got == [(at, c.text, c.token_ids, c.finish_reason) for at, c in enumerate(expected)]
    generated = sum(len(choice.token_ids) for choice in expected)
    assert reply["usage"].pop("prompt_tokens_details")["cached_tokens"] < 6
    assert reply["usage"] == {"prompt_tokens": 6, "completion_tokens": generated, "total_tokens": 6 + generated}


@pytest.mark.parametrize(
    ("prompt", "ids"),
    [("ab", [[64, 65]]), ([5, 6], [[5, 6]]), (["a", "b"], [[64], [65]]), ([[5], [6, 7]], [[5], [6, 7]])],
)
def test_every_form_of_prompt(server, prompt, ids):
    reply = server.complete(prompt, max_tokens=1, return_token_ids=True)
    assert [choice["prompt_token_ids"] for choice in reply["choices"]] == ids


def test_messages_reach_the_template_as_text(server):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    earlier = server.client.chat.completions.create(
        model="tiny", messages=[{"role": "user", "content": "x"}], extra_body=saying("ok")
    )
    messages = [{"role": "developer", "content": "d"}, earlier.choices[0].message.model_dump()]
    messages += [{"role": "assistant", "content": None}, {"role": "user", "content": parts, "name": "me"}]
    reply = server.chat(messages, max_tokens=1, return_token_ids=True, chat_template_kwargs={"speaker": "z"})
    text = "<turn>system:d<end><turn>assistant:ok<end><turn>assistant:<end><turn>user:a\nb<end><turn>z"
    assert reply["prompt_token_ids"] == encode(text)


@pytest.mark.parametrize(
    ("route", "fields", "length"),
    [
        ("complete", {}, 16),
        ("complete", {"min_tokens": 20}, 20),
        ("complete", {"max_tokens": None}, CONTEXT - 1),
        ("complete", {"vllm_xargs": {"logitsmith": {"max_tokens": 18}}}, 18),
        ("chat", {"max_completion_tokens": 3}, 3),
        ("chat", {"max_completion_tokens": 3, "max_tokens": 3}, 3),
        ("chat", {}, CONTEXT - 9),
    ],
)
def test_the_length_of_a_reply(server, route, fields, length):
    reply = getattr(server, route)(ignore_eos=True, **fields)
    assert (reply["usage"]["completion_tokens"], only(reply)["finish_reason"]) == (length, "length")


@pytest.mark.parametrize(("path", "prompt"), [("/v1/completions", "prompt"), ("/v1/chat/completions", "messages")])
def test_null_is_the_default_of_every_field(server, path, prompt):
    spec = server.http.get("/openapi.json").json()
    name = spec["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]["$ref"].split("/")[-1]
    nulls = dict.fromkeys(spec["components"]["schemas"][name]["properties"])
    assert nulls.keys() >= SamplingParams.model_fields.keys()
    nulls |= dict.fromkeys(["tools", "tool_choice", "suffix", "user", "audio", "metadata", "reasoning_effort"])
    given = {prompt: "hi" if prompt == "prompt" else [{"role": "user", "content": "hi"}], "seed": 1, "max_tokens": 5}
    with_nulls, without = (server.http.post(path, json=body).json() for body in (nulls | given, given))
    assert with_nulls["choices"] == without["choices"]


def test_fields_that_ask_for_nothing_pass(server):
    harmless = {"user": "u", "store": True, "metadata": {"a": "b"}, "service_tier": "auto", "prompt_cache_key": "k"}
    harmless |= {"tools": [], "tool_choice": "none", "parallel_tool_calls": False, "modalities": ["text"], "best_of": 1}
    harmless |= {"response_format": {"type": "text"}, "logprobs": False, "top_logprobs": 0, "stream_options": {}}
    assert server.chat(seed=1, max_tokens=5, **harmless)["choices"] == server.chat(seed=1, max_tokens=5)["choices"]


def test_the_clients_stream_helper_has_one_logprob_for_each_token(server):
    fields = {"messages": [{"role": "user", "content": "hi"}], "n": 2, "logprobs": True, "stop": "c"}
    with server.client.chat.completions.stream(model="tiny", extra_body=saying("abc"), **fields) as stream:
        choices = stream.get_final_completion().choices
    assert [[entry.token for entry in choice.logprobs.content] for choice in choices] == [["a", "b", "c"]] * 2


def test_stop_strings_across_tokens_are_never_streamed(server):
    chunks = server.complete(stop=["END"], stream=True, **saying("hi", " E", "ND", "x"))
    assert [only(chunk)["text"] for chunk in chunks] == ["hi", " ", ""]
    assert (only(chunks[-1])["finish_reason"], only(chunks[-1])["stop_reason"]) == ("stop", "END")


def test_a_stop_string_within_min_tokens_is_ignored(server):
    assert only(server.complete(stop=["."], min_tokens=3, **saying("a.bc.d")))["text"] == "a.bc"


def test_a_choice_ends_before_min_tokens(server):
    choice = only(server.complete(structured_outputs={"choice": ["ok"]}, min_tokens=10, max_tokens=20))
    assert (choice["text"], choice["finish_reason"]) == ("ok", "stop")


def test_eos_is_counted_and_has_a_logprob_but_no_text(server):
    reply = server.chat(logprobs=True, return_token_ids=True, **saying("hi", EOS))
    choice = only(reply)
    assert (choice["message"]["content"], choice["token_ids"], choice["finish_reason"]) == ("hi", [256, EOS], "stop")
    assert len(choice["logprobs"]["content"]) == reply["usage"]["completion_tokens"] == 2


def test_model_text_cannot_break_an_event(server):
    text = '\n\ndata: [DONE]\n\n\u2028\x85"€'
    with server.http.stream("POST", "/v1/completions", json={"prompt": "hi", "stream": True, **saying(text)}) as reply:
        assert reply.headers["content-type"].startswith("text/event-stream")
        pieces = [only(chunk)["text"] for chunk in events(reply.iter_lines())]
    assert "".join(pieces) == text
    assert pieces[-3:] == ["", "", "€"]


def test_a_normaliser_past_the_largest_float_is_still_json(server):
    body = {"prompt": "hi", "max_tokens": 1, "temperature": 5e-324, "stats": True}
    reply = server.http.post("/v1/completions", json=body | {"logprobs": 5, "logprobs_mode": "temperature"})
    assert only(strict_json(reply.text))["token_stats"][0]["entropy"] > 0


def test_another_model_is_not_found(server):
    for call in (lambda: server.client.models.retrieve("a/b"), lambda: server.complete(model="a/b")):
        with pytest.raises(openai.NotFoundError) as raised:
            call()
        assert (raised.value.param, raised.value.code) == ("model", "model_not_found")
